"""Going on with smaller stacks when memory runs out.

A step or a probe that fails halfway leaves arrays half written. So the work is not patched up where
it stopped, but starts again from what is on disk, just as after a pause.
"""

import gc
import logging
from collections.abc import Callable

import torch

from ..config.schema import Config
from ..engine.hardware import MemoryPlan, memory_plan
from ..engine.out_of_memory import is_out_of_memory
from ..support.errors import UserError
from ..support.given_gpu import gpu_workers

log = logging.getLogger("gapscope")


def within_memory(config: Config, device: torch.device, work: Callable[[MemoryPlan], None]) -> None:
    """Call `work`, and again with half the plan each time that it runs out of memory."""
    with memory_plan(device, config.seeds) as plan:
        while True:
            try:
                return work(plan)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if not plan.can_shrink:
                    raise UserError(_no_room(config, device, error)) from error
                plan.shrink()
                log.warning("Memory ran out, so the run goes on with less: %s", _text(error))
            # Only here has the error let go of its frames, and they of their tensors.
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()


def _no_room(config: Config, device: torch.device, error: Exception) -> str:
    remedies = f"Lower train.batch_size={config.train.batch_size}, the model's size or the data's"
    if gpu_workers() > 1:
        remedies += f", or launcher.workers, which puts {gpu_workers()} runs on this GPU"
    if device.type == "cuda":
        remedies += ". Or take a larger or an idle GPU, or device=cpu"
    return f"Memory ran out even with one seed at a time. {remedies}. The error was: {_text(error)}"


def _text(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
