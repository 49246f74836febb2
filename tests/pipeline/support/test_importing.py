"""A module that the user has imported stays theirs, unless it is out of date."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from gapscope.pipeline.support import importing

NETS = """
    import abc, dataclasses, enum, functools, logging, threading
    import numpy as np
    import torch
    from their_parts.sizes import WIDTH

    LOG, LOCK = logging.getLogger(__name__), threading.Lock()
    MEAN, STD, KINDS = torch.tensor([0.25]), np.array([0.75]), {"a", "b"}
    ACT = functools.partial(torch.nn.LeakyReLU, 0.125)
    Mode = enum.Enum("Mode", {"ON": 31})

    @dataclasses.dataclass
    class Settings:
        depth: int = 32

    @functools.cache
    def gain(by=33):
        return 34 * by

    class Net(torch.nn.Module, abc.ABC):
        scale = 35

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, WIDTH)

        @property
        def size(self):
            return 36

        def forward(self, x):
            return self.layer(x.flatten(1))
"""


@pytest.fixture
def nets(write, monkeypatch):
    """As the user imported it."""
    write("their_nets.py", NETS)
    write("their_parts/sizes.py", "WIDTH = 10")
    monkeypatch.syspath_prepend(Path.cwd())
    importing.refresh()
    yield importlib.import_module("their_nets")
    for name in [name for name in sys.modules if name.startswith("their_")]:
        del sys.modules[name]


def ours(name="their_nets"):
    importing.refresh()
    return importing.user_module(name, "model._target_")


def test_trained_models_are_of_the_users_own_class(nets, train):
    before = nets.Net()
    pickle.dumps(before)
    study = train("model=custom", "model._target_=their_nets.Net", "data.n_train=40")
    assert type(study.model(study.runs[0], 0)) is nets.Net
    assert type(pickle.loads(pickle.dumps(before))) is nets.Net


@pytest.mark.parametrize("value", ["0.25", "0.75", "0.125", '"a"', *map(str, range(31, 37))])
def test_any_edit_since_the_users_import_is_seen(nets, write, value):
    write("their_nets.py", NETS.replace(value, "77"))
    sizes = sys.modules["their_parts.sizes"]
    assert ours() is not nets and sys.modules["their_parts.sizes"] is sizes


def test_an_edit_replaces_the_modules_that_depend_on_it_and_no_others(nets, write):
    write("their_loss.py", "POWER = 1")
    assert ours() is nets and ours("their_loss").POWER == 1
    write("their_loss.py", "POWER = 2")
    assert ours("their_loss").POWER == 2 and ours() is nets
    write("their_parts/sizes.py", "WIDTH = 11")
    assert ours("their_parts.sizes").WIDTH == 11 and ours().WIDTH == 11


def test_the_users_reload_reads_the_file_as_it_is_now(nets, write):
    assert ours() is nets
    write("their_nets.py", NETS.replace("35", "77"))
    assert importlib.reload(nets).Net.scale == 77 and ours() is nets
    write("their_parts/sizes.py", "WIDTH = 11")
    importlib.reload(sys.modules["their_parts.sizes"])
    assert ours().WIDTH == 11


def test_a_file_older_than_the_process_is_not_run_twice(write):
    write("noisy.py", "import random\nprint('imported')\nDRAW = random.random()")
    script = """if True:
        import time, psutil, noisy
        from gapscope.pipeline.support.importing import user_module
        psutil.Process.create_time = lambda self: time.time()  # the clock's step is a second
        assert user_module("noisy", "key") is noisy
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "imported\n"


def test_an_error_is_placed_at_the_last_line_of_the_users_that_ran(write):
    write(
        "their_faults.py",
        """\
        import json
        from gapscope.analysis import hurst
        from gapscope.models.cnn import CNN
        FAULTS = [lambda: json.loads("{"), lambda: CNN((3,), 2), lambda: hurst(None, kind="?")]
        """,
    )
    for fault in ours("their_faults").FAULTS:
        with pytest.raises(Exception) as caught:
            fault()
        assert importing.explain(caught.value).endswith("(their_faults.py, line 4).")
