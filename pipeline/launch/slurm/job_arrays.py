"""`launcher=slurm`: a sweep as SLURM job arrays, then a job for the analysis.

The jobs are queued first, as many as the cluster takes. The runs are then dealt out among them.
"""

import shlex
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ....analysis.wording import counted
from ...config.sbatch import Options, analysis_options, run_options
from ...config.schema import LauncherConfig
from ...store.job import Job
from ...store.layout import StudyFolder
from ...store.status_file import JobState
from ...support.errors import UserError
from ...support.files import state_of
from ...support.lock import wait_for
from ...support.terminal import say
from ..progress import Display
from ..status import job_status
from . import on_node
from .queue import Cluster, Queue, SchedulerError, Submission, array_ids, call_slurm, this_cluster
from .shares import Run, Share, by_run, deal
from .submitter import QueueFull, Room, Submitter, flags, open_variables, room_for, setup_lines

_LONGEST_POLL_SECONDS = 30.0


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
        if new or not queue.will_report:
            _submit(study, by_run(new), jobs[0].config.launcher, list(queue.entries))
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
    runs, options = len(by_run(new)), run_options(launcher, _on_cpu(new))
    sizes = array_sizes(runs, cluster.array_size, launcher.parallelism)
    if (room := room_for(options, sizes[0] + 1)).limit:
        sizes = [max(1, jobs_within(room.jobs, launcher.parallelism))]
        say(_explain(room, runs, sizes[0]))
    for number, size in enumerate(sizes, 1):
        at_once = min(size, launcher.parallelism or size)
        say(f"Array {number}: {counted(size, 'job')}, up to {at_once} at once.")
    for title, shown in (
        ("Each job:", options),
        ("The analysis job, after them all:", analysis_options(launcher)),
    ):
        directives = [f"#SBATCH {flag}" for flag in flags(shown, shlex.quote)]
        directives += [f"# From your shell: {each}" for each in open_variables(shown)]
        say("\n  ".join([title, *directives, *setup_lines(launcher)]))


def array_sizes(runs: int, max_size: int, parallelism: int | None) -> list[int]:
    """The arrays to submit if no limit on queued jobs is met.

    SLURM throttles each array by itself, so jobs that need a throttle must fit one array. An array
    stays below `max_size`, since the room for it and for the analysis is asked as one array.
    """
    largest = max(1, max_size - 1)
    count = min(runs, max(parallelism, largest)) if parallelism else runs
    return [min(largest, count - start) for start in range(0, count, largest)]


def jobs_within(room: int, parallelism: int | None) -> int:
    """How many jobs a sweep takes of a queue that it could fill. One place is for the analysis.

    They stay for the whole sweep, so a quarter is left for the user's other jobs, and for a repeat
    or an extension of this study.
    """
    return max(0, min(parallelism, room - 1) if parallelism else room - 1 - room // 4)


def with_dependency(options: Options, jobs: list[str]) -> Options:
    """The options of a job that starts once `jobs` have ended, however they end."""
    if not jobs:
        return options
    given = [str(options["dependency"])] if "dependency" in options else []
    return options | {"dependency": ",".join([*given, ":".join(["afterany", *jobs])])}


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


def _describe(jobs: list[Job], new: list[Job], queued: list[Job]) -> str:
    done = len(jobs) - len(new) - len(queued)
    return f"Runs: {len(new)} to submit, {len(queued)} in the queue already, {done} done before."


def _explain(room: Room, runs: int, jobs: int) -> str:
    return (
        f"SLURM has room for {counted(room.jobs, 'more job')} ({room.limit}), so "
        f"{counted(jobs, 'job')} will work through {counted(runs, 'run')}."
    )


def _on_cpu(jobs: Sequence[Job]) -> bool:
    return all(job.config.device == "cpu" for job in jobs)


def _submit(
    study: StudyFolder, runs: list[Run], launcher: LauncherConfig, earlier: list[str]
) -> None:
    """Submit the runs, then the analysis, which also waits for the `earlier` SLURM jobs."""
    cluster, out = this_cluster(), study.path.resolve()
    folder = StudyFolder(out).submission(f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
    submission = Submission(f"gapscope-{uuid.uuid4().hex[:8]}", cluster.name)
    submitter = Submitter(folder, submission.name, setup_lines(launcher))
    place = str(Path.cwd()), list(sys.path)
    options = run_options(launcher, _on_cpu([job for run in runs for job in run]))
    send = partial(submitter.send, partial(on_node.work, str(folder.path), *place), options)
    sizes = array_sizes(len(runs), cluster.array_size, launcher.parallelism)
    try:
        ids = _queue_jobs(study, send, options, sizes, len(runs), launcher.parallelism)
        shares = dict(zip(ids, deal(runs, len(ids)), strict=True))
        for task, share in shares.items():
            submission.add(task, share)
        submission.write(folder)
        _announce(shares)
        after = with_dependency(analysis_options(launcher), array_ids([*earlier, *ids]))
        report = partial(on_node.report, str(out), *place)
        _queue_analysis(submission, partial(submitter.send, report, after, 1, 1))
        submission.write(folder)
        for task, share in shares.items():
            Share(share, str(out) if submission.reports_itself else None).write(folder.share(task))
    except BaseException:  # as after Ctrl-C: a job without its share would only hold its node
        with suppress(SchedulerError):
            call_slurm("scancel", "--quiet", f"--name={submission.name}")
        raise


def _announce(shares: dict[str, list[Run]]) -> None:
    for array in array_ids(shares):
        runs = sum(len(share) for task, share in shares.items() if array_ids([task]) == [array])
        say(f"Submitted job {array}: {counted(runs, 'run')}.")


def _queue_analysis(submission: Submission, send: Callable[[], list[str]]) -> None:
    try:
        (submission.analysis,) = send()
        say(f"Submitted job {submission.analysis}: the analysis, once the runs have ended.")
    except SchedulerError as error:
        if submission.tasks and isinstance(error, QueueFull):
            submission.reports_itself = True
            say("There is no room for an analysis job, so the last of these writes the tables.")
        else:
            say(
                f"The runs are queued, but the analysis is not. {error} Run `gapscope report` once "
                "they have ended, or repeat the command with options under "
                "launcher.analysis_sbatch.",
                stderr=True,
            )


def _queue_jobs(
    study: StudyFolder,
    send: Callable[[int, int], list[str]],
    options: Options,
    sizes: list[int],
    runs: int,
    parallelism: int | None,
) -> list[str]:
    """Submit as much of the arrays as there is room for, and at least one job. Returns the ids."""
    ids: list[str] = []
    sizes = list(sizes)
    while sizes:
        size = sizes.pop(0)
        room = room_for(options, size + 1)
        if room.jobs == 0 and not ids:
            _await_room(study, options, room)
            sizes.insert(0, size)
            continue
        if room.limit:
            size, sizes = max(jobs_within(room.jobs, parallelism), int(not ids)), []
        try:
            ids += send(size, parallelism or size) if size else []
        except SchedulerError as error:
            if ids:  # these can do all the runs
                say(str(error), stderr=True)
                break
            if not isinstance(error, QueueFull) or size == 1:
                raise UserError(
                    f"{error} Nothing was submitted. Repeat the command with corrected launcher "
                    "keys, or as it is if SLURM could not be reached."
                ) from error
            sizes = [size // 2]  # another command has taken some of the room meanwhile
            continue
        if room.limit and len(ids) < runs:
            say(_explain(Room(room.jobs + len(ids) - size, room.limit), runs, len(ids)))
    return ids


def _await_room(study: StudyFolder, options: Options, room: Room) -> None:
    """Return once one job would be taken. A group's or account's limit counts others' jobs too."""
    shared = any(word in room.limit for word in ("Grp", "Account"))
    started, mark, told = time.monotonic(), state_of(study.cancelled), False
    while True:
        can_clear = shared or call_slurm("squeue", "-h", "--all", "--me", "-o", "%i")
        has_room = room_for(options, 1).jobs
        if state_of(study.cancelled) != mark:
            raise UserError("The study was cancelled while this command waited for room.")
        if has_room:
            return
        if not can_clear:
            raise UserError(
                f"SLURM takes no job ({room.limit}), though you have none queued. Choose another "
                "launcher.account, launcher.qos or launcher.partition."
            )
        if not told:
            say(f"The queue is full ({room.limit}). Waiting for a job to end; Ctrl-C gives up.")
        told = True
        _pause(started)


def _pause(started: float) -> None:
    """A long wait asks SLURM less and less often."""
    time.sleep(min(_LONGEST_POLL_SECONDS, 1 + (time.monotonic() - started) / 60))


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
                if not left and not queue.will_report:
                    return unfinished
            _pause(started)
