"""Compiling kernels for this CPU, keeping their machine code, and running them for many seeds.

LLVM comes with llvmlite, so no system compiler is needed. A kernel takes its sizes as arguments,
and is compiled once for each kind of CPU.
"""

import ctypes
import hashlib
import inspect
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import torch
from llvmlite import ir
from torch import Tensor

from ...config.schema import absolute
from ...support.files import replacing
from .language import DOUBLE, FLOAT, INT64, Code, Pointer, Processor, Value, Variable

_LOCK = threading.RLock()
_CHECKSUM = hashlib.sha256().digest_size
_THREAD = threading.local()
# Read on import, since an upgrade may replace the files before a kernel is first needed.
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


@dataclass(frozen=True)
class Matrix:
    """One seed's part of a (seeds, rows, columns) tensor, in a kernel. Strides count numbers."""

    start: Pointer
    seed_stride: Value
    row_stride: Value
    column_stride: Value

    def row(self, index: Value | int) -> Pointer:
        return self.start + self.row_stride * index

    def part(self, row: Value | int, column: Value | int) -> "Matrix":
        """The matrix from this row and column on."""
        return replace(self, start=self.row(row) + self.column_stride * column)

    @property
    def is_given(self) -> Value:
        return self.start.address.differs(0)


# A kernel's parameters are annotated with these. The caller gives a matrix as its address and its
# three strides, as `Queue.matrix` does, and the others as Python's numbers.
class Floats(Matrix): ...


class Doubles(Matrix): ...


class Integers(Matrix): ...


class Integer(Value): ...


class Real(Value): ...


_ELEMENTS = {Floats: FLOAT, Doubles: DOUBLE, Integers: INT64}
ABSENT = (0, 0, 0, 0)


class Kernel:
    """A decorator for a function of (code, parameters) that writes the code for one seed."""

    def __init__(self, write: Callable[..., None]) -> None:
        self.write, self.name = write, write.__name__.strip("_")
        self.kinds = [each.annotation for each in inspect.signature(write).parameters.values()][1:]
        fields = (
            "4q" if kind in _ELEMENTS else "d" if kind is Real else "q" for kind in self.kinds
        )
        # A call is the kernel's address, the call's length in words, and the arguments.
        self.layout = struct.Struct("=2q" + "".join(fields))

    def source(self, processor: Processor) -> str:
        """In LLVM's language."""
        code = Code(self.name, processor)
        words, values = code.arguments, list[Any]()
        for kind in self.kinds:
            if kind in _ELEMENTS:
                start = code.pointer(words[0], _ELEMENTS[kind]) + words[1] * code.seed
                values.append(kind(start, words[1], words[2], words[3]))
            else:
                values.append(words.to(DOUBLE if kind is Real else INT64)[0])
            words += 4 if kind in _ELEMENTS else 1
        self.write(code, *values)
        code.builder.ret_void()
        return str(code.module)


@Kernel
def _run_calls(code: Code, count: Integer, seeds: Integer) -> None:
    """Each seed takes all `count` calls, which follow the arguments, before the next one starts."""
    for seed in code.range(0, seeds):
        place = Variable(code.integer(2))
        for _ in code.range(0, count):
            call = code.arguments + place.value
            function = code.builder.inttoptr(call[0].raw, ir.PointerType(Code.SIGNATURE))
            code.builder.call(function, [(call + 2).raw, seed.raw, code.scratch.raw])
            place.value += call[1]


def _llvm() -> Any:
    from llvmlite import binding  # a large library, which many commands never need

    return binding


def host() -> Processor:
    llvm = _llvm()
    features = ""
    with suppress(RuntimeError):  # on some systems only the CPU's name tells them
        features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _machine(processor: Processor) -> Any:
    llvm = _llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, jit=True)


def machine_code(kernel: Kernel, processor: Processor) -> bytes:
    """An object file."""
    llvm, machine = _llvm(), _machine(processor)
    module = llvm.parse_assembly(kernel.source(processor))
    module.data_layout = str(machine.target_data)
    module.verify()
    # A kernel is unrolled and vectorized as it should be, so few passes have anything to do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return machine.emit_object(module)


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("GAPSCOPE_KERNELS") or Path(caches, "gapscope", "kernels"))


class Library(dict[Kernel, int]):
    """The kernels' addresses. Each is read from the user's cache, or else compiled and put there.

    A file is named by all that its code depends on, appears whole or not at all, and starts with
    its checksum. So jobs on different CPUs may share the folder. Without a folder that can be
    written, each process compiles for itself.
    """

    def __init__(self, processor: Processor) -> None:
        self.processor, llvm = processor, _llvm()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(processor))
        key = hashlib.sha256(f"{processor} {llvmlite.__version__}".encode() + _SOURCE)
        self._folder, self._key = cache_folder(), key.hexdigest()[:24]
        # ctypes releases the interpreter's lock during a call.
        kind = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
        self.run_calls = kind(self[_run_calls])

    def __missing__(self, kernel: Kernel) -> int:
        with _LOCK:
            if kernel not in self:
                self._engine.add_object_file(_llvm().ObjectFileRef.from_data(self._code(kernel)))
                self._engine.finalize_object()
                self[kernel] = self._engine.get_function_address(kernel.name)
            return self[kernel]

    def _code(self, kernel: Kernel) -> bytes:
        path = self._folder / f"{kernel.name}-{self._key}"
        with suppress(OSError):
            kept = path.read_bytes()
            if hashlib.sha256(kept[_CHECKSUM:]).digest() == kept[:_CHECKSUM]:
                return kept[_CHECKSUM:]
        code = machine_code(kernel, self.processor)
        with suppress(OSError), replacing(path, durable=False) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)
        return code


@cache
def _host_library() -> Library:
    return Library(host())


def library() -> Library:
    with _LOCK:
        return _host_library()


def on_one_core(tensor: Tensor) -> bool:
    """Whether the calling thread has a single CPU core for its work on `tensor`."""
    return tensor.is_cpu and torch.get_num_threads() == 1


def suits(tensor: Tensor) -> bool:
    """Whether kernels, rather than torch, should work on `tensor`."""
    return tensor.dtype == torch.float32 and on_one_core(tensor)


class Queue:
    """Calls of kernels, which `run` makes in one go and without the interpreter's lock.

    A seed takes all the calls in turn, so that its numbers stay in the core's cache. Seeds share no
    arithmetic, so a seed's results do not depend on the others. Kernels check no bounds: the
    function that adds a call checks its tensors.
    """

    def __init__(self, seeds: int) -> None:
        self.seeds = seeds
        self._library = library()
        self._calls: list[bytes] = []
        self._held: list[Tensor] = []
        self._scratch = 0

    def matrix(
        self, tensor: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32
    ) -> tuple[int, ...]:
        """The argument for a (seeds, rows, columns) tensor. One row may lack its axis."""
        shape: tuple[int, ...] = tensor.shape
        strides = tensor.stride()
        if len(shape) == 2:
            shape, strides = (shape[0], 1, shape[1]), (strides[0], 0, strides[1])
        if shape != (self.seeds, rows, columns) or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"Expected {dtype} of shape {(self.seeds, rows, columns)} on the CPU, and got "
                f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )
        self._held.append(tensor)
        return tensor.data_ptr(), *strides

    def rows(
        self, tensor: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32
    ) -> tuple[int, ...]:
        """`matrix`, for a kernel that takes each row to be contiguous."""
        argument = self.matrix(tensor, rows, columns, dtype)
        if argument[3] != 1 and columns > 1:
            raise ValueError(f"Expected contiguous rows, and got the strides {tensor.stride()}")
        return argument

    def strided(self, tensor: Tensor, shape: tuple[int, ...]) -> int:
        """The address of a float32 tensor of this shape, whose strides the caller passes."""
        if not (tensor.shape == shape and tensor.dtype == torch.float32 and tensor.is_cpu):
            raise ValueError(f"Expected float32 of shape {tuple(shape)} on the CPU")
        self._held.append(tensor)
        return tensor.data_ptr()

    def shared(self, *shape: int) -> Tensor:
        """A (seeds, ...) tensor for what only later calls of the same run read.

        The seeds take turns, so all have the same memory, which stays in the cache.
        """
        return torch.empty(shape).expand(self.seeds, *shape)

    def whole(self, tensor: Tensor, shape: tuple[int, ...]) -> int:
        """The address of a contiguous float32 tensor of this shape."""
        if not tensor.is_contiguous():
            raise ValueError(f"Expected a contiguous tensor, and got the strides {tensor.stride()}")
        return self.strided(tensor, shape)

    def add(self, kernel: Kernel, *arguments: float, scratch: int = 0) -> None:
        """`scratch` is how many bytes of `Code.scratch` the call may use."""
        layout = kernel.layout
        self._calls.append(layout.pack(self._library[kernel], layout.size // 8, *arguments))
        if scratch > self._scratch:
            self._scratch = scratch

    def program(self) -> "Program":
        """Take out the calls that have been added."""
        calls = struct.pack("=2q", len(self._calls), self.seeds) + b"".join(self._calls)
        held, self._calls, self._held = self._held, [], []
        return Program(self._library, calls, self._scratch, held)

    def run(self) -> "Program":
        """Take out the calls and make them."""
        has_calls, program = bool(self._calls), self.program()
        if has_calls:
            program()
        return program


@dataclass
class Program:
    """Calls of kernels, with the tensors whose addresses they hold."""

    library: Library
    calls: bytes
    scratch: int
    tensors: list[Tensor]

    def __call__(self) -> None:
        """Make the calls, on what their tensors hold now."""
        if getattr(_THREAD, "size", -1) < self.scratch:
            _THREAD.size, _THREAD.memory = self.scratch, torch.empty(self.scratch // 4 + 1)
        self.library.run_calls(self.calls, 0, _THREAD.memory.data_ptr())
