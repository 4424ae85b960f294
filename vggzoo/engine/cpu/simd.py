"""Sixteen-lane arithmetic for Numba, whose own loops do not vectorise these kernels well.

Python arithmetic on a `Vector` emits LLVM instructions, so a formula written once is the kernel. LLVM maps the
sixteen lanes to whatever registers the processor has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LANES = 16
LINE = 64
"""Bytes in a cache line, and in a vector."""


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_INT, _BYTES = ir.IntType(32), ir.IntType(8).as_pointer()
_FLOATS, _WORDS, _HALVES = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), _INT, ir.IntType(16)))
_BFLOATS = _BFloat()


@dataclass(frozen=True)
class Value:
    """A number that the kernel will hold at run time."""

    builder: ir.IRBuilder
    raw: ir.Value

    def _emit(self, instruction: str, other: Any, **options: Any) -> Any:
        operand = other.raw if isinstance(other, Value) else self.raw.type(other)
        return type(self)(self.builder, getattr(self.builder, instruction)(self.raw, operand, **options))

    def _call(self, name: str, returns: ir.Type, *operands: ir.Value) -> ir.Value:
        signature = ir.FunctionType(returns, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), operands)


class Vector(Value):
    """Sixteen float32 lanes."""

    def __add__(self, other: "Vector") -> "Vector":
        return self._emit("fadd", other, flags=["contract"])

    def __sub__(self, other: "Vector") -> "Vector":
        return self._emit("fsub", other, flags=["contract"])

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._emit("fmul", other, flags=["contract"])

    def maximum(self, other: "Vector") -> "Vector":
        """The greater of the two in each lane. A NaN in this one stays."""
        greater = self.builder.fcmp_ordered(">", other.raw, self.raw)
        return Vector(self.builder, self.builder.select(greater, other.raw, self.raw))

    def plus_bf16_products(self, left: "Vector", right: "Vector") -> "Vector":
        """Each lane of the operands holds two bf16 numbers, and both products are added."""
        pairs = (self.builder.bitcast(side.raw, ir.VectorType(_BFLOATS, 2 * LANES)) for side in (left, right))
        return Vector(self.builder, self._call("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, self.raw, *pairs))

    def interleave(self, other: "Vector", order: np.ndarray) -> list["Vector"]:
        """Pair each of 32 two-byte numbers with its counterpart in `other`. The pairs come in that `order`."""
        halves = [self.builder.bitcast(side.raw, ir.VectorType(_HALVES.element, 2 * LANES)) for side in (self, other)]
        choices = np.add.outer(order, (0, 2 * LANES)).reshape(2, -1).tolist()
        masks = (ir.VectorType(_INT, 2 * LANES)(choice) for choice in choices)
        return [_as_vector(self.builder, self.builder.shuffle_vector(*halves, mask)) for mask in masks]


class Integer(Value):
    """An int64: a count, or an address in bytes."""

    def __add__(self, other: "Integer | int") -> "Integer":
        return self._emit("add", other)

    def __mul__(self, other: "Integer | int") -> "Integer":
        return self._emit("mul", other)

    def _pointer(self, to: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.raw, to.as_pointer())

    def load(self) -> Vector:
        return Vector(self.builder, self.builder.load(self._pointer(_FLOATS), align=4))

    def store(self, vector: Vector) -> None:
        self.builder.store(vector.raw, self._pointer(_FLOATS), align=2)

    def load_bf16(self) -> Vector:
        words = self.builder.zext(self.builder.load(self._pointer(_HALVES), align=2), _WORDS)
        return _as_vector(self.builder, self.builder.shl(words, _WORDS(16)))

    def store_bf16(self, vector: Vector) -> None:
        raw = self._call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOATS, LANES), vector.raw)
        self.builder.store(raw, self._pointer(raw.type), align=2)

    def load_repeated(self) -> Vector:
        """The four bytes here, in every lane."""
        lane = self.builder.load(self._pointer(ir.FloatType()), align=4)
        first = self.builder.insert_element(_FLOATS(ir.Undefined), lane, _INT(0))
        return Vector(self.builder, self.builder.shuffle_vector(first, first, _WORDS(0)))

    def load_integer(self, index: "Integer | int" = 0) -> "Integer":
        """An element of the int64 array that starts here."""
        return Integer(self.builder, self.builder.load((self + index * 8)._pointer(self.raw.type)))

    def load_int32(self) -> "Integer":
        return Integer(self.builder, self.builder.sext(self.builder.load(self._pointer(_INT)), self.raw.type))

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in that level of the cache. No address, however wrong, can fault."""
        read, locality, data = _INT(0), _INT(4 - level), _INT(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), self._pointer(_BYTES.pointee), read, locality, data)

    def accumulate(
        self, start: Sequence[Vector], advance: Callable[["Integer", list[Vector]], Sequence[Vector]]
    ) -> list[Vector]:
        """Loop this many times, passing `advance` the step and the vectors that it last returned."""
        builder = self.builder
        slots = [cgutils.alloca_once_value(builder, vector.raw) for vector in start]
        with cgutils.for_range(builder, self.raw) as loop:
            vectors = advance(Integer(builder, loop.index), [Vector(builder, builder.load(slot)) for slot in slots])
            for slot, vector in zip(slots, vectors, strict=True):
                builder.store(vector.raw, slot)
        return [Vector(builder, builder.load(slot)) for slot in slots]

    def zeros(self) -> Vector:
        return Vector(self.builder, _FLOATS(0.0))


class Array(Integer):
    """The address of an array's first element."""

    dtype: np.dtype


def _as_vector(builder: ir.IRBuilder, words: ir.Value) -> Vector:
    return Vector(builder, builder.bitcast(words, _FLOATS))


Constant = tuple[int, ...]


def constant(count: int) -> Constant:
    """A number that a kernel is compiled for. It is the tuple's length, which Numba counts as part of the type."""
    return (0,) * count


def vectorised(emit: Callable[..., None]) -> Any:
    """Make `emit` callable from a `compiled` function. It is given `Array`s, `Integer`s, and constants as `int`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: Sequence[ir.Value]) -> None:
        def wrap(kind: types.Type, raw: ir.Value) -> Integer | int:
            if isinstance(kind, types.UniTuple):
                return kind.count
            if not isinstance(kind, types.Array):
                return Integer(builder, context.cast(builder, raw, kind, types.int64))
            address = builder.ptrtoint(context.make_array(kind)(context, builder, raw).data, ir.IntType(64))
            array = Array(builder, address)
            array.dtype = np.dtype(kind.dtype.name)
            return array

        emit(*map(wrap, signature.args[0], cgutils.unpack_tuple(builder, packed[0])))

    def declare(context: Any, *arguments: types.Type) -> tuple[Any, Any]:
        return types.void(types.StarArgTuple.from_types(arguments)), generate

    declare.__name__ = emit.__name__
    return intrinsic(declare)
