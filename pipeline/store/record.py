"""A run's record: its seeds' progress and its fingerprints, and finding its damaged files.

Fingerprints are outputs of the user's model and loss on fixed inputs. `builders/fingerprints.py`
takes them.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...analysis.arrays import Array
from ...analysis.record import SHARED, Outcome
from ..config.measures import PROBE_PREFIX
from ..support.files import (
    FORMAT,
    DamagedFile,
    digest,
    read_versioned,
    reading,
    state_of,
    write_json,
)
from .arrays import SeedArrays, check_header, read_about, read_arrays, read_shapes, verify
from .job import STEP_COUNTER, Job
from .layout import RunFolder

# By part, such as "model outputs": a hash, or a norm followed by some projections.
Fingerprints = dict[str, Any]
_Check = Callable[[Path], object]

# The entries of a probe's file that say why it has no arrays.
OBSTACLE, FAILURE = "obstacle", "failure"
# Room for another machine's rounding, as a share of the norm.
_TOLERANCE = 2e-4


def read_progress(job: Job) -> dict[str, Array]:
    """Each seed's `step` and `outcome`, for a job that is trained."""
    folder = job.folder
    manifest = read_versioned(folder.manifest)
    if manifest.get("id") != job.id:
        raise DamagedFile(folder.manifest, f"it is not the manifest of run {job.id}")
    check_model(job)
    # A manifest of release 0.2.0 has no progress.
    path = folder.manifest if "progress" in manifest else folder.final
    if not path.exists():
        return _progress_from_probes(job)
    progress = progress_of(folder, path)
    if any(values.shape != (job.config.seeds,) for values in progress.values()):
        raise DamagedFile(path, f"it does not hold {job.config.seeds} seeds")
    return progress


def progress_of(folder: RunFolder, path: Path) -> dict[str, Array]:
    """Each seed's `step` and `outcome`, from `path`: the folder's manifest or final state."""
    with reading(path):
        if path == folder.final:
            check_header(path)  # its checksum would mean reading all the weights
            found = read_arrays(path, "progress.")
        else:
            found = read_versioned(path)["progress"]
        progress = {name: np.array(found[name], dtype=np.int64) for name in ("step", "outcome")}
        if (progress["step"] < 0).any() or not np.isin(progress["outcome"], list(Outcome)).all():
            raise DamagedFile(path, "its seeds' progress is out of range")
    return progress


def progress_entry(folder: RunFolder) -> dict[str, list[int]]:
    """The manifest's `progress`, which lets a report do without the weights' files."""
    return {name: values.tolist() for name, values in progress_of(folder, folder.final).items()}


def read_fingerprints(folder: RunFolder) -> Fingerprints:
    """Empty for a record that has none."""
    if not folder.fingerprints.exists():
        return {}
    return read_versioned(folder.fingerprints).get("fingerprints", {})


def write_fingerprints(folder: RunFolder, fingerprints: Fingerprints) -> None:
    if fingerprints and not folder.fingerprints.exists():
        write_json(folder.fingerprints, {"format": FORMAT, "fingerprints": fingerprints})


def mismatch(now: Fingerprints, recorded: Fingerprints) -> str:
    """The first part that both have and that differs, or ""."""
    return next((p for p in now if p in recorded and not agree(now[p], recorded[p])), "")


def agree(first: str | list[float], second: str | list[float]) -> bool:
    """Whether two fingerprints of one part are the same, up to rounding."""
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return bool(np.allclose(first, second, 0, _TOLERANCE * first[0]))


def check_model(job: Job) -> None:
    """Raise `DamagedFile` if the job's folder holds another model that was built from its source.

    That can happen if the code reads its environment, and the store is not the one of the launch.
    """
    if part := differing_part(job, job.folder):
        cause = f"it is the record of another model or loss, as the {part} show"
        remedy = "Name the store that the run was trained in, or train it again in a new study."
        raise DamagedFile(job.folder.fingerprints, cause, remedy)


def differing_part(job: Job, folder: RunFolder) -> str:
    """The first of the job's fingerprints that the record in `folder` contradicts, or ""."""
    with suppress(DamagedFile), reading(folder.fingerprints):  # no number depends on the file
        return mismatch(job.fingerprints, read_fingerprints(folder))
    return ""


def diverged_seeds(job: Job) -> Array:
    """(seeds,) whether each blew up in training."""
    return read_progress(job)["outcome"] == Outcome.DIVERGED


def check_probe(job: Job, path: Path) -> None:
    """Raise `DamagedFile` unless `path` holds what its name says, for the job's seeds."""
    verify(path)
    about, shapes, seeds = read_about(path), read_shapes(path), job.config.seeds
    if "measured" not in shapes:
        raise DamagedFile(path, "it is not a probe's output")
    if not (about.get(OBSTACLE) or about.get(FAILURE)):
        with reading(path):
            named = digest([about["version"], about["settings"]], 8)
        if not path.stem.endswith(named):
            raise DamagedFile(path, "it is the output of another probe, or of other settings")
    for name, shape in shapes.items():
        if not name.startswith(SHARED) and shape[:1] != [seeds]:
            raise DamagedFile(path, f"its array '{name}' does not hold {seeds} seeds")


def damage_in(
    job: Job, verified: Container[Path] = (), check_weights: _Check | None = None
) -> list[DamagedFile]:
    """What is wrong with the files that the record has, other than the `verified` ones.

    No table needs the weights, and their files are large, so the caller chooses their check.
    """
    found: dict[Path, DamagedFile] = {}
    folder = job.folder
    checks: list[tuple[Path, _Check]] = []
    if job.is_trained():
        checks.append((folder.manifest, lambda path: read_progress(job)))
    checks += [(job.output(name), lambda path: check_probe(job, path)) for name in job.probes]
    checks += [(path, check_weights) for path in (folder.initial, folder.final) if check_weights]
    for path, check in checks:
        try:
            if path not in verified and path.exists():
                check(path)
        except DamagedFile as error:
            found.setdefault(error.path, error)
    return list(found.values())


def set_aside_damaged(job: Job, verified: Container[Path] = ()) -> list[DamagedFile]:
    """Rename the record's damaged files, so that they are computed again, and return them.

    A file that cannot be opened stays in place, and so do the fingerprints of another model.
    """
    moved: list[DamagedFile] = []
    # One damaged file can hide another, and only a missing probe needs the weights.
    while found := [
        error
        for error in damage_in(job, verified, check_header if job.is_done() else verify)
        if not isinstance(error.__cause__, OSError) and error.path != job.folder.fingerprints
    ]:
        for error in found:
            with suppress(FileNotFoundError):  # another command may be mending it too
                error.path.replace(job.folder.damaged(error.path))
        moved += found
    return moved


def with_retries(job: Job) -> Job:
    """The job, with the plugins that failed for any seed counted as missing until they run."""
    paths = [job.folder.probe(k) for name, k in job.probes.items() if name.startswith(PROBE_PREFIX)]
    failed = [path for path in paths if path.exists() and has_failed_seeds(path)]
    return replace(job, retry={path.stem: state_of(path) for path in failed})


def has_failed_seeds(path: Path) -> bool:
    """A plugin that fails still writes its arrays, and `reason` among them says why it failed."""
    arrays = SeedArrays(path, np.arange(read_shapes(path)["measured"][0]))
    return any(arrays[name].any() for name in arrays if name.rpartition(".")[2] == "reason")


def _progress_from_probes(job: Job) -> dict[str, Array]:
    """For a record of 0.2.0 that has lost its final state, which alone held the progress."""

    def arrays(name: str) -> dict[str, Array]:
        check_probe(job, path := job.output(name))
        return read_arrays(path)

    facts, gap = job.facts, arrays("gap")
    steps = np.full(facts.seeds, facts.steps)
    outcome = np.full(facts.seeds, Outcome.COMPLETED.value)
    if job.may_end_early():
        with reading(job.output(STEP_COUNTER)):
            steps = np.nansum(arrays(STEP_COUNTER)["steps"], 1).round().astype(np.int64)
    if facts.stop_loss is not None:
        with reading(job.output("gap")):
            reached = (steps < facts.steps) | (gap["train_loss"][:, -1] <= facts.stop_loss)
        outcome[reached] = Outcome.REACHED_LOSS
    outcome[~gap["measured"]] = Outcome.DIVERGED
    return {"step": steps, "outcome": outcome}
