"""How much main memory this process may use. It imports no torch, so checking data is quick."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

_SLURM_UNITS = {"K": 2**10, "M": 2**20, "": 2**20, "G": 2**30, "T": 2**40}


def memory_limit() -> int:
    """In bytes: the least of the machine's memory, its control group's and its SLURM job's."""
    names = "MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU", "CPUS_ON_NODE", "GPUS_ON_NODE"
    per_node, per_cpu, per_gpu, cpus, gpus = (os.environ.get(f"SLURM_{name}") for name in names)
    granted = slurm_bytes(per_node, per_cpu, per_gpu, cpus or 1, gpus)
    return min(_machine_memory(), granted or _machine_memory())


def slurm_bytes(
    per_node: object, per_cpu: object, per_gpu: object, cpus: object, gpus: object
) -> int:
    """A job's memory, from sizes such as 500 or 16G. It is 0 for no size and for a whole node.

    A size for each GPU comes first, since SLURM may set its default for a CPU beside it.
    """
    for size, count in ((per_gpu, gpus), (per_node, 1), (per_cpu, cpus)):
        found = re.fullmatch(r"(\d+)([KMGT]?)B?", str(size).upper())
        if found and slurm_count(count):
            return int(found[1]) * _SLURM_UNITS[found[2]] * slurm_count(count)
    return 0


def slurm_count(value: object) -> int:
    """It is 0 for anything but a whole number."""
    return int(str(value)) if str(value).isdecimal() else 0


@cache
def _machine_memory(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in version 2 or 1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                if (limit := _text(root / "sys/fs/cgroup" / controllers / folder / file)).isdigit():
                    yield int(limit)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
