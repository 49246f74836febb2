"""What a run's log says about its device, and about the path that the engine takes on it."""

import torch

from ..builders.setup import Setup
from ..engine.cuda_graphs import graph_obstacle
from ..engine.device import device_name, why_no_gpu
from ..engine.hardware import MemoryPlan, fills_the_device, total_memory
from ..support.given_gpu import gpu_workers


def describe_device(device: torch.device, asked: str) -> str:
    """`asked` is the key `device`."""
    if device.type == "cuda":
        shared = f", shared by {gpu_workers()} workers" if gpu_workers() > 1 else ""
        return f"Device: {device_name(device)}, with {total_memory(device) / 1e9:.1f} GB{shared}"
    why = f", since there is no GPU. {why_no_gpu()}" if asked == "auto" else ""
    return f"Device: cpu{why}"


def describe_path(setup: Setup, plan: MemoryPlan) -> list[str]:
    """The chosen path, and a line with the reason for each faster way that it goes without."""
    network, traits = setup.network, setup.traits
    stacks = f"stacks of up to {plan.seeds} seeds" if plan.seeds > 1 else "one seed at a time"
    layout = ", channels-last" if traits.channels_last else ""
    lines = [f"Path: {type(network).__name__}{layout}, {stacks}, within {plan.bytes / 1e9:.1f} GB"]
    refused = {"functional calls": traits.plain} | traits.refused
    if traits.coupled:
        refused["per-example gradients"] = "an example's output depends on the rest of its batch"
    if traits.stackable and plan.seeds == 1 < setup.config.seeds:
        too_large = plan.device.type == "cuda" and not fills_the_device(traits)
        why = "two would not fit in memory" if too_large or plan.halvings else "it is faster alone"
        refused["stacked seeds"] = why
    if plan.device.type == "cuda":
        refused["a CUDA graph"] = graph_obstacle(network)
    return lines + [f"Without {way}: {why}" for way, why in refused.items() if why]
