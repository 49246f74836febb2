"""What a SLURM job does on its node: complete its share of the runs, or write the study's report.

The arguments are plain values, frozen at submission. `folder` and `path` are the working folder and
the import path of the command that submitted the job. The runs happen in a worker process, so that
one which crashes or runs out of memory takes no other with it.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...config.sbatch import warning_seconds
from ...config.schema import LauncherConfig
from ...store.job import Job
from ...store.layout import StudyFolder, SubmissionFolder
from ...store.status_file import JobState
from ...support.lock import describe, holder_of
from ..attempt import Requests, listening, record_death
from ..status import JobStatus, look_afresh
from ..worker import Worker
from .queue import Queue, SchedulerError, call_slurm, squeue
from .shares import Progress, Run, Share

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 1.0
_REQUEUE_SECONDS = 60.0
# How long the submitting command may take to deal out the runs, on a busy cluster.
_DEALING_SECONDS = 600.0
# What a job keeps of the warning before its time limit, to requeue itself.
_MARGIN_SECONDS = 10.0
_OVERRAN = (
    "At two time limits in a row it reached no checkpoint within launcher.warning_seconds. Raise "
    "that or launcher.timeout_min, and repeat the command."
)


def work(submission: str, folder: str, path: list[str]) -> None:
    """Complete this job's share.

    The process exits with status 1 unless its runs are all done, so that SLURM shows a failure too.
    """
    from submitit import JobEnvironment

    _enter(folder, path)
    files, slurm_job, requests = (
        SubmissionFolder(Path(submission)),
        JobEnvironment().job_id,
        Requests(),
    )
    with listening(requests, stop_on_usr2=True), _hearing_preemption(requests):
        share = _await_share(files.share(slurm_job), requests)
        turns = _Turns(share, files.progress(slurm_job), slurm_job, requests)
        finished = turns.take()
        if finished and share.report and not Queue(StudyFolder(Path(share.report))).has_runs_left:
            finished = _report_here(share.report, requests)
        if not finished and turns.may_restart():
            _requeue(slurm_job, requests.stop)
    if not finished or not all(job.is_done() for run in share.runs for job in run):
        sys.exit(1)


def report(out: str, folder: str, path: list[str]) -> None:
    """Replace this process with `gapscope report OUT`."""
    _enter(folder, path)
    # A report has no checkpoint to write, so it works until SLURM ends it. Both settings outlast
    # the exec.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout.flush()
    os.execve(sys.executable, *_report_command(out))


class _Turns:
    """Takes the runs of a share one after another, from where the job's last start left off."""

    def __init__(self, share: Share, path: Path, slurm_job: str, requests: Requests) -> None:
        self._path, self._slurm_job, self._requests = path, slurm_job, requests
        self._launcher: LauncherConfig = share.runs[0][0].config.launcher
        self._progress = Progress.read(path)
        self._left = deque(run for run in share.runs if run[0].id not in self._progress.ended)
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._worker: Worker | None = None
        self._overran, self._over = False, threading.Event()

    def take(self) -> bool:
        """Whether every run has ended. If not, a stop has been asked for and answered."""
        threading.Thread(target=self._keep_time_limit, daemon=True).start()
        held: set[str] = set()
        while self._left and not self._requests.stop:
            run = self._left[0]
            if self._complete(run):
                self._end_turn()
            elif not self._requests.stop:  # another process holds it, so the others go first
                self._left.rotate(-1)
                if run[0].id in held:
                    time.sleep(_RETRY_SECONDS)
                else:
                    print(f"Run {run[0].id} must wait. {describe(holder_of(run[0].folder.lock))}")
                held.add(run[0].id)
        self._over.set()
        self._dismiss_worker()
        if self._left:
            self._note_overrun(self._left[0])
        return not self._left

    def may_restart(self) -> bool:
        """A run that has used up its restarts is given up, and the job goes on with the others."""
        most = self._launcher.max_requeues
        if self._restarts - self._progress.restarts < most:
            return True
        print(f"Not requeued for this run: launcher.max_requeues is {most}. Repeat the command.")
        if most == 0 or len(self._left) < 2:
            return False
        self._end_turn()
        return True

    def _complete(self, run: Run) -> bool:
        """Whether all the run's jobs have ended, as done or as failed."""
        for job in run:
            result = self._attempt(job)
            if result.state == JobState.PENDING:
                return False
            print(f"Run {job.id}. Its log is {job.folder.log}")
            print(result.traceback + (result.reason or f"It is {result.state}."))
            if result.state == JobState.INTERRUPTED:
                return False
            if result.state == JobState.FAILED:  # an error can leave CUDA unusable in its process
                self._dismiss_worker()
        return True

    def _attempt(self, job: Job) -> JobStatus:
        if self._worker is None or not self._worker.alive:
            self._dismiss_worker()
            self._worker = Worker(None, None, slurm_job=self._slurm_job)
            self._worker.start(lambda: not self._requests.stop)
        if self._requests.stop:
            return JobStatus(JobState.PENDING)
        return self._worker.run(job, self._requests)

    def _dismiss_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None

    def _end_turn(self) -> None:
        self._progress.ended.append(self._left.popleft()[0].id)
        self._progress.restarts = self._restarts
        self._save()

    def _save(self) -> None:
        with suppress(OSError):  # a full disk is reported by the runs
            self._progress.write(self._path)

    def _keep_time_limit(self) -> None:
        """Kill a run that is late with its checkpoint: a job that times out is not requeued."""
        while self._requests.stop != "SIGUSR2":
            if self._over.wait(_POLL_SECONDS):
                return
        warning = warning_seconds(self._launcher)
        if not self._over.wait(max(warning - _MARGIN_SECONDS, warning / 2)):
            self._overran = True
            if (worker := self._worker) is not None:
                worker.kill()

    def _note_overrun(self, run: Run) -> None:
        """A run that hangs must not use up one time limit after another."""
        again = self._overran and self._progress.overran == run[0].id
        self._progress.overran = run[0].id if self._overran else None
        self._save()
        if again:
            print(_OVERRAN)
            for job in run:
                if not job.is_done():
                    record_death(job, _OVERRAN, self._slurm_job)
            self._end_turn()
        elif self._overran:
            print("The time limit came before a checkpoint, so the run goes on from its last one.")


def _enter(folder: str, path: list[str]) -> None:
    os.chdir(folder)
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    os.environ["PYTHONUNBUFFERED"] = "1"  # so that what a worker prints outlasts its death


def _await_share(path: Path, requests: Requests) -> Share:
    """A job can start before the command that submitted it has dealt out the runs."""
    deadline = time.monotonic() + _DEALING_SECONDS
    while not path.exists():
        if requests.stop == "SIGTERM" or time.monotonic() > deadline:
            sys.exit("The command that submitted this job gave it no runs. Repeat the command.")
        time.sleep(_POLL_SECONDS)
        look_afresh(path.parent)
    return Share.read(path)


@contextmanager
def _hearing_preemption(requests: Requests) -> Iterator[None]:
    """Ask for a stop when a preemption's grace time begins.

    SLURM then signals only a job's steps, and not its batch script. So an idle step runs beside the
    work, and its end by a signal is the news. Where srun fails, the job works without it.
    """
    options = "--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--quiet"
    command = "srun", *options, "--job-name=preemption-watch", shutil.which("cat") or "cat"
    try:
        step = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    except OSError:
        yield
        return

    def listen() -> None:
        if step.wait() == 128 + signal.SIGTERM:
            requests.stop = requests.stop or "SIGTERM"

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        with suppress(subprocess.TimeoutExpired):
            step.communicate(timeout=_RETRY_SECONDS)  # the end of its input ends it


def _report_command(out: str) -> tuple[list[str], dict[str, str]]:
    command = [sys.executable, "-P", "-m", "gapscope.pipeline", "report", out]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _report_here(out: str, requests: Requests) -> bool:
    """Whether the report came to its end before a stop was asked for."""
    command, environment = _report_command(out)
    with subprocess.Popen(command, env=environment) as process:
        while process.poll() is None and not requests.stop:
            time.sleep(_POLL_SECONDS)
        process.kill()
    return not requests.stop or process.returncode >= 0


def _requeue(slurm_job: str, cause: str) -> None:
    """Go back to the queue, unless SLURM is already ending the job.

    SLURM is ending it after `scancel`, and then it must stay cancelled, and after a preemption, and
    then SLURM requeues it. The queue tells these cases from the warning of a time limit and from a
    preemption's grace time, in which the job is still listed as running.
    """
    try:
        entry = squeue([os.environ["SLURM_JOB_NAME"]]).get(slurm_job)
        if entry is None or entry.state != "RUNNING":
            return
        print(f"Requeueing after {cause}.")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        call_slurm("scontrol", "requeue", slurm_job)
        time.sleep(_REQUEUE_SECONDS)  # SLURM now ends the process
    except SchedulerError as error:
        print(f"Not requeued. {error}")
