"""`launcher=slurm`: a sweep as SLURM job arrays, through submitit, then a job for the analysis."""

import math
import shlex
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ....analysis.wording import counted
from ...config.sbatch import Options, analysis_options, run_options
from ...config.schema import LauncherConfig
from ...store.job import Job
from ...store.layout import StudyFolder, SubmissionFolder
from ...store.status_file import JobState
from ...support.errors import UserError
from ...support.lock import wait_for
from ...support.terminal import say
from ..progress import Display
from ..status import job_status
from . import on_node
from .queue import Cluster, Queue, SchedulerError, Submission, array_ids, this_cluster

_LONGEST_POLL_SECONDS = 30.0


@dataclass(frozen=True)
class JobArray:
    """The indices of its runs, how many may run at once, and the index of the array it follows."""

    runs: range
    at_once: int
    after: int | None


def launch(study: StudyFolder, jobs: list[Job]) -> list[tuple[Job, str]] | None:
    """Submit what is neither done nor queued.

    Returns the jobs that did not finish, with the reasons, or None if they are left to the cluster.
    """
    with wait_for(study.submitting):
        queue = Queue(study)
        if queue.error:
            raise UserError(queue.error)
        new, queued = _new_and_queued(jobs, queue)
        if not new and not queued:
            return []
        say(_describe(jobs, new, queued))
        if new or not queue.analyses:
            _submit(study, _by_run(new), jobs[0].config.launcher, list(queue.entries))
    if jobs[0].config.launcher.wait:
        return _wait(study, new + queued, jobs)
    out = shlex.quote(str(study.path))
    say(f"Follow them with `gapscope status {out}`. The tables will be in {study.tables}")
    return None


def preview(study: StudyFolder, jobs: list[Job]) -> None:
    launcher = jobs[0].config.launcher
    new, queued = _new_and_queued(jobs, Queue(study))
    say(_describe(jobs, new, queued))
    if not new:
        return
    try:
        cluster = this_cluster()
    except SchedulerError:
        cluster = Cluster()
        say(f"SLURM does not answer here, so arrays are taken to hold {cluster.array_size} jobs.")
    arrays = split(len(_by_run(new)), cluster.array_size, launcher.parallelism)
    for number, array in enumerate(arrays, 1):
        after = "" if array.after is None else f", after array {array.after + 1}"
        say(f"Array {number}: {len(array.runs)} jobs, up to {array.at_once} at once{after}.")
    for title, options in (
        ("Each run's job:", run_options(launcher, _on_cpu(new))),
        ("The analysis job, after them all:", analysis_options(launcher)),
    ):
        say("\n  ".join([title, *_directives(options), *_setup_lines(launcher)]))


def split(runs: int, max_size: int, parallelism: int | None) -> list[JobArray]:
    """Arrays of at most `max_size` tasks, which together run at most `parallelism` at once.

    SLURM limits each array by itself. So the limit is shared out among lanes, and the arrays of a
    lane follow one another.
    """
    count, limit = math.ceil(runs / max_size), parallelism or math.inf
    lanes, arrays = int(min(count, limit)), []
    for index in range(count):
        part = range(runs * index // count, runs * (index + 1) // count)
        share = len(range(index % lanes, parallelism, lanes)) if parallelism else len(part)
        after = index - lanes if index >= lanes else None
        arrays.append(JobArray(part, min(share, len(part)), after))
    return arrays


def with_dependency(options: Options, jobs: list[str]) -> Options:
    """The options of a job that starts once `jobs` have ended, however they end."""
    if not jobs:
        return options
    given = [str(options["dependency"])] if "dependency" in options else []
    return options | {"dependency": ",".join([*given, ":".join(["afterany", *jobs])])}


def _setup_lines(launcher: LauncherConfig) -> list[str]:
    """A login node's thread limits would otherwise reach the job."""
    cpus = '"${SLURM_CPUS_PER_TASK:-1}"'
    return [f"export OMP_NUM_THREADS={cpus} MKL_NUM_THREADS={cpus}", *launcher.setup]


def _directives(options: Options) -> list[str]:
    return [
        f"#SBATCH --{key}" + ("" if value is True else f"={shlex.quote(str(value))}")
        for key, value in options.items()
    ]


def _new_and_queued(jobs: list[Job], queue: Queue) -> tuple[list[Job], list[Job]]:
    """The jobs to submit, and those that one of the study's SLURM jobs will still do."""
    new: list[Job] = []
    queued: list[Job] = []
    for job in jobs:
        task = queue.task_of(job)
        state = job_status(job, task).state
        if state != JobState.DONE:
            (queued if task and task.entry and state != JobState.FAILED else new).append(job)
    return new, queued


def _by_run(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs that share a run's folder cannot work at once, so they go into one SLURM job."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.id, []).append(job)
    return list(groups.values())


def _describe(jobs: list[Job], new: list[Job], queued: list[Job]) -> str:
    done = len(jobs) - len(new) - len(queued)
    return f"Runs: {len(new)} to submit, {len(queued)} in the queue already, {done} done before."


def _on_cpu(jobs: Sequence[Job]) -> bool:
    return all(job.config.device == "cpu" for job in jobs)


def _submit(
    study: StudyFolder, runs: list[list[Job]], launcher: LauncherConfig, earlier: list[str]
) -> None:
    """Submit the runs, then the analysis, which also waits for the `earlier` SLURM jobs."""
    cluster, token = this_cluster(), uuid.uuid4().hex[:8]
    out = study.path.resolve()
    folder = StudyFolder(out).submission(f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
    submission = Submission(f"gapscope-{token}", cluster.name)
    send = partial(_sbatch, folder, submission.name, _setup_lines(launcher))
    place = str(Path.cwd()), list(sys.path)
    ids: list[str] = []
    options = run_options(launcher, _on_cpu([job for run in runs for job in run]))
    for array in split(len(runs), cluster.array_size, launcher.parallelism):
        part = [runs[index] for index in array.runs]
        calls = [partial(on_node.complete_run, [j.to_dict() for j in run], *place) for run in part]
        after = [] if array.after is None else [ids[array.after]]
        try:
            sent = send(calls, with_dependency(options, after), array.at_once)
        except SchedulerError as error:
            raise UserError(
                f"{error} {len(submission.tasks)} of {len(runs)} runs were submitted. Correct the "
                "launcher keys, or wait if a limit on queued jobs was reached. Then repeat the "
                "command, which submits only the rest."
            ) from error
        for run, task_id in zip(part, sent, strict=True):
            submission.tasks[run[0].id] = task_id
            submission.probes[run[0].id] = sorted({k for job in run for k in job.probes.values()})
        submission.write(folder)
        ids += array_ids(sent)
        say(f"Submitted job {ids[-1]}: {counted(len(sent), 'run')}.")
    options = with_dependency(analysis_options(launcher), array_ids(earlier) + ids)
    try:
        (submission.analysis,) = send([partial(on_node.report, str(out), *place)], options, 1)
    except SchedulerError as error:
        say(
            f"The runs are queued, but the analysis is not. {error} Run `gapscope report` once "
            "they have ended, or repeat the command with options under launcher.analysis_sbatch.",
            stderr=True,
        )
        return
    submission.write(folder)
    say(f"Submitted job {submission.analysis}: the analysis, once the runs have ended.")


def _sbatch(
    folder: SubmissionFolder,
    name: str,
    setup: list[str],
    calls: Sequence[Callable[[], None]],
    options: Options,
    at_once: int,
) -> list[str]:
    """Submit the calls as one array, and return their job ids."""
    # Imported here because local sweeps load this module too.
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    single = len(calls) == 1  # submitit then makes a plain job
    if single:  # a command that itself runs in an array would pass on that array's ids
        setup = ["unset SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID", *setup]
    logs = SubmissionFolder(Path(str(folder.path).replace("%", "%%")))
    # Without srun, a signal has no wrapper to end before the checkpoint is written.
    executor = SlurmExecutor(folder.path, python=f"exec {shlex.quote(sys.executable)} -P")
    executor.update_parameters(
        job_name=name,
        array_parallelism=at_once,
        setup=setup,
        use_srun=False,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters=options | {"output": logs.log("%j" if single else "%A_%a")},
    )
    try:
        return [job.job_id for job in executor.submit_array(calls)]
    except (FailedJobError, FailedSubmissionError) as error:
        answer = " ".join(str(error).split())
        raise SchedulerError(f"SLURM refused a job ({answer}).") from error


def _wait(study: StudyFolder, jobs: list[Job], among: list[Job]) -> list[tuple[Job, str]]:
    """Show progress until the queue has none of the jobs. Returns those that are not done."""
    say("Waiting. Ctrl-C ends the wait and leaves the jobs running; `gapscope cancel` stops them.")
    started, left, unfinished = time.monotonic(), jobs, []
    with Display(jobs, among) as display:
        while True:
            queue = Queue(study)
            # A scheduler that is silent for a while has not lost the jobs.
            if queue.error:
                display.say(queue.error)
            else:
                going, active = [], {}
                for job in left:
                    task = queue.task_of(job)
                    status = job_status(job, task)
                    if task and task.entry:
                        going.append(job)
                        if status.state == JobState.RUNNING:
                            active[job.id] = status.file
                        continue
                    done = status.state == JobState.DONE
                    if not done:
                        unfinished.append((job, status.reason))
                    line = f"Run {display.title(job)}: {status.state}. {status.reason}"
                    display.say(line.strip(), done)
                left = going
                display.update(len(jobs) - len(left), active)
                if not left and not queue.analyses:
                    return unfinished
            time.sleep(min(_LONGEST_POLL_SECONDS, 1 + (time.monotonic() - started) / 60))
