"""A lock that holds across the nodes of a shared file system, where `flock` may not.

A lock is a folder of numbered files, and the highest names the holder. Whoever finds the holder
gone creates the next number, which only one process can do. A new holder deletes the files well
below its own. A slow process may then create one of those again, so a claim counts only if it is
still the highest once it exists. The file's time is the holder's heartbeat. A released claim says
so in its first bytes, and has the time zero. Either is enough, since a mount may refuse to set
times and a full disk may refuse the write.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

_HEARTBEAT_SECONDS = 15.0
# Long enough for a slow file server, and for the clocks of two nodes to differ.
_SILENCE_SECONDS = 180.0
# How long a new holder may take to write its name into its file.
_NAMING_SECONDS = 10.0
_RETRY_SECONDS = 0.1
# How far this machine's clock may have been set since a process started.
_CLOCK_STEP_SECONDS = 60.0
# A wait that takes longer is explained to the user.
_QUIET_SECONDS = 3.0
# So that a listing made while the lock changes hands still sees a recent claim.
_CLAIMS_KEPT = 4
_RELEASED = b"released "


@dataclass(frozen=True)
class Holder:
    """`pid` means something only on `host` and in its `namespace`. `job` is a SLURM job's id."""

    host: str = ""
    namespace: int = 0
    pid: int = 0
    since: float = 0.0
    job: str | None = None

    @classmethod
    def this_process(cls, job: str | None = None) -> "Holder":
        # Containers can share a host name and still not see each other's processes.
        namespace = Path("/proc/self/ns/pid")
        number = namespace.stat().st_ino if namespace.exists() else 0
        return cls(socket.gethostname(), number, os.getpid(), time.time(), job)

    def is_local(self) -> bool:
        """Whether this process can see the holder's."""
        here = Holder.this_process()
        return (self.host, self.namespace) == (here.host, here.namespace)


class Claim:
    """A held lock, released at the end of a `with`. `lost` is set if another has taken over."""

    def __init__(self, path: Path) -> None:
        self._path, self._released = path, threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self.lost = False

    def __enter__(self) -> "Claim":
        self._heart.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._released.set()
        self._heart.join()
        if not self._mark(_RELEASED, (0, 0)):
            # A next claim without a name soon counts as dead, and it takes no space.
            with suppress(OSError):
                self._path.with_name(str(int(self._path.name) + 1)).open("x").close()

    def _beat(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                self.lost = _highest(self._path.parent) > int(self._path.name)
            self._mark(b"{")  # its own first byte, which changes only the time

    def _mark(self, start: bytes, times: tuple[int, int] | None = None) -> bool:
        """Overwrite the file's first bytes, and set its times. Returns whether either worked."""
        worked = False
        with suppress(OSError):
            with self._path.open("r+b") as file:
                file.write(start)
            worked = True
        with suppress(OSError):
            os.utime(self._path, times)
            worked = True
        return worked


def try_claim(lock: Path, job: str | None = None) -> Claim | None:
    """The lock, or None while another process holds it."""
    lock.mkdir(parents=True, exist_ok=True)
    number = _highest(lock)
    holder = _living(lock / str(number))
    # SLURM starts a requeued job only after its earlier process has ended.
    if holder is not None and (job is None or holder.job != job):
        return None
    path = lock / str(number + 1)
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump(asdict(Holder.this_process(job)), file)
    except FileExistsError:
        return None
    except OSError:
        with suppress(OSError):
            os.utime(path, (0, 0))
        raise
    numbers = _numbers(lock)
    if max(numbers, default=0) > number + 1:
        return None
    for old in numbers:
        if old <= number + 1 - _CLAIMS_KEPT:
            with suppress(OSError):
                (lock / str(old)).unlink()
    return Claim(path)


def wait_for(lock: Path) -> Claim:
    """The lock, as soon as it is free. A long wait is explained on standard error."""
    quiet_until, told = time.monotonic() + _QUIET_SECONDS, False
    while (claim := try_claim(lock)) is None:
        if not told and time.monotonic() > quiet_until and (holder := holder_of(lock)):
            print(f"Waiting for the lock {lock}. {describe(holder)}", file=sys.stderr, flush=True)
            told = True
        time.sleep(_RETRY_SECONDS)
    return claim


def holder_of(lock: Path) -> Holder | None:
    """Who holds the lock, if that process is alive."""
    return _living(lock / str(_highest(lock)))


def describe(holder: Holder | None) -> str:
    """Who holds a lock, in a sentence or two for whoever waits for it."""
    if holder is None or not holder.host:
        return "Another process has just taken it."
    if holder.is_local() and holder.pid == os.getpid():
        return "Another thread of this process holds it."
    job = f", in SLURM job {holder.job}" if holder.job else ""
    text = f"Process {holder.pid} on {holder.host} holds it{job}."
    if not holder.is_local():
        text += f" If that has died, the lock is free within {_SILENCE_SECONDS / 60:.0f} minutes."
    return text


def _numbers(lock: Path) -> list[int]:
    return [int(path.name) for path in lock.glob("*") if path.name.isdecimal()]


def _highest(lock: Path) -> int:
    return max(_numbers(lock), default=0)


def _living(path: Path) -> Holder | None:
    """The holder that the file names, unless it has released the lock or died."""
    try:
        # Opening the file makes NFS fetch its time afresh.
        with path.open("rb") as file:
            beat, content = os.fstat(file.fileno()).st_mtime, file.read()
    except FileNotFoundError:
        return None
    if beat == 0 or content.startswith(_RELEASED):
        return None
    silence = time.time() - beat
    try:
        holder = Holder(**json.loads(content))
    except (ValueError, TypeError):  # the holder is about to write its name, or died first
        return Holder() if silence < _NAMING_SECONDS else None
    if holder.is_local():
        return holder if _is_running(holder) else None
    return holder if silence < _SILENCE_SECONDS else None


def _is_running(holder: Holder) -> bool:
    try:
        process = psutil.Process(holder.pid)
        # A process that started after the claim has only inherited the number.
        same = process.create_time() < holder.since + _CLOCK_STEP_SECONDS
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
