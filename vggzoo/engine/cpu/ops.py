"""Feature maps of different sizes, laid end to end, and the small operations on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vggzoo.compiling import compiled, subroutine
from vggzoo.engine.cpu.memory import allocate
from vggzoo.engine.cpu.simd import for_python
from vggzoo.parallel import Team, shares

_WINDOW = 5
_PIXELS_AT_A_TIME, _COLUMNS_AT_A_TIME = 32, 16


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


@for_python
@subroutine
def rescale(source: np.ndarray, gain: np.ndarray, shift: np.ndarray, target: np.ndarray) -> None:
    """Write source × gain + shift between any layouts of (rows, maps, columns, channels).

    `gain` and `shift` are by channel. Any further channels are left alone.
    """
    for y in range(source.shape[0]):
        for image in range(source.shape[1]):
            for left in range(0, source.shape[2], _COLUMNS_AT_A_TIME):
                columns = range(np.uint64(left), np.uint64(min(left + _COLUMNS_AT_A_TIME, source.shape[2])))
                for channel in range(len(gain)):
                    factor, term = gain[channel], shift[channel]
                    for x in columns:
                        target[y, image, x, channel] = source[y, image, x, channel] * factor + term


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


@compiled
def fingerprint(words: np.ndarray) -> int:
    """Changes with any one of these uint32, and with their order. It is ten times as quick as a CRC."""
    total = np.uint64(0)
    for at in range(len(words)):
        total += np.uint64(words[at]) * np.uint64(np.uint32(at * 2654435762 + 1))
    return int(total)
