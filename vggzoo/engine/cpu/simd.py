"""Vector arithmetic for Numba, whose own loops do not vectorise these kernels well.

Python arithmetic on a `Vector` emits LLVM instructions, so a formula written once is the kernel on every processor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from vggzoo.compiling import CPU_FEATURES, compiled

LANES = 16 if "avx512bw" in CPU_FEATURES else 8
VECTOR, LINE = 4 * LANES, 64
"""Bytes in a vector, and in a cache line."""

_INT, _LONG, _BITS = ir.IntType(32), ir.IntType(64), ir.IntType(LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT16, _INT32, _INT64 = (ir.VectorType(ir.IntType(bits), 32 * LANES // bits) for bits in (16, 32, 64))
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_ROUNDER = 1.5 * 2**23  # in a sum with this, the last bit is worth 1


@dataclass(frozen=True)
class Value:
    """A number that the kernel will hold at run time."""

    builder: ir.IRBuilder
    raw: ir.Value

    def _emit(self, instruction: str, other: Any, **options: Any) -> ir.Value:
        operand = other.raw if isinstance(other, Value) else self.raw.type(other)
        return getattr(self.builder, instruction)(self.raw, operand, **options)

    def _call(self, name: str, returns: ir.Type, *operands: ir.Value) -> ir.Value:
        signature = ir.FunctionType(returns, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), operands)


class Vector(Value):
    """Four-byte lanes. Each holds a float32 or, where a method says so, an int32 or two int16."""

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._like(self._emit("fadd", other, flags=["contract"]))

    def __sub__(self, other: "Vector") -> "Vector":
        return self._like(self._emit("fsub", other, flags=["contract"]))

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._like(self._emit("fmul", other, flags=["contract"]))

    def unfused_product(self, other: "Vector") -> "Vector":
        """Rounded before it is added to anything, so that equal products cancel exactly."""
        return self._like(self._emit("fmul", other))

    def __truediv__(self, other: "Vector") -> "Vector":
        return self._like(self._emit("fdiv", other))

    def sqrt(self) -> "Vector":
        return self._like(self._call(f"llvm.sqrt.v{LANES}f32", _FLOATS, self.raw))

    def total(self) -> "Vector":
        """The sum of all lanes, in every lane."""
        total = self
        for bit in range(LANES.bit_length() - 1):
            total += total._pick(total.raw, total.raw, np.arange(LANES) ^ 1 << bit)
        return total

    def exceeds(self, other: "Vector") -> "Integer":
        """A bit for each lane. A NaN sets it, as torch's ReLU lets the gradient of one through."""
        bits = self.builder.bitcast(self.builder.fcmp_unordered(">", self.raw, other.raw), _BITS)
        return Integer(self.builder, self.builder.zext(bits, _LONG))

    def where(self, bits: "Integer | int") -> "Vector":
        """With zeros in the lanes whose bits are clear."""
        mask = _BITS(bits) if isinstance(bits, int) else self.builder.trunc(bits.raw, _BITS)
        lanes = self.builder.bitcast(mask, ir.VectorType(ir.IntType(1), LANES))
        return self._like(self.builder.select(lanes, self.raw, _FLOATS(0.0)))

    def maximum(self, other: "Vector") -> "Vector":
        """The greater of the two in each lane. A NaN in this one stays."""
        return self._like(self.builder.select(self.builder.fcmp_ordered(">", other.raw, self.raw), other.raw, self.raw))

    def greater_magnitude(self, other: "Vector") -> "Vector":
        """The greater of this one, which is not negative, and the other's absolute value. A NaN in either stays."""
        ours, theirs = self._as(_INT32), self.builder.and_(other._as(_INT32), _INT32(2**31 - 1))
        return self._like(self.builder.select(self.builder.icmp_signed(">", theirs, ours), theirs, ours))

    def rounded_with(self, other: "Vector") -> "Vector":
        """Both to the nearest int16, which they must fit. A lane holds this one's and then the other's."""
        low, high = ((side + _ROUNDER)._as(_INT16) for side in (self, other))
        return self._pick(low, high, np.add.outer(np.arange(0, 2 * LANES, 2), (0, 2 * LANES)))

    def int32_as_float(self) -> "Vector":
        return self._like(self.builder.sitofp(self._as(_INT32), _FLOATS))

    def plus_int32(self, other: "Vector") -> "Vector":
        return self._like(self.builder.add(self._as(_INT32), other._as(_INT32)))

    def minus_int32(self, other: "Vector") -> "Vector":
        return self._like(self.builder.sub(self._as(_INT32), other._as(_INT32)))

    def plus_int16(self, other: "Vector") -> "Vector":
        return self._like(self.builder.add(self._as(_INT16), other._as(_INT16)))

    def plus_int16_products(self, left: "Vector", right: "Vector", vnni: bool) -> "Vector":
        """Add both products of each lane's two int16 to its int32. Only x86 can, and with VNNI in one instruction."""
        if vnni:
            operands = (side._as(_INT32) for side in (self, left, right))
            return self._like(self._call(f"llvm.x86.avx512.vpdpwssd.{8 * VECTOR}", _INT32, *operands))
        name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return self.plus_int32(self._like(self._call(name, _INT32, left._as(_INT16), right._as(_INT16))))

    def interleave(self, other: "Vector", order: np.ndarray) -> list["Vector"]:
        """Pair each int16 with its counterpart in `other`. The pairs come in that `order`."""
        choices = np.add.outer(order, (0, 2 * LANES)).reshape(2, -1)
        return [self._pick(self._as(_INT16), other._as(_INT16), choice) for choice in choices]

    def odd_lanes(self) -> "Vector":
        """Each in the place of the lane before it, and zeros in its own."""
        return self._like(self.builder.lshr(self._as(_INT64), _INT64(32)))

    def _as(self, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.raw, kind)

    def _like(self, bits: ir.Value) -> "Vector":
        return Vector(self.builder, self.builder.bitcast(bits, _FLOATS))

    def _pick(self, first: ir.Value, second: ir.Value, choice: np.ndarray) -> "Vector":
        """These elements of two vectors laid end to end."""
        mask = ir.VectorType(_INT, choice.size)(choice.ravel().tolist())
        return self._like(self.builder.shuffle_vector(first, second, mask))


def reduce_lanes(vectors: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """From a vector for each lane: lane i holds all of vector i's lanes, combined."""
    both = np.arange(2 * LANES)
    while len(vectors) > 1:
        # x86 is quickest at moving numbers within fours of lanes, and then at moving whole fours.
        within, across = both.reshape(2, -1, 2, 2).transpose(3, 1, 0, 2), both.reshape(-1, 2, 4).swapaxes(0, 1)
        choices = within if len(vectors) > LANES // 4 else across
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(*(one._pick(one.raw, other.raw, choice) for choice in choices)) for one, other in pairs]
    return vectors[0]


class Integer(Value):
    """An int64: a count, an address in bytes, or a bit for each lane."""

    def __add__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self._emit("add", other))

    def __mul__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self._emit("mul", other))

    def __floordiv__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self._emit("udiv", other))

    def __mod__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self._emit("urem", other))

    def __and__(self, other: "Integer") -> "Integer":
        return Integer(self.builder, self._emit("and_", other))

    def __xor__(self, other: "Integer") -> "Integer":
        return Integer(self.builder, self._emit("xor", other))

    def __invert__(self) -> "Integer":
        return Integer(self.builder, self.builder.not_(self.raw))

    def __rshift__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self._emit("lshr", other))

    def at_most(self, other: "Integer | int") -> "Integer":
        limit = other.raw if isinstance(other, Integer) else _LONG(other)
        return Integer(self.builder, self._call("llvm.smin.i64", _LONG, self.raw, limit))

    def _pointer(self, to: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.raw, to.as_pointer())

    def load(self) -> Vector:
        return Vector(self.builder, self.builder.load(self._pointer(_FLOATS), align=4))

    def store(self, vector: Vector) -> None:
        self.builder.store(vector.raw, self._pointer(_FLOATS), align=4)

    def store_past_cache(self, vector: Vector) -> None:
        """For what would leave the cache before it is read. The address is a multiple of a vector's size."""
        store = self.builder.store(vector.raw, self._pointer(_FLOATS), align=VECTOR)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([_INT(1)]))

    def load_repeated(self) -> Vector:
        """The four bytes here, in every lane."""
        lane = self.builder.load(self._pointer(ir.FloatType()), align=4)
        first = self.builder.insert_element(_FLOATS(ir.Undefined), lane, _INT(0))
        return Vector(self.builder, self.builder.shuffle_vector(first, first, _INT32(0)))

    def load_integer(self) -> "Integer":
        return Integer(self.builder, self.builder.load(self._pointer(_LONG)))

    def load_int32(self) -> "Integer":
        return Integer(self.builder, self.builder.sext(self.builder.load(self._pointer(_INT)), _LONG))

    def load_bits(self) -> "Integer":
        return Integer(self.builder, self.builder.zext(self.builder.load(self._pointer(_BITS)), _LONG))

    def store_bits(self, bits: "Integer") -> None:
        self.builder.store(self.builder.trunc(bits.raw, _BITS), self._pointer(_BITS))

    def store_lane(self, vector: Vector) -> None:
        """The first."""
        self.builder.store(self.builder.extract_element(vector.raw, _INT(0)), self._pointer(ir.FloatType()))

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in that level of the cache. No address, however wrong, can fault."""
        read, locality, data = _INT(0), _INT(4 - level), _INT(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), self._pointer(ir.IntType(8)), read, locality, data)

    def zeros(self) -> Vector:
        return self.repeated(0.0)

    def repeated(self, number: float) -> Vector:
        return Vector(self.builder, _FLOATS(number))

    def loop(self, count: "Integer | int", carried: list[Vector] | None = None) -> Iterator["Integer"]:
        """`range(count)` at run time: the body of a Python loop over this is emitted once.

        The vectors that the body puts into `carried` are there in its next round, and after the last.
        """
        builder, carried = self.builder, [] if carried is None else carried
        slots = [cgutils.alloca_once_value(builder, vector.raw) for vector in carried]
        with cgutils.for_range(builder, count.raw if isinstance(count, Integer) else _LONG(count)) as loop:
            carried[:] = [Vector(builder, builder.load(slot)) for slot in slots]
            yield Integer(builder, loop.index)
            for slot, vector in zip(slots, carried, strict=True):
                builder.store(vector.raw, slot)
        carried[:] = [Vector(builder, builder.load(slot)) for slot in slots]


@dataclass(frozen=True)
class Array(Integer):
    """The address of an array's first element. Indexing gives that of another. The last axis has no gaps."""

    dtype: np.dtype
    shape: Sequence[Integer]
    strides: Sequence[Integer | int]

    def __getitem__(self, index: Integer | int | tuple[Integer | int, ...]) -> Integer:
        address: Integer = self
        for at, stride in zip(index if isinstance(index, tuple) else [index], self.strides, strict=False):
            address += at * stride if isinstance(at, Integer) else stride * at
        return address

    def read(self, *index: Integer) -> Vector:
        """A vector of an array of float32, or of `BF16`."""
        if self.dtype != BF16:
            return self[index].load()
        halves = self.builder.zext(self.builder.load(self[index]._pointer(_HALVES), align=2), _INT32)
        return self.zeros()._like(self.builder.shl(halves, _INT32(16)))

    def write(self, vector: Vector, *index: Integer) -> None:
        if self.dtype != BF16:
            return self[index].store(vector)
        halves = self.builder.lshr(self.builder.add(vector._as(_INT32), _INT32(0x8000)), _INT32(16))
        return self.builder.store(self.builder.trunc(halves, _HALVES), self[index]._pointer(_HALVES), align=2)

    def pixels(self) -> Iterator[tuple[Integer, Integer, Integer]]:
        """A loop over the first three axes."""
        for y in self.loop(self.shape[0]):
            for image in self.loop(self.shape[1]):
                for x in self.loop(self.shape[2]):
                    yield y, image, x

    def vectors(self, carried: list[Vector] | None = None) -> Iterator[Integer]:
        """A loop over the last axis, which gives each vector's first index."""
        for vector in self.loop(self.shape[-1] // LANES, carried):
            yield vector * LANES


BITS = np.dtype(f"uint{LANES}")
"""Holds a bit for each lane."""
BF16 = np.dtype(np.int16)
"""NumPy has no such type, so this holds its bits."""

Constant = tuple[int, ...]


def constant(count: int) -> Constant:
    """A number that a kernel is compiled for. It is the tuple's length, which Numba counts as part of the type."""
    return (0,) * count


def vectorised(emit: Callable[..., None]) -> Any:
    """Make `emit` callable from `compiled` code. It is given `Array`s, `Integer`s, constants as `int`, and None."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: Sequence[ir.Value]) -> None:
        def integers(raw: ir.Value) -> list[Integer]:
            return [Integer(builder, one) for one in cgutils.unpack_tuple(builder, raw)]

        def wrap(kind: types.Type, raw: ir.Value) -> Integer | int | None:
            if kind == types.none:
                return None
            if isinstance(kind, types.BaseTuple):
                return len(kind)
            if not isinstance(kind, types.Array):
                return Integer(builder, context.cast(builder, raw, kind, types.int64))
            array, dtype = context.make_array(kind)(context, builder, raw), np.dtype(kind.dtype.name)
            strides: list[Integer | int] = [*integers(array.strides)[:-1], dtype.itemsize]
            return Array(builder, builder.ptrtoint(array.data, _LONG), dtype, integers(array.shape), strides)

        emit(*map(wrap, signature.args[0], cgutils.unpack_tuple(builder, packed[0])))

    def declare(context: Any, *arguments: types.Type) -> tuple[Any, Any]:
        return types.void(types.StarArgTuple.from_types(arguments)), generate

    declare.__name__ = emit.__name__
    return intrinsic(declare)


@vectorised
def finish_stores(anything: Value) -> None:
    """Make those that went past the cache visible to other threads."""
    anything.builder.fence("seq_cst")


def for_python(kernel: Any) -> Callable[..., None]:
    """Make a `vectorised` function or a `subroutine` callable from Python. Arrays of any strides share its code."""
    launch = FunctionType(_launch.__code__, {"__name__": __name__, "_kernel": kernel})
    launch.__qualname__ = kernel.__name__
    dispatcher, entry_points = compiled(launch), {}

    def call(*arguments: Any) -> None:
        key = tuple(len(one) if isinstance(one, tuple) else getattr(one, "dtype", None) for one in arguments)
        if key not in entry_points:
            kinds = (numba.typeof(one) for one in arguments)
            loose = [one.copy(layout="A", readonly=False) if isinstance(one, types.Array) else one for one in kinds]
            entry_points[key] = dispatcher.compile((types.Tuple(loose),))
        entry_points[key](arguments)

    return call


_kernel: Any


def _launch(arguments: tuple[Any, ...]) -> None:
    _kernel(*arguments)  # noqa: F821 (each copy of this function has its own)
