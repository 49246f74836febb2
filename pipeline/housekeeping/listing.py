"""`gapscope ls`: studies and their runs, with settings, seeds and size. It imports no pandas."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path

from ...analysis.key_values import row_order, setting
from ...analysis.wording import counted
from ..config.schema import differing
from ..reporting.status_display import print_columns
from ..store.registry import Registry
from ..store.study import StudyIndex, find_study, record_folders_of
from .disk import Studies, bytes_in, has_study, nearby_studies, shown, size_in_words, stores_of


def show_studies(outs: Sequence[str]) -> int:
    """List the studies `outs`, or else those nearby and all that use their stores.

    Returns the exit status, which is 1 if a study cannot be read.
    """
    studies, size_of = Studies(), cache(bytes_in)
    paths = [find_study(out).path.resolve() for out in outs] or nearby_studies()
    stores = [] if outs else stores_of(studies.open(paths).values())
    absent = []
    for store in stores:
        for entry in Registry.read(store).studies:
            present = [place.path for place in entry.places(store) if has_study(place.path)]
            paths += [path.resolve() for path in present[:1]]
            absent += [] if present else [Path(entry.path)]
    for path, study in studies.open(paths).items():
        _show_study(shown(path), study, size_of)
    for path, error in studies.errors.items():
        print(f"{shown(path)} cannot be listed. {error}")
    for path in dict.fromkeys(absent):
        print(f"{shown(path)} was a study, and is no longer there.")
    for store in stores:
        sizes = [size_of(folder.path) for folder in store.records()]
        total = size_in_words(sum(sizes))
        print(f"Store {shown(store.path)}: {counted(len(sizes), 'record')}, {total}")
    if not paths and not absent:
        print("There is no study in this folder. Name one, or start one with `gapscope run`.")
    return int(bool(studies.errors))


def _show_study(name: str, study: StudyIndex, size_of: Callable[[Path], int]) -> None:
    labels = study.labels
    keys = [key for key in differing(labels) if key != "run"]
    rows = [["run", *keys, "seeds", "size", "note"]]
    for place in row_order(labels):
        run, label = study.runs[place], labels[place]
        size = size_in_words(sum(map(size_of, record_folders_of(run.jobs))))
        note = "" if all(job.is_done() for job in run.jobs) else "incomplete"
        rows.append(
            [label["run"], *(setting(label[key]) for key in keys), _ranges(run.seeds), size, note]
        )
    common = [f"{key}={value}" for key, value in labels[0].items() if key not in ("run", *keys)]
    total = size_in_words(sum(map(size_of, study.record_folders())))
    print(f"{name}: " + ", ".join([counted(len(labels), "run"), f"{total} of records", *common]))
    print_columns(rows, indent="  ")
    print()


def _ranges(seeds: Sequence[int]) -> str:
    """Sorted seeds as `0-9,12,20-29`."""
    groups = groupby(enumerate(seeds), lambda pair: pair[1] - pair[0])
    spans = ([seed for _, seed in group] for _, group in groups)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
