"""What differs between processors and between precisions. The kernels are written once, over these two.

A number format owns how its numbers are multiplied, and the shapes of the tiles whose sums fit the registers. An
instruction set has a format for each `--precision`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np

from vggzoo.compiling import CPU_FEATURES
from vggzoo.engine.cpu.simd import LANES, Vector

PANEL = 64
"""Layers have whole panels of this many channels."""


@dataclass(frozen=True)
class NumberFormat:
    """fp32, which `Int16` overrides. Maps are fp32 in both."""

    product_tile: tuple[int, int]
    """The Winograd tiles that share each weight that is loaded, and their output channels."""
    sparse_tile: tuple[int, int]
    """The same for the positions of an fc layer."""
    large_tile_blocks: tuple[int, ...] = (1, 2, 3, 4)
    """The blocks of a net that take F(6×6), and not F(4×4). The fifth's small maps would leave its tiles half empty."""
    folded: int = 0
    """How many vectors in a row of a product's tile take their steps two at a time, as `products.py` explains."""

    name: ClassVar[str] = "fp32"
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    rounds: ClassVar[bool] = False
    """Whether its numbers are integers, with scales."""
    per_lane: ClassVar[int] = 1
    """How many numbers a four-byte lane holds, and so how many inputs one step of a product takes."""
    order: ClassVar[np.ndarray] = np.arange(LANES)
    """In which `interleave` leaves the channels."""

    def interleave(self, rows: Sequence[Vector]) -> Sequence[Vector]:
        """From a vector of each of `per_lane` rows to as many in which a lane holds one channel of every row."""
        return rows

    def multiply_add(self, total: Vector, left: Vector, right: Vector) -> Vector:
        return total + left * right

    def scaled(self, total: Vector, *scales: Vector) -> Vector:
        """A sum of products as float32, given what its factors were divided by when they were rounded."""
        return total


@dataclass(frozen=True)
class Int16(NumberFormat):
    """With sums in int32. `rounding.py` says why neither can overflow."""

    vnni: bool = False
    """Whether one instruction multiplies and adds."""

    name, dtype, rounds, per_lane = "int16", np.dtype(np.int16), True, 2
    order = np.arange(2 * LANES).reshape(-1, 2, 4).swapaxes(0, 1).ravel()  # what x86 does in one instruction

    def interleave(self, rows: Sequence[Vector]) -> Sequence[Vector]:
        return rows[0].interleave(rows[1], self.order)

    def multiply_add(self, total: Vector, left: Vector, right: Vector) -> Vector:
        return total.plus_int16_products(left, right, self.vnni)

    def scaled(self, total: Vector, *scales: Vector) -> Vector:
        return math.prod(scales, start=total.int32_as_float())


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: set[str]
    """Features, as LLVM names them."""
    fp32: NumberFormat
    int16: Int16 | None = None

    @property
    def formats(self) -> dict[str, NumberFormat]:
        """By `--precision`. For any that is missing, torch does the work."""
        if not self.int16:
            return dict.fromkeys(("auto", "fp32"), self.fp32)
        # int16 is both quicker and closer than bf16. But only torch can use Intel's matrix unit, if that is asked for.
        names = ("auto", "int16") if "amx-bf16" in self.needs else ("auto", "int16", "bf16")
        return {"fp32": self.fp32} | dict.fromkeys(names, self.int16)


# In int16, large tiles in the second block would quadruple the worst error, that on fine checkerboards. In the fourth
# they take 37 MB more and save a sixth of its products, which is worth that only where products are slow.
_NARROW, _NARROW_INT16 = NumberFormat((6, 16), (2, 48)), Int16((6, 16), (2, 32), (1, 3, 4))  # 16 registers of 8 lanes
_WIDE, _WIDE_INT16 = NumberFormat((6, 64), (3, 128)), Int16((6, 64), (3, 128), (1, 3))  # 32 registers of 16
_WIDE_VNNI, _AVX512_VNNI = replace(_WIDE_INT16, vnni=True), {"avx512bw", "avx512vnni"}
PORTABLE = InstructionSet("portable", set(), _NARROW)  # Arm, and x86 before AVX2
INSTRUCTION_SETS = (
    InstructionSet("zen", {*_AVX512_VNNI, "sse4a"}, _WIDE, replace(_WIDE_VNNI, product_tile=(5, 64), folded=3)),
    InstructionSet("amx", {*_AVX512_VNNI, "amx-bf16"}, _WIDE, _WIDE_VNNI),
    InstructionSet("avx512-vnni", _AVX512_VNNI, _WIDE, _WIDE_VNNI),
    InstructionSet("avx512", {"avx512bw"}, _WIDE, _WIDE_INT16),
    InstructionSet("avx-vnni", {"avx2", "avxvnni"}, _NARROW, replace(_NARROW_INT16, vnni=True)),
    InstructionSet("avx2", {"avx2"}, _NARROW, _NARROW_INT16),
    PORTABLE,
)
"""The first that a processor has is taken. Only AMD's have SSE4a."""


@cache
def this_processor() -> InstructionSet:
    return next(isa for isa in INSTRUCTION_SETS if isa.needs <= CPU_FEATURES)


def format_of(array: Any) -> NumberFormat:
    """Of a NumPy array, or of a kernel's."""
    isa = this_processor()
    return isa.int16 if isa.int16 and array.dtype == np.int16 else isa.fp32
