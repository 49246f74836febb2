"""What kernels are written in: values whose operators emit LLVM's vector instructions.

A kernel is a Python function that runs once, when it is compiled. Python's own loops and conditions
in it unroll and specialize the code. `Code.range` and `Code.when` make the machine's loops and
conditions, and a `Variable` holds what changes in them. Arithmetic is IEEE's, in the order written.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
BYTE, INT32, INT64, INT128 = (ir.IntType(bits) for bits in (8, 32, 64, 128))
ADDRESS = ir.PointerType()


@dataclass(frozen=True)
class Processor:
    """LLVM's names for a CPU, from which the size and number of its vector registers follow."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def lanes(self) -> int:
        """The float32 numbers in a register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and not self.has("avx512f") else 32


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: ir.Type) -> str:
    """A type as the names of LLVM's intrinsic functions have it."""
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return lanes + _element(kind).intrinsic_name


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Any:
    def apply(self: "Value", other: "Number") -> "Value":
        emit = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        operands = self.code.alike(self, other)
        return Value(self.code, emit(*(operands[::-1] if reflected else operands)))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Value", other: "Number") -> "Value":
        builder = self.code.builder
        emit = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, emit(symbol, *self.code.alike(self, other)))

    return apply


class Value:
    """A number or a vector at run time. A number beside a vector is repeated in each lane.

    Integers wrap around. They compare and divide as signed ones, and `>>` shifts zeros in.
    """

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw = code, raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("sdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(each) for each in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the kernel runs. Use `Code.when` or `where`.")

    @property
    def is_float(self) -> bool:
        return _element(self.raw.type) in (FLOAT, DOUBLE)

    @property
    def lanes(self) -> int:
        """0 for a number."""
        return getattr(self.raw.type, "count", 0)

    def to(self, element: ir.Type) -> "Value":
        """Converted to another type. An integer is unsigned if it widens, and else signed."""
        have = _element(self.raw.type)
        if element == have:
            return self
        if self.is_float:
            name = "fpext" if element == DOUBLE else "fptrunc" if element == FLOAT else "fptosi"
        elif element in (FLOAT, DOUBLE):
            name = "sitofp"
        else:
            name = "zext" if element.width > have.width else "trunc"
        return Value(self.code, getattr(self.code.builder, name)(self.raw, self._of(element)))

    def bits_as(self, element: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.bitcast(self.raw, self._of(element)))

    def repeated(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.raw.type, lanes), ir.Undefined)
        first = Value(self.code, self.code.builder.insert_element(empty, self.raw, INT32(0)))
        return first.shuffled(first, [0] * lanes)

    def shuffled(self, other: "Value", order: Sequence[int]) -> "Value":
        """The lanes at `order`, of this vector's followed by those of `other`."""
        places = ir.Constant(ir.VectorType(INT32, len(order)), list(order))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, places))

    def lane(self, place: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, INT32(place)))

    def where(self, condition: "Value", otherwise: "Number") -> "Value":
        choices = self.code.alike(self, otherwise)
        return Value(self.code, self.code.builder.select(condition.raw, *choices))

    def at_most(self, limit: "Number") -> "Value":
        """NaN stays NaN, here and in `at_least`."""
        return self.code.like(self, limit).where(self > limit, self)

    def at_least(self, limit: "Number") -> "Value":
        return self.code.like(self, limit).where(self < limit, self)

    def times_plus(self, factor: "Number", term: "Number") -> "Value":
        """self · factor + term, in one instruction where the CPU has one."""
        return self._function("fmuladd", factor, term)

    def sqrt(self) -> "Value":
        return self._function("sqrt")

    def abs(self) -> "Value":
        return self._function("fabs")

    def polynomial(self, coefficients: Sequence[float]) -> "Value":
        """Σ_k coefficients[k] · self^k"""
        total = self.code.like(self, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total.times_plus(self, coefficient)
        return total

    def reduced(self, combine: Any) -> "Value":
        """Each lane holds all lanes combined, by a function of two vectors."""
        value, distance = self, self.lanes // 2
        while distance:
            partners = [lane ^ distance for lane in range(self.lanes)]
            value, distance = combine(value, value.shuffled(value, partners)), distance // 2
        return value

    def _of(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def _function(self, name: str, *others: "Number") -> "Value":
        operands = self.code.alike(self, *others)
        kind = operands[0].type
        return self.code.call(f"llvm.{name}.{_suffix(kind)}", kind, operands)


Number = Value | int | float


@dataclass(frozen=True)
class Pointer:
    """An address of numbers of one type. Offsets count those numbers."""

    code: "Code"
    raw: ir.Value
    element: ir.Type

    def __add__(self, offset: Value | int) -> "Pointer":
        index = self.code.integer(offset).raw
        moved = self.code.builder.gep(self.raw, [index], source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(self.code, self.code.builder.load((self + offset).raw, typ=self.element))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.code.builder.store(value.raw, (self + offset).raw)

    def to(self, element: ir.Type) -> "Pointer":
        return Pointer(self.code, self.raw, element)

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, INT64))

    def load(self, lanes: int, mask: Value | None = None) -> Value:
        """A vector. The lanes outside `mask` are not read, and hold 0."""
        kind = ir.VectorType(self.element, lanes)
        if mask is None:
            return Value(self.code, self.code.builder.load(self.raw, typ=kind, align=1))
        operands = self.raw, INT32(1), mask.raw, ir.Constant(kind, None)
        return self.code.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, operands)

    def store(self, vector: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.code.builder.store(vector.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(vector.raw.type)}.p0"
            self.code.call(name, ir.VoidType(), (vector.raw, self.raw, INT32(1), mask.raw))

    def prefetch(self) -> None:
        """Start to bring its line into the second-level cache. Any address is harmless."""
        self.code.call("llvm.prefetch.p0", ir.VoidType(), (self.raw, INT32(0), INT32(2), INT32(1)))


class Variable:
    """A value that the machine's loops and conditions may change. It ends up in a register."""

    def __init__(self, start: Value) -> None:
        self._code, self._kind = start.code, start.raw.type
        with self._code.builder.goto_entry_block():
            self._place = self._code.builder.alloca(self._kind)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place, typ=self._kind))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.raw, self._place)


class Code:
    """The body of a function of (arguments, seed, scratch), while it is being written.

    `scratch` is the thread's own memory, and starts on a cache line.
    """

    SIGNATURE = ir.FunctionType(ir.VoidType(), [ADDRESS, INT64, ADDRESS])

    def __init__(self, name: str, processor: Processor) -> None:
        self.processor, self.lanes = processor, processor.lanes
        self.module = ir.Module(name)
        self.module.triple = processor.triple
        function = ir.Function(self.module, self.SIGNATURE, name)
        function.attributes.add("nounwind")
        entry, body = function.append_basic_block(), function.append_basic_block()
        self.builder = ir.IRBuilder(entry)
        self.builder.branch(body)
        self.builder.position_at_end(body)
        self.arguments = Pointer(self, function.args[0], INT64)
        self.seed = Value(self, function.args[1])
        self.scratch = Pointer(self, function.args[2], FLOAT)

    def constant(self, element: ir.Type, number: float | list[int], lanes: int = 0) -> Value:
        kind = ir.VectorType(element, lanes) if lanes else element
        return Value(self, ir.Constant(kind, number))

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(INT64, number)

    def pointer(self, address: Value, element: ir.Type) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.raw, ADDRESS), element)

    def like(self, model: Value, number: Number) -> Value:
        """`number` with the type and the lanes of `model`."""
        if not isinstance(number, Value):
            number = float(number) if model.is_float else number
            return self.constant(_element(model.raw.type), number, model.lanes)
        return number.repeated(model.lanes) if model.lanes > number.lanes else number

    def alike(self, *numbers: Number) -> list[ir.Value]:
        widest = max((each for each in numbers if isinstance(each, Value)), key=lambda v: v.lanes)
        return [self.like(widest, each).raw for each in numbers]

    def call(self, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> Value:
        if name not in self.module.globals:
            kinds = [ADDRESS if each.type.is_pointer else each.type for each in operands]
            ir.Function(self.module, ir.FunctionType(result, kinds), name)
        return Value(self, self.builder.call(self.module.globals[name], operands))

    def first(self, count: Value, lanes: int) -> Value:
        """The mask of a vector's first `count` lanes."""
        return self.constant(INT32, list(range(lanes)), lanes) < count.at_most(lanes).to(INT32)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def either(self, condition: Value) -> Iterator[bool]:
        """Yields True and then False, for the code of the two cases."""
        with self.builder.if_else(condition.raw) as branches:
            for branch, case in zip(branches, (True, False), strict=True):
                with branch:
                    yield case

    def range(
        self, start: Value | int, stop: Value | int, step: Variable | int = 1
    ) -> Iterator[Value]:
        """A loop. It yields once, for the code of its body, which may set a variable `step`."""
        counter = Variable(self.integer(start))
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch((counter.value < stop).raw, body, end)
        self.builder.position_at_end(body)
        yield counter.value
        counter.value += step.value if isinstance(step, Variable) else step
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def vectors(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """A loop over `count` numbers: the offset of each vector, and a mask for the last."""
        whole = count & -lanes
        for offset in self.range(0, whole, lanes):
            yield offset, None
        with self.when(whole < count):
            yield whole, self.first(count - whole, lanes)
