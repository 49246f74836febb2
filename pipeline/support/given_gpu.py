"""What a process's environment says about the GPU that was set aside for it."""

import os

# The local pool tells each worker process how many of them share its GPU.
GPU_WORKERS = "GAPSCOPE_GPU_WORKERS"
# SLURM lists the numbers of a job's or a step's GPUs in the first two, and counts them in the last.
_SLURM_LISTS, _SLURM_COUNT = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"), "SLURM_GPUS_ON_NODE"


def gpu_workers() -> int:
    """How many of the local pool's workers use this process's GPU, or 0 if it is none of them."""
    return int(os.environ.get(GPU_WORKERS, 0))


def was_given_a_gpu() -> bool:
    """Whether SLURM or the local pool has set a GPU aside for this process."""
    by_slurm = any(map(os.environ.get, _SLURM_LISTS)) or os.environ.get(_SLURM_COUNT, "0") != "0"
    return by_slurm or gpu_workers() > 0
