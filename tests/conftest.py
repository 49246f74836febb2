import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("gapscope", derandomize=True, deadline=None, database=None)
settings.load_profile("gapscope")

# Other workers use the cores too, so an idle thread of torch must not spin on one.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# By default, searching the libraries' objects for cycles takes a sixth of the tests' time.
gc.set_threshold(50_000, 5, 10)

# These start first, so that no worker is left with a long file after the others have ended.
LONGEST = (
    "slurm/",
    "test_docs.py",
    "pipeline/launch/test_local.py",
    "test_packaging.py",
    "pipeline/reporting/test_paper_figures.py",
    "pipeline/cuda/test_cuda.py",
    "pipeline/builders/",
    "pipeline/probes/",
    "pipeline/engine/",
    "analysis/families/",
    "benchmarks/",
    "pipeline/",
)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One worker more than there are cores, if one will spend minutes waiting for SLURM."""
    return (yield) + (os.environ.get("GAPSCOPE_TEST_SLURM") == "1")


def pytest_collection_modifyitems(items):
    def place(item):
        name = item.nodeid.removeprefix("tests/")
        return next((i for i, start in enumerate(LONGEST) if name.startswith(start)), len(LONGEST))

    items.sort(key=place)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


def _isolate(patch, folder):
    """Work in an empty folder, away from the user's data and site file."""
    (folder / "work").mkdir()
    patch.chdir(folder / "work")
    patch.setenv("HOME", str(folder / "home"))
    patch.delenv("GAPSCOPE_DATA", raising=False)
    patch.delenv("XDG_CACHE_HOME", raising=False)


@pytest.fixture(scope="session", autouse=True)
def scratch_session(tmp_path_factory):
    """For the fixtures that several tests share."""
    import matplotlib
    from gapscope.pipeline.engine.kernels.compiler import cache_folder

    with pytest.MonkeyPatch.context() as patch:
        # The font cache stays where it is, or each new home would rebuild it.
        patch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())
        # So do the compiled kernels.
        patch.setenv("GAPSCOPE_KERNELS", str(cache_folder()))
        _isolate(patch, tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    _isolate(monkeypatch, tmp_path)


@pytest.fixture(scope="session", autouse=True)
def shortcuts_taken():
    import shortcuts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcuts.render, "save", shortcuts.save_thumbnail)
        patch.setattr(shortcuts._Composer, "_compose", shortcuts.compose_once)
        yield


@pytest.fixture
def full_figures(monkeypatch):
    """Reports write their figures as they do for a user, not as thumbnails."""
    import shortcuts

    monkeypatch.setattr(shortcuts.render, "save", shortcuts.save_in_full)


@pytest.fixture
def real_data():
    """The data root that holds real MNIST."""
    root = os.environ.get("GAPSCOPE_TEST_DATA")
    if not root:
        pytest.skip("GAPSCOPE_TEST_DATA does not name a data root with MNIST")
    return Path(root)
