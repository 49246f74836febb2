"""Finding a run's GPU, and refusing one that torch cannot use."""

import re

import torch

from ..support.errors import UserError
from ..support.given_gpu import was_given_a_gpu

_OTHER_BUILD = "Install a build of torch that suits the GPU and its driver (see docs/install.md)"


def usable_gpu() -> torch.device:
    """The GPU that a run takes. It raises an error if there is none, or if torch cannot use it."""
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        _check_kernels(device)
        return device
    if was_given_a_gpu():
        raise UserError(
            f"This job was given a GPU, but torch finds none. {why_no_gpu()} {_OTHER_BUILD}, or "
            "train on the CPU with device=cpu."
        )
    raise UserError(
        f"device=cuda, but torch finds no GPU here. {why_no_gpu()} Use device=cpu or device=auto, "
        "or see docs/install.md for the drivers and GPUs that work."
    )


def why_no_gpu() -> str:
    """torch's own reason, such as a driver that is too old."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        reason = re.split(r"\.\s|\n", str(error))[0].removesuffix(".")
        return f"torch {torch.__version__} says: {reason}."
    return f"torch {torch.__version__} gives no reason."


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def _check_kernels(device: torch.device) -> None:
    """Compiled kernels run on later GPUs of their major version, and PTX on all later ones.

    Launching a kernel would tell too, but would take GPU memory in a process that only plans.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    found = torch.cuda.get_device_capability(device)
    usable = (
        (int(major), int(minor)) <= found and (kind == "compute" or int(major) == found[0])
        for kind, major, minor in built
    )
    if built and not any(usable):  # a build for AMD's GPUs names no such versions
        versions = ", ".join(dict.fromkeys(f"{major}.{minor}" for _, major, minor in built))
        raise UserError(
            f"The GPU {device_name(device)} has compute capability {found[0]}.{found[1]}, and "
            f"torch {torch.__version__} has kernels only for {versions}. {_OTHER_BUILD}, choose "
            "another GPU (on SLURM, with launcher.gpu_type), or use device=cpu."
        )
