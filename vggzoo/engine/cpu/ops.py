"""Feature maps of different sizes, laid end to end, and the small operations on them: pooling and LRN."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import DTypeLike

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.simd import LINE
from vggzoo.parallel import Team, shares

_HUGE_PAGE, _MOST_KEPT = 2**21, 2**25
_WINDOW = 5
_PIXELS_AT_A_TIME = 32

Kind = tuple[Sequence[int], DTypeLike]
"""An array's shape and type."""


def allocate(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An empty array that starts on a cache line and has a spare one behind it, for vectors that overshoot."""
    return np.ndarray(shape, dtype, _block(_room(shape, dtype), LINE))


class Scratch:
    """Memory that is lent again and again. The system takes long to map and clear fresh blocks this large."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []

    @contextmanager
    def lend(self, *kinds: Kind) -> Iterator[list[np.ndarray]]:
        """An array of each kind, as from `allocate`."""
        *starts, size = accumulate((_room(*kind) for kind in kinds), initial=0)
        try:
            block = self._idle.pop()  # the last to come back is this thread's own, and still in its cache
        except IndexError:
            block = np.empty(0, np.uint8)
        if len(block) < size:
            block = _block(size, _HUGE_PAGE)
        yield [np.ndarray(*kind, block, start) for kind, start in zip(kinds, starts, strict=True)]
        if len(block) <= _MOST_KEPT:
            self._idle.append(block)


def _room(shape: Sequence[int], dtype: DTypeLike) -> int:
    return (math.prod(shape) * np.dtype(dtype).itemsize // LINE + 2) * LINE


def _block(size: int, unit: int) -> np.ndarray:
    memory = np.empty((size // unit + 2) * unit, np.uint8)
    return memory[-memory.ctypes.data % unit :]


@dataclass(frozen=True)
class Maps:
    rows: np.ndarray
    """(pixels, channels): every map's pixels in reading order, one map after another."""
    sizes: np.ndarray
    """(maps, 2): each map's height and width."""

    @classmethod
    def empty(cls, sizes: np.ndarray, channels: int) -> "Maps":
        pixels = sum(height * width for height, width in sizes.tolist())
        return cls(allocate((pixels, channels), np.float32), sizes)

    @classmethod
    def join(cls, maps: Sequence[np.ndarray]) -> "Maps":
        """From arrays of shape (height, width, channels)."""
        joined = cls.empty(np.array([one.shape[:2] for one in maps]), maps[0].shape[2])
        for place, one in zip(joined, maps, strict=True):
            place[:] = one
        return joined

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each map, as a view of shape (height, width, channels)."""
        start = 0
        for height, width in self.sizes.tolist():
            yield self.rows[start : start + height * width].reshape(height, width, -1)
            start += height * width


@dataclass(frozen=True)
class MaxPooling:
    """2×2, where the convolution before it cannot do it, as after LRN."""

    ceil: bool
    pool: bool = True

    def __call__(self, source: Maps, team: Team) -> Maps:
        target = Maps.empty((source.sizes + self.ceil) // 2, source.rows.shape[1])
        team.run(_max_pool, zip(source, target, strict=True))
        return target


def _max_pool(source: np.ndarray, target: np.ndarray) -> None:
    source = source[: 2 * target.shape[0], : 2 * target.shape[1]]
    target[:] = source[::2, ::2]
    for others in (source[::2, 1::2], source[1::2, ::2], source[1::2, 1::2]):
        reached = target[: others.shape[0], : others.shape[1]]
        np.maximum(reached, others, out=reached)


@dataclass(frozen=True)
class AdaptivePooling:
    """Adaptive average pooling to fc6's window, for the maps that do not fit it."""

    side: int
    shrink: bool

    def __call__(self, source: Maps, team: Team) -> Maps:
        sizes = np.clip(source.sizes, self.side, self.side if self.shrink else None)
        if np.array_equal(sizes, source.sizes):
            return source
        pairs = zip(source, sizes, strict=True)
        return Maps.join([_along(_along(one, 0, height), 1, width) for one, (height, width) in pairs])


def _along(one: np.ndarray, axis: int, cells: int) -> np.ndarray:
    length = one.shape[axis]
    spans = (range(cell * length // cells, -(-(cell + 1) * length // cells)) for cell in range(cells))
    return np.stack([one.take(span, axis).mean(axis) for span in spans], axis)


@dataclass(frozen=True)
class LRN:
    """A-LRN's local response normalisation: x / (k + alpha × the sum of squares over five channels) ** 0.75."""

    k: float
    alpha: float

    def __call__(self, source: Maps, team: Team) -> Maps:
        """In place."""
        rows, constants = source.rows, (np.float32(self.k), np.float32(self.alpha))
        team.run(_normalise, ((rows[part], *constants) for part in shares(len(rows), team.size)))
        return source


@compiled
def _normalise(rows: np.ndarray, k: np.float32, alpha: np.float32) -> None:
    # A vector that straddles two recent stores has to wait for both, so the squares are written well before their use.
    squares = np.zeros((_PIXELS_AT_A_TIME, rows.shape[1] + _WINDOW - 1), np.float32)
    for start in range(0, len(rows), _PIXELS_AT_A_TIME):
        some = rows[start : start + _PIXELS_AT_A_TIME]
        for pixel in range(len(some)):
            for channel in range(rows.shape[1]):
                squares[pixel, channel + _WINDOW // 2] = some[pixel, channel] * some[pixel, channel]
        for pixel in range(len(some)):
            for channel in range(rows.shape[1]):
                total = np.float32(0)
                for neighbour in range(_WINDOW):
                    total += squares[pixel, channel + neighbour]
                root = np.sqrt(k + alpha * total)
                some[pixel, channel] /= root * np.sqrt(root)
