"""Handing jobs to sbatch through submitit, and asking how many the cluster would take."""

import io
import os
import re
import shlex
import sys
from bisect import bisect_left
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ...config.sbatch import MEMORY_OPTIONS, RESERVED_OPTIONS, Options
from ...config.schema import LauncherConfig
from ...store.layout import SubmissionFolder
from .queue import SchedulerError, call_slurm

# As in AssocMaxSubmitJobLimit, QOSMaxSubmitJobPerUserLimit and QOSGrpSubmitJobsLimit.
_SUBMIT_LIMIT = re.compile(r"\w*SubmitJob\w*")
# The options whose variable is not SBATCH_ and their name in capitals.
_VARIABLES = {
    "array": "ARRAY_INX",
    "bb": "BURST_BUFFER",
    "mem": "MEM_PER_NODE",
    "switches": "REQ_SWITCH",
    "time": "TIMELIMIT",
}
# The launcher's keys always decide on GPUs and requeueing, also by asking for none.
_ALWAYS_OURS = ("SBATCH_GRES", "SBATCH_REQUEUE", "SBATCH_NO_REQUEUE")
# A command that itself runs in a job would pass these on, and they would describe the wrong job.
_OF_THIS_JOB = (
    *("SLURM_ARRAY_", "SLURM_RESTART_COUNT", "SLURM_MEM_PER_", "SLURM_CPUS_PER_"),
    *("SLURM_GPUS", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)


class QueueFull(SchedulerError):
    """SLURM refused a job because of a limit on queued jobs."""


@dataclass(frozen=True)
class Room:
    """How many more jobs SLURM would queue, and its name for the limit. Empty if none was met."""

    jobs: int
    limit: str = ""


@dataclass(frozen=True)
class Submitter:
    """Submits jobs under one name, with their scripts and logs in `folder`."""

    folder: SubmissionFolder
    name: str
    setup: list[str]

    def send(
        self, call: Callable[[], None], options: Options, count: int, at_once: int
    ) -> list[str]:
        """Submit an array of `count` jobs that each make the call, and return their ids."""
        # Imported here because local sweeps load this module too.
        from submitit import SlurmExecutor
        from submitit.core.utils import FailedJobError, FailedSubmissionError, JobPaths

        logs = SubmissionFolder(Path(str(self.folder.path).replace("%", "%%")))
        log = logs.log("%j" if count == 1 else "%A_%a")  # submitit makes a plain job of one
        # Without srun, a signal has no wrapper to end before the checkpoint is written.
        executor = SlurmExecutor(self.folder.path, python=f"exec {shlex.quote(sys.executable)} -P")
        executor.update_parameters(
            job_name=self.name,
            array_parallelism=at_once,
            setup=self.setup,
            use_srun=False,
            stderr_to_stdout=True,
            time=None,
            wckey=None,
            additional_parameters=options | {"output": log},
        )
        move = JobPaths.move_temporary_file

        # submitit links to the script once the job is queued, and some mounts have no links.
        def move_without_link(paths: JobPaths, file: Path, name: str, **_: Any) -> None:
            move(paths, file, name)

        try:
            with (
                patch.dict(os.environ, sbatch_environment(options), clear=True),
                patch.object(JobPaths, "move_temporary_file", move_without_link),
                redirect_stderr(io.StringIO()),  # submitit prints a refusal, and raises it too
            ):
                return [job.job_id for job in executor.submit_array([call] * count)]
        except (FailedJobError, FailedSubmissionError) as error:
            answer = " ".join(str(error).split())
            kind = QueueFull if _SUBMIT_LIMIT.search(answer) else SchedulerError
            raise kind(f"SLURM refused a job ({answer}).") from error


def room_for(options: Options, most: int) -> Room:
    """The room for up to `most` such jobs, which must fit one array.

    It asks `sbatch --test-only`, which weighs every limit of the user, the account, the QOS and the
    partition against what is queued now.
    """
    limit_met = partial(_limit_met, options)
    if not (limit := limit_met(most)):
        return Room(most)
    return Room(bisect_left(range(1, most), True, key=lambda n: bool(limit_met(n))), limit)


def sbatch_environment(options: Options) -> dict[str, str]:
    """This process's variables, without those that would overrule the options of a batch script."""
    ours = [*options, *RESERVED_OPTIONS]
    if options.keys() & MEMORY_OPTIONS:
        ours += MEMORY_OPTIONS
    if "cpus-per-task" in options:
        ours.append("cpus-per-gpu")
    names = {f"SBATCH_{_VARIABLES.get(key, key.upper().replace('-', '_'))}" for key in ours}
    names |= {*_ALWAYS_OURS, *(["SLURM_HINT"] if "hint" in options else [])}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in names and not name.startswith(("SBATCH_GPUS", *_OF_THIS_JOB))
    }


def open_variables(options: Options) -> list[str]:
    """The shell's `SBATCH_` settings that count for a job with these options."""
    kept = sorted(sbatch_environment(options).items())
    return [f"{name}={shlex.quote(value)}" for name, value in kept if name.startswith("SBATCH_")]


def setup_lines(launcher: LauncherConfig) -> list[str]:
    """A login node's thread limits would otherwise reach the job."""
    cpus = '"${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}"'
    return [f"export OMP_NUM_THREADS={cpus} MKL_NUM_THREADS={cpus}", *launcher.setup]


def flags(options: Options, quote: Callable[[str], str] = str) -> list[str]:
    return [
        f"--{key}" + ("" if value is True else f"={quote(str(value))}")
        for key, value in options.items()
    ]


def _limit_met(options: Options, count: int) -> str:
    """Other refusals are left to the real submission, since a test also fails for busy nodes."""
    array = [f"--array=0-{count - 1}"] if count > 1 else []
    command = "sbatch", "--test-only", *flags(options), *array, "--wrap=true"
    try:
        call_slurm(*command, environment=sbatch_environment(options))
    except SchedulerError as error:
        if found := _SUBMIT_LIMIT.search(str(error)):
            return found[0]
    return ""
