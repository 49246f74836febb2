"""Finding the records that already hold some of a run's seeds, and making new ones for the rest.

A record holds a range of seeds, and its id hashes that range. So the ranges that occur in the study
and in the store are tried in turn, to see which of them give the id of a record that exists.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path

from ...analysis.families.kernel import SeedDistanceSettings, obstacle
from ..builders.setup import Setup
from ..config.schema import Config
from ..probes import probe_class
from ..store.job import ALL_SEEDS_PROBE, Job
from ..store.layout import RunFolder
from ..store.record import mismatch
from .identity import ids_by_seeds, source_id, stored_id

_RANGE = re.compile(r"^seeds: (\d+)\nfirst_seed: (\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class Part:
    """A record for some of a run's seeds. `setup` has its store and the seeds that it holds."""

    id: str
    setup: Setup
    taken: list[int]

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.setup.config.store, self.id))

    @property
    def is_trained(self) -> bool:
        return self.folder.manifest.exists()


class Holdings:
    """The records that a command can build on: a study's, its own so far, and the store's others.

    With `follows_stores`, a study's record is used where it lies if the command's store lacks it.
    """

    def __init__(self, jobs: Iterable[Job], follows_stores: bool) -> None:
        self._follows_stores = follows_stores
        self._jobs: dict[range, dict[str, list[Job]]] = {}
        self._planned: set[str] = set()
        self._ids: dict[str, Callable[[range], str]] = {}
        self._ranges_in = cache(_ranges_in)
        for job in jobs:
            if isinstance(seeds := job.config.seed_numbers, range):  # a Recorder's is a list
                self._jobs.setdefault(seeds, {}).setdefault(source_id(job.id), []).append(job)

    def add(self, job: Job) -> None:
        """Note a job of this command, whose seeds its later runs need not train again."""
        by_id = self._jobs.setdefault(job.config.seed_numbers, {})
        by_id.setdefault(source_id(job.id), []).append(job)
        self._planned.add(job.id)

    def jobs_like(self, setup: Setup) -> list[Job]:
        """The jobs so far that train as `setup` does, whatever their seeds and their view."""
        id_of = self._id_of(setup)
        found = [job for seeds, by_id in self._jobs.items() for job in by_id.get(id_of(seeds), ())]
        return [job for job in found if not mismatch(setup.fingerprints, job.fingerprints)]

    def divide(self, setup: Setup, asked: Collection[int], probes: Collection[str]) -> list[Part]:
        """Records that hold the `asked` seeds between them. `probes` has the needed keys."""
        most, id_of = setup.config.launcher.seeds_per_job, self._id_of(setup)
        parts, left = [], set(asked)

        def part(seeds: range, store: str = setup.config.store) -> Part:
            config = replace(setup.config, first_seed=seeds[0], seeds=len(seeds), store=store)
            own = setup if config == setup.config else replace(setup, config=config)
            taken = [seed for seed in seeds if seed in asked]
            return Part(stored_id(own, id_of(seeds)), own, taken if len(taken) < len(seeds) else [])

        def take(candidates: Iterable[Part], suits: Callable[[Part, range], bool]) -> None:
            def rank(each: Part) -> tuple[bool, bool, int]:
                seeds = each.setup.config.seed_numbers
                return each.is_trained, len(seeds) == len(asked), len(left.intersection(seeds))

            for each in sorted(candidates, key=rank, reverse=True):
                if not left.isdisjoint(seeds := each.setup.config.seed_numbers) and suits(
                    each, seeds
                ):
                    parts.append(each)
                    left.difference_update(seeds)

        def is_in_use(each: Part, seeds: range) -> bool:
            """An unfinished record goes on only if it is just what would be started now."""
            fits = left.issuperset(seeds) and len(seeds) <= (most or len(seeds))
            return fits or each.is_trained or each.id in self._planned

        def is_worthwhile(each: Part, seeds: range) -> bool:
            """A missing probe is computed for all of a record's seeds, however few are wanted."""
            whole = all(each.folder.probe(key).exists() for key in probes)
            return each.is_trained and (whole or 2 * len(left.intersection(seeds)) >= len(seeds))

        jobs = [
            job for job in self.jobs_like(setup) if not left.isdisjoint(job.config.seed_numbers)
        ]
        take((part(job.config.seed_numbers, self._store_of(job, setup)) for job in jobs), is_in_use)
        take(map(part, _ranges(left, None)), is_worthwhile)
        if left:
            names, ranges = self._ranges_in(setup.config.store)
            found = (s for s in ranges if not left.isdisjoint(s) and id_of(s) in names)
            take(map(part, found), is_worthwhile)
        parts += map(part, _ranges(left, most))
        return sorted(parts, key=lambda each: each.setup.config.first_seed)

    def _id_of(self, setup: Setup) -> Callable[[range], str]:
        id_of = ids_by_seeds(setup.config)
        return self._ids.setdefault(id_of(range(1)), cache(id_of))

    def _store_of(self, job: Job, setup: Setup) -> str:
        store = setup.config.store
        elsewhere = self._follows_stores and not Path(store, job.id).exists() and job.is_trained()
        return job.config.store if elsewhere else store


def comparing_part(
    parts: Sequence[Part], seeds: list[int], known: Sequence[Job], watching: Collection[str]
) -> Part | None:
    """The part whose record is to hold the distances between all the run's `seeds`.

    It is None if another of the run's `known` jobs has them. The largest part that trains anyway is
    preferred, since the fewest seeds must then be replayed. `watching` has the keys of the other
    probes that watch training.
    """
    settings = parts[0].setup.config.probes.of(SeedDistanceSettings)
    assigned = {(job.id, job.probes.get(ALL_SEEDS_PROBE)) for job in known}

    def holds_all(config: Config) -> bool:
        return seeds[0] in config.seed_numbers and seeds[-1] in config.seed_numbers

    def comparing(part: Part) -> Part:
        if holds_all(part.setup.config) or not settings.replay:
            return part
        config = replace(part.setup.config, compared_seeds=seeds)
        return replace(part, setup=replace(part.setup, config=config))

    def rank(part: Part) -> tuple[int, ...]:
        config, key = part.setup.config, probe_class(ALL_SEEDS_PROBE)(part.setup).key
        exists, size = part.folder.probe(key).exists(), (config.seeds, config.first_seed)
        trains = not (part.is_trained and all(part.folder.probe(k).exists() for k in watching))
        if not settings.replay:
            return exists or trains, *size
        return exists, (part.id, key) in assigned, holds_all(config), trains, *size

    def has_them(job: Job) -> bool:
        points = job.config.probes.of(SeedDistanceSettings).points
        of_all = job.config.compared_seeds == seeds or holds_all(job.config)
        return of_all and points == settings.points and ALL_SEEDS_PROBE in job.probes

    host = max(map(comparing, parts), key=rank)
    if not settings.replay:
        return None if obstacle(host.setup.facts) else host
    ids = {part.id for part in parts}
    return None if any(has_them(job) for job in known if job.id not in ids) else host


def _ranges(seeds: Collection[int], most: int | None) -> Iterator[range]:
    """The seeds as ranges without gaps, each of at most `most`."""
    for _, group in groupby(enumerate(sorted(seeds)), lambda pair: pair[1] - pair[0]):
        run = [seed for _, seed in group]
        whole, size = range(run[0], run[-1] + 1), most or len(run)
        yield from (whole[start : start + size] for start in range(0, len(whole), size))


def _ranges_in(store: str) -> tuple[set[str], Sequence[range]]:
    """The ids of a store's records, less their builds' suffixes, and their distinct seeds."""
    names, ranges = set(), set()
    for folder in Path(store).glob("r*"):
        with suppress(OSError, ValueError):
            if found := _RANGE.search(RunFolder(folder).config.read_text(encoding="utf-8")):
                count, first = map(int, found.groups())
                names.add(source_id(folder.name))
                ranges.add((first, first + count))
    return names, [range(*ends) for ends in sorted(ranges)]
