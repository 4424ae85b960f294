"""What differs between processors and between precisions. The kernels are written once, over these two.

An instruction set owns the shapes of the tiles whose sums fit its registers. A number format owns how its numbers are
stored, packed and multiplied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vggzoo.compiling import CPU_FEATURES
from vggzoo.engine.cpu.simd import LANES, Integer, Vector


class NumberFormat:
    """fp32, which the others override. Products are summed in fp32 in all of them."""

    name, torch_name = "fp32", "float32"
    dtype: np.dtype = np.dtype(np.float32)
    per_lane = 1
    """How many numbers a four-byte lane holds, and so how many inputs one product takes."""
    widest_tile = 8
    """The most points of Winograd's whose rounding errors it can bear."""
    order = np.arange(LANES)
    """In which `interleave` leaves the channels."""

    def load(self, address: Integer) -> Vector:
        return address.load()

    def store(self, address: Integer, vector: Vector) -> None:
        address.store(vector)

    def interleave(self, rows: Sequence[Vector]) -> Sequence[Vector]:
        """From a vector of each of `per_lane` rows to as many in which a lane holds one channel of every row."""
        return rows

    def multiply_add(self, total: Vector, left: Vector, right: Vector) -> Vector:
        return total + left * right

    def to_float32(self, array: np.ndarray) -> np.ndarray:
        return array


class BFloat16(NumberFormat):
    name, torch_name = "bf16", "bfloat16"
    dtype = np.dtype(np.uint16)  # NumPy has no bf16
    per_lane, widest_tile = 2, 6
    order = np.arange(2 * LANES).reshape(-1, 2, 4).swapaxes(0, 1).ravel()  # what x86 does in one instruction

    def load(self, address: Integer) -> Vector:
        return address.load_bf16()

    def store(self, address: Integer, vector: Vector) -> None:
        address.store_bf16(vector)

    def interleave(self, rows: Sequence[Vector]) -> Sequence[Vector]:
        return rows[0].interleave(rows[1], self.order)

    def multiply_add(self, total: Vector, left: Vector, right: Vector) -> Vector:
        return total.plus_bf16_products(left, right)

    def to_float32(self, array: np.ndarray) -> np.ndarray:
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)


FP32, BF16 = NumberFormat(), BFloat16()
_FORMATS = {numbers.dtype: numbers for numbers in (FP32, BF16)}


def format_of(array: Any) -> NumberFormat:
    """Of a NumPy array, or of a kernel's."""
    return _FORMATS[array.dtype]


def as_float32(array: np.ndarray) -> np.ndarray:
    return format_of(array).to_float32(array)


@dataclass(frozen=True)
class InstructionSet:
    """Channels come in whole vectors of 16 on every processor, and in pairs of vectors for an fc layer in bf16."""

    name: str
    product_tile: tuple[int, int]
    """The Winograd tiles that share each weight that is loaded, and their output channels: a panel."""
    sparse_tile: tuple[int, int]
    """The same for the positions of an fc layer."""
    formats: dict[str, NumberFormat]
    """By `--precision`. For any that is missing, torch does the work."""


PORTABLE = InstructionSet("portable", (6, 16), (2, 48), {"auto": FP32, "fp32": FP32})  # AVX2, Arm and the rest
AVX512 = InstructionSet("avx512", (6, 64), (3, 128), PORTABLE.formats)
AVX512_BF16 = InstructionSet("avx512-bf16", (6, 64), (3, 128), {"auto": BF16, "bf16": BF16, "fp32": FP32})
AMX = InstructionSet("amx", (6, 64), (3, 128), {"fp32": FP32})  # only torch can use Intel's matrix unit


def this_processor() -> InstructionSet:
    if "avx512f" not in CPU_FEATURES:
        return PORTABLE
    return AVX512 if "avx512bf16" not in CPU_FEATURES else AMX if "amx-bf16" in CPU_FEATURES else AVX512_BF16
