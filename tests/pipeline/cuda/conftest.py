"""The fixture `gpu`: a real one, and a simulation that every machine can run.

The simulation keeps all tensors on the CPU and marks those that would be on the GPU. It refuses to
mix the two kinds, counts the calls that would wait, and replays a graph as CUDA does: the same
operations on the same memory. It says nothing about CUDA's own kernels, or about speed.
"""

import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from gapscope.pipeline.engine.threads import Workers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
WAITING = {"item", "tolist", "nonzero", "unique", "equal", "allclose", "linalg_eigh"}
WAITING |= {"linalg_eigvalsh", "__bool__", "__int__", "__float__", "__index__"}
MIXING = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
NO_GPU = "there is no CUDA device"
WAIT = "called a synchronizing CUDA operation"


def storage(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def on_gpu(tensor):
    return hasattr(storage(tensor), "on_gpu")


def tensors_in(value):
    """It runs several times for each operation, where torch's `tree_leaves` would be slow."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def marked(value):
    for tensor in tensors_in(value):
        storage(tensor).on_gpu = True
    return value


class Placement(TorchFunctionMode):
    """Follows each tensor's device."""

    sync_debug_mode = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        given = tensors_in([args, kwargs])
        gpu = [on_gpu(tensor) for tensor in given]
        if name == "__get__" and gpu[0]:
            facts = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in facts:
                return facts[func.__self__.__name__]
        if name in ("to", "cpu"):
            return self.move(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        if name == "_parse_to" or name == "device":
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            target, kwargs["device"] = torch.device(kwargs["device"]), CPU
            made = func(*args, **kwargs)
            return self.move(made, target) if "tensor" in name else self.put(made, target)
        if not any(gpu):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become a NumPy array.")
        host = [tensor for tensor, there in zip(given, gpu, strict=True) if not there]
        host = [tensor for tensor in host if tensor.dim()]
        indexing = name in ("__getitem__", "__setitem__")
        indices = tensors_in(args[1]) if indexing else []
        if indexing and not indices:
            allowed = True  # a plain slice takes any value
        elif indexing:
            allowed = gpu[0] and all(any(each is index for index in indices) for each in host)
        else:
            allowed = name in MIXING or not host
        if not allowed:
            raise RuntimeError(f"{name} got tensors on the CPU and on the GPU.")
        masked = any(index.dtype == torch.bool for index in indices)
        if host or masked or name in WAITING or name == "new_tensor":
            self.wait()
        result = func(*args, **kwargs)
        return result if name in MIXING else marked(result)

    def move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = CUDA if on_gpu(args[0]) else CPU, args[0].dtype
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        device = device or (CUDA if on_gpu(tensor) else CPU)
        crosses = (device.type == "cuda") != on_gpu(tensor)
        if crosses:
            self.wait()
        layout = layout or torch.preserve_format
        return self.put(
            tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout), device
        )

    def put(self, tensor, device):
        return marked(tensor) if device.type == "cuda" else tensor

    def wait(self):
        if Placement.sync_debug_mode == "error":
            raise RuntimeError(WAIT)
        if Placement.sync_debug_mode == "warn":
            warnings.warn(WAIT, stacklevel=1)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, result in self.calls:
                found = tensors_in(func(*args, **kwargs))
                for old, new in zip(tensors_in(result), found, strict=True):
                    if storage(old) is not storage(new):
                        old.data.copy_(new)


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls, CPU)


def simulate(patch):
    own = torch.Generator()  # a GPU's is not the CPU's, though simulated kernels draw from that
    stand_ins = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "simulated GPU",
        "get_arch_list": lambda: ["sm_80"],
        "get_device_capability": lambda device: (8, 0),
        "mem_get_info": lambda device: (2**30, 2**30),
        "memory_reserved": lambda device: 0,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=2**30),
        "default_generators": (own,),
        "get_rng_state": lambda device: own.get_state(),
        "set_rng_state": lambda state, device: own.set_state(state),
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        "Stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph": lambda graph, **options: graph,
        "get_sync_debug_mode": lambda: Placement.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(Placement, "sync_debug_mode", mode),
    }
    for name, value in stand_ins.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(torch, "Generator", Generator)
    # Before a step, torch's Adam asks the driver whether a graph is being captured.
    patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    plain_map = Workers.map

    def placed_map(workers, work, stacks):
        def placed(*arguments):
            with Placement():
                work(*arguments)

        plain_map(workers, placed, stacks)

    patch.setattr(Workers, "map", placed_map)
    return Placement()


@pytest.fixture(params=["real", "simulated"])
def gpu(request, monkeypatch):
    if request.param == "real" and not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    with simulate(monkeypatch) if request.param == "simulated" else nullcontext():
        yield


@pytest.fixture
def waits(gpu):
    """A context that lists the calls that wait for the GPU."""

    @contextmanager
    def listing():
        found = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode(0)
        found += [each for each in caught if WAIT in str(each.message)]

    return listing


def pytest_terminal_summary(terminalreporter):
    """A green run without a GPU must not be taken for a check of one."""
    skipped = [
        report for report in terminalreporter.getreports("skipped") if NO_GPU in report.longreprtext
    ]
    if skipped:
        terminalreporter.write_line(
            f"NO REAL GPU WAS USED. The {len(skipped)} checks that need one were skipped, and have "
            "not passed. The others ran on the CPU, with a simulated GPU or fake CUDA tensors.",
            yellow=True,
            bold=True,
        )
