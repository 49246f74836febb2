"""Running a sweep, from overrides to tables."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.checks import check_cluster_path, check_launcher
from ..config.compose import Sweep, compose_sweep
from ..support.collector import loading_libraries
from ..support.default_device import cpu_by_default
from ..support.terminal import say

if TYPE_CHECKING:
    import pandas as pd

    from ..jobs.plan import Plan
    from ..reporting.write import Report
    from ..store.job import Job
    from ..store.study import StudyIndex
    from .repeat import Repeat


class RunsFailed(RuntimeError):
    """Some runs of a sweep failed. The tables hold the others."""


def run(overrides: Sequence[str] = (), config_dir: str | None = None) -> "pd.DataFrame":
    """Run what `gapscope run -m OVERRIDES` would, and return the study's summary table.

    A dry run, or a cluster launch that does not wait, returns an empty table. Bad input raises a
    ValueError, and a failed run raises `RunsFailed` once the others have finished.
    """
    if isinstance(overrides, str):
        overrides = shlex.split(overrides)
    return summary_of(run_sweep(overrides, True, config_dir))


def summary_of(report: "Report | None") -> "pd.DataFrame":
    """What a command returns in Python."""
    import pandas as pd

    if report is None:
        return pd.DataFrame()
    if report.failed:
        failed = [each for each in report.incomplete if each.failed]
        titles = report.study.titles
        raise RunsFailed(" ".join(f"Run {titles[p.run]}, {p.seeds}: {p.reason}" for p in failed))
    return report.tables.summary


@cpu_by_default()
def run_sweep(overrides: Sequence[str], multirun: bool, config_dir: str | None) -> "Report | None":
    """Check, record and launch a sweep. There is no report yet if it was left to a cluster."""
    sweep = compose_sweep(overrides, multirun, config_dir)
    check_launcher(sweep.configs[0].launcher, sweep.typed)
    from ..store.guards import check_folder, check_out
    from ..store.study import make_latest
    from .repeat import Repeat

    check_folder("store", sweep.configs[0].store)
    if sweep.configs[0].out is not None:
        check_out(sweep.configs[0].out)
    flags = ["-m"] if max(sweep.typed.values(), default=1) > 1 else []
    flags += ["--config-dir", config_dir] if config_dir else []
    command = shlex.join(["gapscope", "run", *flags, *overrides])
    if (repeat := Repeat(sweep, command)).is_finished():
        make_latest(repeat.folder.path)
        return _report(repeat.folder.path)
    with loading_libraries():  # torch among them, which a mistyped key should not wait for
        from ..jobs.plan import plan_sweep

    return carry_out(plan_sweep(sweep, command), sweep, command, repeat)


def carry_out(
    plan: "Plan", sweep: Sweep, command: str, repeat: "Repeat | None" = None
) -> "Report | None":
    """Add a command's jobs to their study and launch them. `sweep` has the keys that it gave."""
    from ..launch import dispatch
    from ..reporting.comparison import check_baseline
    from ..store.guards import check_addition
    from ..store.labels import job_titles
    from ..store.layout import StudyFolder
    from ..store.study import StudyIndex, add_to_study, open_study

    launcher = sweep.configs[0].launcher
    for notice, count in plan.notices.items():
        say(notice if count == plan.runs else f"{notice} (For {count} of the {plan.runs} runs.)")
    folder = StudyFolder(plan.out)
    if launcher.name == "slurm":
        check_cluster_path(plan.out)
    check_addition(plan.out, plan.jobs, command)
    if baseline := sweep.configs[0].analysis.baseline:
        earlier = open_study(plan.out).jobs if folder.index.exists() else []
        check_baseline(StudyIndex(folder, [*earlier, *plan.jobs]), baseline)
    if launcher.dry_run:
        dispatch.preview(folder, plan.jobs)
        return None
    settings = vars(sweep.configs[0].analysis)
    analysis = {key: value for key, value in settings.items() if f"analysis.{key}" in sweep.typed}
    study = add_to_study(plan.out, plan.jobs, command, analysis, replaces_earlier=True)
    if repeat is not None:
        repeat.note_index()
    titles = job_titles(study.jobs)
    jobs = [replace(_with_repairs(job, study), title=titles.get(job.key, "")) for job in plan.jobs]
    failures = dispatch.launch(folder, jobs)
    if failures is None:
        return None
    if repeat is not None and not failures:
        repeat.note_finished(jobs)
    return _with_failures(_report(plan.out), failures)


def _report(out: Path) -> "Report":
    with loading_libraries():
        from ..reporting.write import report

    return report(out)


def _with_repairs(job: "Job", study: "StudyIndex") -> "Job":
    """The job, which now also has to compute its damaged files and failed plugins again."""
    from ..store.record import set_aside_damaged, with_retries

    for error in set_aside_damaged(job, study.reported.verified(job)):
        aside = job.folder.damaged(error.path).name
        say(f"{error.path} is damaged ({error.cause}), so it is now {aside} and counts as missing.")
    return with_retries(job)


def _with_failures(report: "Report", failures: "list[tuple[Job, str]]") -> "Report":
    """Add the failures that no status file tells of, as after a full disk or a cancelled job."""
    study, reasons = report.study, {job.key: why for job, why in failures}
    named = {
        label["run"]: next((reasons[job.key] for job in run.jobs if job.key in reasons), None)
        for run, label in zip(study.runs, study.labels, strict=True)
    }
    incomplete = [
        replace(each, failed=True, reason=why)
        if not each.failed and (why := named[each.run]) is not None
        else each
        for each in report.incomplete
    ]
    return replace(report, incomplete=incomplete)
