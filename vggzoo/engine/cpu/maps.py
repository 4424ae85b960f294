"""Feature maps of different sizes, laid end to end so that one matrix product serves them all."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from vggzoo.engine.cpu.vectors import LINE


def allocate(shape: Sequence[int], dtype: DTypeLike, scratch: "Scratch | None" = None) -> np.ndarray:
    """An empty array that starts on a cache line and has a spare one behind it, for vectors that overshoot."""
    return np.ndarray(shape, dtype, (scratch or _block)(math.prod(shape) * np.dtype(dtype).itemsize + LINE))


def _block(size: int) -> np.ndarray:
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :]


class Scratch(threading.local):
    """Two blocks for each thread, handed out in turn. The system takes long to map and clear fresh ones this large."""

    def __init__(self) -> None:
        self._blocks = [np.empty(0, np.uint8)] * 2

    def __call__(self, size: int) -> np.ndarray:
        self._blocks.reverse()
        if len(self._blocks[0]) < size:
            self._blocks[0] = _block(size)
        return self._blocks[0]


def as_float32(array: np.ndarray) -> np.ndarray:
    return np.left_shift(array, 16, dtype=np.uint32).view(np.float32) if array.dtype == np.uint16 else array


@dataclass(frozen=True)
class Maps:
    rows: np.ndarray
    """(pixels, channels): every map's pixels in reading order, one map after another."""
    sizes: np.ndarray
    """(maps, 2): each map's height and width."""

    @classmethod
    def empty(cls, sizes: np.ndarray, channels: int, dtype: DTypeLike, scratch: Scratch | None = None) -> "Maps":
        pixels = sum(height * width for height, width in sizes.tolist())
        return cls(allocate((pixels, channels), dtype, scratch), sizes)

    @classmethod
    def join(cls, maps: Sequence[np.ndarray]) -> "Maps":
        """From arrays of shape (height, width, channels)."""
        joined = cls.empty(np.array([one.shape[:2] for one in maps]), maps[0].shape[2], maps[0].dtype)
        for place, one in zip(joined, maps, strict=True):
            place[:] = one
        return joined

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each map, as a view of shape (height, width, channels)."""
        start = 0
        for height, width in self.sizes.tolist():
            yield self.rows[start : start + height * width].reshape(height, width, -1)
            start += height * width
