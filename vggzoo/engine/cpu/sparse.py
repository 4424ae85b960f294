"""An unpadded convolution that skips its input's zeros: the fc layers run densely, and C's 1×1 layers.

After ReLU, about seven in eight of fc6's inputs are zero. Each of the rest adds one row of weights to its outputs.
"""

import math
from dataclasses import dataclass

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.maps import Maps, allocate, as_float32
from vggzoo.engine.cpu.vectors import LINE, PANEL, Array, Integer, Vector, vectorised
from vggzoo.engine.streams import Team, shares

WIDTH = 4 * PANEL
"""Output channels summed together, in registers."""
DEPTH = 512
"""Input channels in a block of weights, which stays in the cache while every position uses it."""


@dataclass(frozen=True)
class Sparse:
    weights: np.ndarray
    """(panels, taps, inputs, WIDTH)"""
    bias: np.ndarray
    relu: bool
    pool: bool = False

    def __call__(self, source: Maps, team: Team) -> Maps:
        side = math.isqrt(self.weights.shape[1])
        target = Maps.empty(source.sizes - (side - 1), len(self.bias), np.float32)
        sums = allocate((len(self.weights), len(target.rows), WIDTH), np.float32)
        sums.fill(0)
        inputs = *_compress(as_float32(source.rows), self.weights.strides[2]), _windows(source, side)
        team.run(_convolve, ((*inputs, self.weights[part], sums[part]) for part in shares(len(sums), team.size)))
        np.add(sums.transpose(1, 0, 2).reshape(len(target.rows), -1)[:, : len(self.bias)], self.bias, out=target.rows)
        if self.relu:
            np.maximum(target.rows, 0, out=target.rows)
        return target


def _windows(source: Maps, side: int) -> np.ndarray:
    """(taps, positions): the row of the source that each tap of the filter meets at each position."""
    numbered = Maps(np.arange(len(source.rows)), source.sizes)
    windows = (np.lib.stride_tricks.sliding_window_view(one, (side, side, 1)) for one in numbered)
    return np.concatenate([one.reshape(-1, side**2) for one in windows]).T.copy()


@compiled
def _convolve(
    bounds: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    windows: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    block_bytes = min(DEPTH, weights.shape[2]) * weights.strides[2]
    for panel in range(len(weights)):
        for tap in range(len(windows)):
            for block in range(bounds.shape[1] - 1):
                fetched = 0
                for position, pixel in enumerate(windows[tap]):
                    start, count = bounds[pixel, block], bounds[pixel, block + 1] - bounds[pixel, block]
                    ahead = (block + 1) * block_bytes + min(fetched, block_bytes)
                    _add_rows(weights[panel, tap], offsets[start:], values[start:], count, ahead, sums[panel, position])
                    fetched += count * LINE


@compiled
def _compress(source: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The non-zero values, the offsets of their rows of weights, and where each pixel's blocks lie among them."""
    pixels, channels = source.shape
    bounds = np.zeros((pixels, -(-channels // DEPTH) + 1), np.int64)
    offsets, values = np.empty(source.size + 1, np.int64), np.empty(source.size + 1, np.float32)
    count = 0
    for pixel in range(pixels):
        bounds[pixel, 0] = count
        for channel in range(channels):
            offsets[count], values[count] = channel * stride, source[pixel, channel]
            count += source[pixel, channel] != 0
            bounds[pixel, channel // DEPTH + 1] = count
    return bounds, offsets, values


@vectorised
def _add_rows(weights: Array, offsets: Array, values: Array, count: Integer, ahead: Integer, sums: Array) -> None:
    """Add `count` rows of weights, each times its value, while the weights that lie `ahead` are fetched from memory."""

    def advance(step: Integer, totals: list[Vector]) -> list[Vector]:
        (weights + ahead + step * LINE).prefetch()
        row, value = weights + offsets.load_integer(step), (values + step * 4).load_repeated()
        columns = [(row + byte).load() for byte in range(0, WIDTH * weights.itemsize, LINE)]
        if weights.bf16:
            columns = [half for pairs in columns for half in pairs.split_pairs()]
        return [total + value * column for total, column in zip(totals, columns, strict=True)]

    places = [sums + byte for byte in range(0, WIDTH * 4, LINE)]
    for place, total in zip(places, count.accumulate([place.load() for place in places], advance), strict=True):
        place.store(total)
