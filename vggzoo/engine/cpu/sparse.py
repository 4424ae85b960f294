"""An unpadded convolution that skips its input's zeros: the fc layers run densely, and C's 1×1 layers.

After ReLU, about seven in eight of fc6's inputs are zero. Each of the rest adds one row of weights to its outputs.
"""

import numpy as np
import torch

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.maps import Maps, allocate, as_float32, as_tensor, storage
from vggzoo.engine.cpu.vectors import LANES, LINE, PANEL, Array, Integer, Vector, vectorised
from vggzoo.engine.plan import Convolution

WIDTH = 4 * PANEL
"""Output channels summed together, in registers."""
DEPTH = 512
"""Input channels in a block of weights, which stays in the cache while every position uses it."""


class Sparse:
    def __init__(self, layer: Convolution, dtype: torch.dtype) -> None:
        self.outputs, inputs, self.window, _ = layer.weight.shape
        self.relu = layer.relu
        panels = layer.weight.split(WIDTH)
        self.bias = np.zeros((len(panels), 1, WIDTH), np.float32)
        self.bias.flat[: self.outputs] = layer.bias.numpy()
        self.weights = allocate((len(panels), self.window**2, inputs, WIDTH), storage(dtype))

        # A lane of bf16 weights holds two channels: one of a vector, and the same one of the next vector.
        order = torch.arange(WIDTH).view(-1, 2 if dtype == torch.bfloat16 else 1, LANES).mT.flatten()
        for packed, panel in zip(as_tensor(self.weights), panels, strict=True):
            # The last panel repeats its last channel to fill up; those outputs are dropped.
            columns = panel.to(dtype)[order.clamp(max=len(panel) - 1)].flatten(1).T.contiguous()
            packed.copy_(columns.view(inputs, -1, WIDTH).transpose(0, 1))

    def __call__(self, source: Maps) -> Maps:
        target = Maps.empty(source.sizes - (self.window - 1), self.outputs, np.float32)
        sums = allocate((len(self.weights), len(target.rows), WIDTH), np.float32)
        sums[:] = self.bias
        _convolve(as_float32(source.rows), self._windows(source), self.weights, sums)
        target.rows[:] = sums.transpose(1, 0, 2).reshape(len(target.rows), -1)[:, : self.outputs]
        if self.relu:
            np.maximum(target.rows, 0, out=target.rows)
        return target

    def _windows(self, source: Maps) -> np.ndarray:
        """(taps, positions): the row of the source that each tap of the filter meets at each position."""
        numbered = Maps(np.arange(len(source.rows)), source.sizes)
        windows = (np.lib.stride_tricks.sliding_window_view(one, (self.window, self.window, 1)) for one in numbered)
        return np.concatenate([one.reshape(-1, self.window**2) for one in windows]).T.copy()


@compiled
def _convolve(source: np.ndarray, windows: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    bounds, offsets, values = _compress(source, weights.strides[2])
    block_bytes = min(DEPTH, source.shape[1]) * weights.strides[2]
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
