"""A probe's arrays for seeds that lie in several records, as if they had been one record.

Arrays with an axis of seeds are put side by side. Three probes need more, since their output
depends on how many seeds there were, or on settings that must not cost the run any seeds:

| Probe | Joined by |
| --- | --- |
| `gap` | keeping the steps and arrays that all the records have |
| the series behind Hurst exponents | keeping as many coordinates as all the seeds at once record |
| `seed_distances` | taking the pairs from the one output that compared the seeds |
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...analysis.arrays import Array
from ...analysis.families.trajectory import IS_CONSTANT, READINGS, series_sizes
from ...analysis.record import SHARED
from ...analysis.wording import seeds_named
from ..support.errors import UserError
from ..support.files import digest
from .arrays import SeedArrays, read_about, read_arrays
from .job import ALL_SEEDS_PROBE, Job
from .record import check_probe
from .runs import Run

_GAP = "gap"
_STEPS, _SEEDS = f"{SHARED}steps", f"{SHARED}seeds"
# The arrays of `gap` that have no axis of steps.
_ONCE = ("measured", "train_examples", "test_examples", "train_labels")


@dataclass(frozen=True)
class Share:
    """The seeds that are taken from one job's record, in rising order."""

    job: Job
    seeds: list[int]

    @property
    def rows(self) -> Array:
        return np.searchsorted(self.job.config.seed_numbers, self.seeds)


def shares_of(jobs: Iterable[Job], among: Collection[int] | None = None) -> list[Share]:
    """Each seed of the jobs once, from the largest record that has it."""
    shares, seen = [], set[int]()
    for job in sorted(jobs, key=lambda job: -len(job.seeds)):
        if seeds := [s for s in job.seeds if s not in seen and (among is None or s in among)]:
            shares.append(Share(job, seeds))
            seen.update(seeds)
    return sorted(shares, key=lambda share: share.seeds[0])


def shares_with(probe: str, jobs: Iterable[Job]) -> list[Share]:
    """The most seeds whose outputs of `probe` can be joined. The outputs are checked."""
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        if probe in job.probes and (path := job.output(probe)).exists():
            check_probe(job, path)
            alike.setdefault(kind_of(probe, path), []).append(job)
    return max(map(shares_of, alike.values()), key=lambda each: len(seeds_of(each)), default=[])


def seeds_of(shares: Iterable[Share]) -> list[int]:
    return sorted(seed for share in shares for seed in share.seeds)


def side_by_side(shares: Sequence[Share], arrays: Iterable[Array]) -> Array:
    """From an array for each share's whole record, the shares' rows in the order of their seeds."""
    rows = [array[share.rows] for share, array in zip(shares, arrays, strict=True)]
    return np.concatenate(rows)[np.argsort([seed for share in shares for seed in share.seeds])]


def kind_of(probe: str, path: Path) -> str:
    """Two records' outputs of a probe can be joined if they are of one kind."""
    if probe == _GAP:
        return probe
    shared = {name: array.tobytes().hex() for name, array in read_arrays(path, SHARED).items()}
    return digest([path.stem, shared])


def compared_seeds(job: Job) -> list[int]:
    """The seeds whose distances are in the job's record. They may be more than its own."""
    listed = read_arrays(job.output(ALL_SEEDS_PROBE), _SEEDS)
    return listed[""].tolist() if listed else list(job.config.seed_numbers)


def distances_among(job: Job, seeds: list[int]) -> Mapping[str, Array]:
    """The arrays of `seed_distances` in the job's record, for some of its `compared_seeds`."""
    arrays = SeedArrays(job.output(ALL_SEEDS_PROBE), np.arange(job.config.seeds))
    if seeds == (compared := compared_seeds(job)):
        return arrays
    chosen = np.isin(compared, seeds)
    first, second = np.triu_indices(len(compared), 1)
    pairs = chosen[first] & chosen[second]
    of_pairs = [name for name in arrays if name.startswith(SHARED) and name not in (_STEPS, _SEEDS)]
    found = {name: arrays[name][..., pairs] for name in of_pairs}
    return found | {_STEPS: arrays[_STEPS], _SEEDS: np.array(seeds)}


def arrays_of(run: Run, probe: str) -> Mapping[str, Array]:
    """A probe's arrays for all the seeds of a run that has several records, or part of one."""
    if probe == ALL_SEEDS_PROBE:
        for job in run.jobs:
            if shares_with(probe, [job]) and set(run.seeds) <= set(compared_seeds(job)):
                measured = {"measured": arrays_of(run, _GAP)["measured"]}
                return {**distances_among(job, run.seeds), **measured}
    elif seeds_of(shares := shares_with(probe, run.jobs)) == run.seeds:
        return joined_arrays(probe, shares, np.ones(len(run.seeds), bool))
    raise UserError(
        f"The probe {probe} has not measured all of {seeds_named(run.seeds)} alike. "
        "`gapscope extend` completes it."
    )


def joined_arrays(probe: str, shares: Sequence[Share], kept: Array) -> Mapping[str, Array]:
    """The probe's arrays for the `kept` ones among the shares' seeds. They must be of one kind."""
    wanted = np.array(seeds_of(shares))[kept]
    masks = [np.isin(share.seeds, wanted) for share in shares]
    paths = [share.job.output(probe) for share in shares]
    parts: list[Mapping[str, Array]] = [
        SeedArrays(path, share.rows[mask])
        for path, share, mask in zip(paths, shares, masks, strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    if probe in READINGS:
        parts = _with_fewer_series(probe, parts, read_about(paths[0])["settings"], len(kept))
    elif probe == _GAP and len({path.stem for path in paths}) > 1:
        parts = _at_common_steps(parts)
    seeds = [np.array(share.seeds)[mask] for share, mask in zip(shares, masks, strict=True)]
    return _Joined(parts, np.concatenate(seeds).argsort())


class _Joined(Mapping[str, Array]):
    """The arrays that all `parts` have. Each is read when it is asked for."""

    def __init__(self, parts: Sequence[Mapping[str, Array]], order: Array) -> None:
        self._parts, self._order = parts, order
        self._names = sorted(set(parts[0]).intersection(*parts[1:]))

    def __getitem__(self, name: str) -> Array:
        if name.startswith(SHARED):
            return self._parts[0][name]
        return np.concatenate([part[name] for part in self._parts])[self._order]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _with_fewer_series(
    probe: str, parts: Sequence[Mapping[str, Array]], settings: Mapping[str, Any], seeds: int
) -> list[Mapping[str, Array]]:
    """Fewer seeds record more coordinates each. The first ones are those that more seeds record."""
    reading = READINGS[probe]
    sizes = [(part["coordinates"].shape[1], part["shuffled"].shape[1]) for part in parts]
    count, surrogates = map(min, zip(series_sizes(settings["series"], seeds), *sizes, strict=True))
    narrowed: list[Mapping[str, Array]] = []
    for part, size in zip(parts, sizes, strict=True):
        arrays: dict[str, Array] = {}
        if size != (count, surrogates) or IS_CONSTANT not in part:
            arrays[reading.draws] = part[reading.draws][:, :surrogates]
            for name in {"series", "coordinates", IS_CONSTANT}.intersection(part):
                arrays[name] = np.ascontiguousarray(part[name][..., :count])
            for name in set(reading.methods).intersection(part):
                arrays[name] = part[name][:, : 1 + surrogates, :count]
            arrays |= reading.summary(arrays)
        narrowed.append(ChainMap(arrays, part))  # type: ignore[arg-type]
    return narrowed


def _at_common_steps(parts: Sequence[Mapping[str, Array]]) -> list[Mapping[str, Array]]:
    """The first and the last step are always among them."""
    common = sorted(set.intersection(*(set(part[_STEPS].tolist()) for part in parts)))
    narrowed: list[Mapping[str, Array]] = []
    for part in parts:
        places = np.searchsorted(part[_STEPS], common)
        curves = {n: part[n][:, places] for n in part if n not in (*_ONCE, _STEPS)}
        once = {name: part[name] for name in _ONCE if name in part}
        narrowed.append(curves | once | {_STEPS: np.array(common)})
    return narrowed
