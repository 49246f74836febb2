"""A sweep's progress on standard error: bars on a terminal, plain lines in a log."""

import time
from collections.abc import Sequence
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from ..config.measures import PROBE_PREFIX
from ..probes import probe_class
from ..probes.base import TwinProbe
from ..store.job import Job
from ..store.labels import job_titles
from ..store.status_file import StatusFile
from ..support.terminal import console

_LINE_SECONDS = 60.0
_MOST_BARS = 8
_ESTIMATE = " About {} left."
_UPPER_LIMIT = " Up to {} left, and less as seeds reach train.stop_loss."
# The share of a run that training and its twins are taken to be. The other probes' lengths are not
# known beforehand.
_TRAINING_SHARE = 0.8


class Display:
    """A context that shows how many of the jobs have ended, and how far the active ones are."""

    def __init__(self, jobs: Sequence[Job], among: Sequence[Job] = ()) -> None:
        """`among` has all the command's jobs, which the names must tell apart."""
        self._titles = job_titles(among or jobs)
        self._by_id = {job.id: self.title(job) for job in reversed(jobs)}
        self._console, self._total = console(stderr=True), len(jobs)
        # Progress is a share of train.epochs, which train.stop_loss turns into a mere cap.
        self._capped = any(job.config.train.stop_loss is not None for job in jobs)
        self._trainings = {job.id: _trainings(job) for job in jobs}
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.percentage:3.0f}%"),
            TextColumn("up to" if self._capped else "about"),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=3600,
        )
        self._whole = self._bars.add_task("", total=self._total, visible=self._total > 1)
        self._shown: dict[str, TaskID] = {}
        self._started = self._last_line = time.monotonic()

    def __enter__(self) -> "Display":
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def title(self, job: Job) -> str:
        return self._titles[job.key]

    def say(self, message: str, routine: bool = False) -> None:
        """A terminal leaves out the `routine` lines, since its bars tell the same."""
        if not (routine and self._console.is_terminal):
            self._console.print(message, soft_wrap=True)

    def update(self, ended: int, active: dict[str, StatusFile]) -> None:
        done = ended + sum(_share(status, self._trainings[run]) for run, status in active.items())
        headline = f"{ended} of {self._total} runs"
        phases = {
            f"{self._by_id[run]} {status.stage or 'starting'}": status.fraction
            for run, status in list(active.items())[:_MOST_BARS]
        }
        if self._console.is_terminal:
            self._bars.update(self._whole, description=headline, completed=done)
            for name in self._shown.keys() - phases.keys():
                self._bars.remove_task(self._shown.pop(name))
            for name, fraction in phases.items():
                if name not in self._shown:
                    self._shown[name] = self._bars.add_task(name, total=1)
                self._bars.update(self._shown[name], completed=fraction)
            self._bars.refresh()
        elif (now := time.monotonic()) - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            line = f"{headline} have ended."
            if done:
                left = timedelta(seconds=round((now - self._started) * (self._total - done) / done))
                line += (_UPPER_LIMIT if self._capped else _ESTIMATE).format(left)
            self.say(line + "".join(f" {name} {part:.0%}." for name, part in phases.items()))


def _trainings(job: Job) -> list[str]:
    """The phases in which the job trains all its seeds from the start, in their order."""
    names = [name for name in job.missing_probes() if not name.startswith(PROBE_PREFIX)]
    return ["training", *(name for name in names if issubclass(probe_class(name), TwinProbe))]


def _share(status: StatusFile, trainings: list[str]) -> float:
    if (phase := status.stage or "training") in trainings:
        return _TRAINING_SHARE * (trainings.index(phase) + status.fraction) / len(trainings)
    return _TRAINING_SHARE + (1 - _TRAINING_SHARE) * status.fraction
