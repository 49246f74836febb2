"""The `launcher.` keys as sbatch options, and the memory that a job gets from them."""

import re
from dataclasses import replace
from typing import Any

from ..support.host_memory import memory_limit, slurm_bytes, slurm_count
from .schema import LauncherConfig

# By sbatch's long name, without its dashes in front. True stands for a bare flag.
Options = dict[str, Any]

# The bytes that a cluster's node is taken to have when the job does not say how much it needs.
NODE_MEMORY = 10**12
# The options that submitting, resuming, `status` and `cancel` depend on.
RESERVED_OPTIONS = (
    *("array", "job-name", "output", "error", "open-mode", "signal", "wrap", "wait", "clusters"),
    *("parsable", "quiet", "test-only"),
)
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# The analysis needs no GPU, and should not wait for a node that has one.
_FOR_RUNS_ONLY = ("gres", "gpu", "constraint", "exclusive", "nodelist", "dependency")
# For a `launcher.` key, a pattern of the entries of `launcher.sbatch` that take its place.
_REPLACED_BY = {
    **{key: key for key in ("partition", "account", "qos", "constraint")},
    "gpus": "gres|gpus.*",
    "gpu_type": "gres|gpus.*",
    "cpus": "cpus-per-(task|gpu)",
    "mem_gb": "mem|mem-per-(cpu|gpu)",
    "timeout_min": "time",
}


def run_options(launcher: LauncherConfig, on_cpu: bool) -> Options:
    """The options of a job that trains a run."""
    gpus = int(not on_cpu) if launcher.gpus is None else launcher.gpus
    kind = f"{launcher.gpu_type}:" if launcher.gpu_type else ""
    extra = _dashed(launcher.sbatch)
    # SLURM refuses a job that asks for one resource in two ways.
    if any(key.startswith("gpus") for key in _given(extra)):
        gpus = 0
    mem_gb = None if any(key.startswith("mem-per-") for key in _given(extra)) else launcher.mem_gb
    options = {
        "partition": launcher.partition,
        "account": launcher.account,
        "qos": launcher.qos,
        "constraint": launcher.constraint,
        "gres": f"gpu:{kind}{gpus}" if gpus else None,
        "ntasks": 1,
        "cpus-per-task": None if extra.get("cpus-per-gpu") else launcher.cpus,
        "mem": f"{round(mem_gb * 1024)}M" if mem_gb else None,
        "time": launcher.timeout_min,
        "requeue": True,
        # B: sends the signal to the batch script's process, which Python replaces.
        "signal": f"B:USR2@{warning_seconds(launcher)}",
    }
    return _given(options | extra)


def replacing_entry(launcher: LauncherConfig, key: str) -> str | None:
    """The entry of `launcher.sbatch` that a run's job follows in place of the key's value."""
    if key not in _REPLACED_BY or getattr(launcher, key) is None:
        return None
    entries = _given(launcher.sbatch)
    return next((e for e in entries if re.fullmatch(_REPLACED_BY[key], e.replace("_", "-"))), None)


def analysis_options(launcher: LauncherConfig) -> Options:
    """The options of the job that writes the report."""
    own = _dashed(launcher.analysis_sbatch)
    dropped = _FOR_RUNS_ONLY + (MEMORY_OPTIONS if _given(own).keys() & MEMORY_OPTIONS else ())
    kept = {
        key: value
        for key, value in _dashed(launcher.sbatch).items()
        if not any(word in key for word in dropped)
    }
    return run_options(replace(launcher, gpus=0, constraint=None, sbatch=kept | own), on_cpu=True)


def warning_seconds(launcher: LauncherConfig) -> int:
    """How long before its time limit a job is told to write a checkpoint."""
    return min(launcher.warning_seconds, launcher.timeout_min * 60 // 2)


def job_memory(launcher: LauncherConfig) -> int:
    """The bytes of main memory that a run may use, wherever `launcher` sends it."""
    if launcher.name == "local":
        return memory_limit()
    options = run_options(launcher, on_cpu=False)
    gpus = _gpu_count(options)
    cpus = options.get("cpus-per-task") or slurm_count(options.get("cpus-per-gpu")) * gpus
    per_node, per_cpu, per_gpu = map(options.get, MEMORY_OPTIONS)
    return slurm_bytes(per_node, per_cpu, per_gpu, cpus, gpus) or NODE_MEMORY


def lacks_gpu(launcher: LauncherConfig) -> bool:
    """Whether `launcher.gpus=0`, and no entry of `launcher.sbatch` can get the job a GPU."""
    options = run_options(launcher, on_cpu=False)
    asks = any(re.search("gres|gpu|tres|exclusive", key) for key in options)
    return launcher.gpus == 0 and not asks


def _gpu_count(options: Options) -> int:
    """From options such as gres=gpu:a100:2,scratch:10 or gpus-per-node=2."""
    asked = [str(value) for key, value in options.items() if key.startswith("gpus")]
    asked += re.findall(r"\bgpu\b[^,]*", str(options.get("gres", "")))
    return slurm_count(asked[0].rpartition(":")[2]) or 1 if asked else 0


def _dashed(options: Options) -> Options:
    return {key.replace("_", "-"): value for key, value in options.items()}


def _given(options: Options) -> Options:
    return {key: v for key, v in options.items() if v is not None and v is not False}
