"""Passes on fake CUDA tensors, which have no values but take torch's real dispatch for a GPU."""

import copy
import heapq
from contextlib import contextmanager, nullcontext

import pytest
import torch
from gapscope.pipeline.engine import survey
from gapscope.pipeline.engine.hardware import numerics
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_map

CUDA = torch.device("cuda", 0)


def backward(output, inputs, allow_unused=False):
    """`torch.autograd.grad` by torch's own nodes. Its engine would ask the driver for streams."""
    arrived, waiting = {}, []

    def send(node, place, gradient):
        if node not in arrived:
            arrived[node] = [None] * len(node._input_metadata)
            heapq.heappush(waiting, (-node._sequence_nr(), id(node), node))
        gradient, earlier = gradient.sum_to_size(node._input_metadata[place].shape), arrived[node]
        earlier[place] = gradient if earlier[place] is None else earlier[place] + gradient

    edges = [get_gradient_edge(each) for each in ([inputs] if torch.is_tensor(inputs) else inputs)]
    with torch.no_grad():
        send(output.grad_fn, output.output_nr, torch.ones_like(output))
        while waiting:
            node = heapq.heappop(waiting)[2]
            if node.next_functions:
                found = node(*arrived[node])
                found = found if isinstance(found, tuple) else (found,)
                for (before, place), gradient in zip(node.next_functions, found, strict=True):
                    if before is not None and gradient is not None:
                        send(before, place, gradient)
    found = [arrived[edge.node][edge.output_nr] if edge.node in arrived else None for edge in edges]
    assert allow_unused or all(each is not None for each in found)
    return found


@contextmanager
def fake_cuda(module, *values):
    """`values` with each tensor as a fake CUDA one, under the settings of a run on a GPU."""

    def fake(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.autograd, "grad", backward)
        patch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
        with numerics(CUDA, module, exact=True), FakeTensorMode():
            yield tree_map(fake, values)


def survey_as_on_a_gpu(patch):
    """Have each pass of a survey run on fake CUDA tensors too, and raise what it would there."""

    def shadowed(method):
        def both(trial, *arguments, **options):
            twin, tensors = copy.copy(trial), (trial.weights, trial.buffers, trial.x, trial.y)
            with fake_cuda(trial.module, *tensors) as fakes:
                twin.weights, twin.buffers, twin.x, twin.y = fakes
                method(twin, *arguments, **options)
            return method(trial, *arguments, **options)

        return both

    for name in ("_step", "_grams"):
        patch.setattr(survey._Trial, name, shadowed(getattr(survey._Trial, name)))
