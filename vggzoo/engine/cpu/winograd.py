"""A 1×1, 3×3 or 5×5 convolution with its bias, ReLU and pooling, over maps of any sizes.

The tiles of all the maps form one list, which is worked through in chunks that stay in the cache: transform the
inputs, and then, for each panel of output channels, multiply at every point and transform back.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.maps import Maps, Scratch, allocate
from vggzoo.engine.cpu.tiles import list_tiles, locate, mark_edges
from vggzoo.engine.cpu.transforms import transform_input, transform_output
from vggzoo.engine.cpu.vectors import LANES, LINE, PANEL, Array, Constant, Integer, Vector, constant, vectorised
from vggzoo.engine.streams import Team

ROWS = 6
"""Tiles multiplied together, so that each weight that is loaded is used six times."""
_TILES_WORTH_A_THREAD = 4 * ROWS
_BUFFERS = Scratch()


@dataclass(frozen=True)
class Winograd:
    filters: np.ndarray
    """(panels, span², steps, PANEL, pair): a step is one input channel in fp32, and a pair of them in bf16."""
    span: int
    stride: int
    bias: np.ndarray
    relu: bool
    pool: bool
    bf16: bool
    """Whether the output is."""
    ceil: bool = False
    """Whether pooling keeps an odd last row or column, as Caffe's does."""

    def __call__(self, source: Maps, team: Team, scratch: Scratch | None = None) -> Maps:
        # This runs under the interpreter's lock, with cold caches, so it leaves what it can to compiled code.
        sizes, tiles = list_tiles(source.sizes, self.span, self.stride, self.pool, self.ceil)
        target = Maps.empty(sizes, len(self.bias), np.uint16 if self.bf16 else np.float32, scratch)
        points, depth = self.span**2, -(-source.rows.shape[1] // LANES) * LANES
        # Small filters stay in the cache beside a small chunk. Large ones are read from memory once for each chunk.
        chunk = ROWS * min(max(2, self.filters.shape[2] // 16), 256 // points)

        def convolve(part: slice, panels: slice) -> None:
            # A spare line keeps the planes from falling on the same cache sets.
            factors = allocate((points, chunk * depth + LINE // self.filters.itemsize), self.filters.dtype, _BUFFERS)
            buffers = factors, depth, allocate((chunk, points, PANEL), np.float32, _BUFFERS)
            layer = self.filters, constant(self.span), constant(self.stride), self.bias, self.relu, self.pool
            _convolve(source.rows, tiles[part], panels.start, panels.stop, *layer, *buffers, target.rows)

        team.run(convolve, team.divide(len(tiles), _TILES_WORTH_A_THREAD, len(self.filters)))
        return target


@compiled
def _convolve(
    source: np.ndarray,
    tiles: np.ndarray,
    first_panel: int,
    end_panel: int,
    filters: np.ndarray,
    span: Constant,
    stride: Constant,
    bias: np.ndarray,
    relu: bool,
    pool: bool,
    factors: np.ndarray,
    depth: int,
    products: np.ndarray,
    target: np.ndarray,
) -> None:
    # Pixels outside a map are read from `padding` and written to `discard`, so no tile is a special case.
    padding, discard = np.zeros(depth, source.dtype), np.empty(target.shape[1], target.dtype)
    floor, edges = np.full(1, 0 if relu else -np.inf, np.float32), np.empty(len(stride), np.float32)
    points, steps, side = filters.shape[1], filters.shape[2], len(stride) >> pool
    size = ROWS * math.ceil(len(tiles) / ROWS / math.ceil(len(tiles) / len(products)))  # so that no chunk is short
    factors[:, len(tiles) * depth : size * depth] = 0  # rows that only fill up a group
    inputs, outputs = np.zeros((size, points), np.int64), np.zeros((size, points), np.int64)
    read, written = source.strides[0] // (end_panel - first_panel), PANEL * target.itemsize

    locate(source, tiles[:size, 0], len(span), padding, inputs)
    for start in range(0, len(tiles), size):
        chunk = tiles[start : start + size]
        for tile in range(len(chunk)):
            for channel in range(0, depth, LANES):
                _transform_input(span, source, inputs[tile], channel, factors[0, tile * depth :], factors.strides[0])
        locate(source, tiles[start + size : start + 2 * size, 0], len(span), padding, inputs)
        locate(target, chunk[:, 1], side, discard, outputs)

        for panel in range(first_panel, end_panel):
            for point in range(points):
                weights = filters[panel, point]
                for first in range(0, len(chunk), ROWS):
                    # The products leave the memory idle. So, bit by bit, they fetch the next weights, the pixels that
                    # the next chunk will read, and those that this one will write.
                    ahead, rows = weights.nbytes + first // ROWS * steps * LINE, factors[point, first * depth :]
                    _multiply(span, rows, depth, weights, steps, ahead, products[first, point])
                    for tile in range(first, first + ROWS):
                        _fetch(inputs[tile, point] + (panel - first_panel) * read, read)
                        _fetch(outputs[tile, point] + panel * written, written if point < side * side else 0)

            for tile in range(len(chunk)):
                mark_edges(chunk[tile, 0], len(span), edges)
                for lane in range(0, PANEL, LANES):
                    sums, channel = products[tile, 0, lane:], panel * PANEL + lane
                    if pool:
                        _finish_pooled(span, stride, sums, edges, bias[channel:], floor, target, outputs[tile], channel)
                    else:
                        _finish(span, stride, sums, edges, bias[channel:], floor, target, outputs[tile], channel)


@compiled
def _fetch(address: int, length: int) -> None:
    for line in range(address, address + length, LINE):
        _prefetch(line)


@vectorised
def _prefetch(address: Integer) -> None:
    address.prefetch()


@vectorised
def _transform_input(span: int, source: Array, pixels: Array, channel: Integer, factors: Array, plane: Integer) -> None:
    tile = [(pixels.load_integer(index) + channel * source.itemsize).load(source.bf16) for index in range(span**2)]
    for point, factor in enumerate(transform_input(tile)):
        (factors + plane * point + channel * factors.itemsize).store(factor, factors.bf16)


@vectorised
def _multiply(
    span: int, factors: Array, depth: Integer, weights: Array, steps: Integer, ahead: Integer, products: Array
) -> None:
    """(ROWS, depth) @ (depth, PANEL), while the weights that lie `ahead` are fetched from memory."""
    across = PANEL // LANES

    def advance(step: Integer, sums: list[Vector]) -> list[Vector]:
        (weights + ahead + step * LINE).prefetch()
        columns = [(weights + (step * across + column) * LINE).load() for column in range(across)]
        for row in range(ROWS):
            factor = (factors + depth * (row * factors.itemsize) + step * 4).load_repeated()
            for index, weight in enumerate(columns, row * across):
                sums[index] = sums[index].plus_product(factor, weight, weights.bf16)
        return sums

    for index, total in enumerate(steps.accumulate([steps.zeros()] * ROWS * across, advance)):
        row, column = divmod(index, across)
        (products + (row * span**2 * across + column) * LINE).store(total)


def _pooled(outputs: list[Vector], edges: list[Vector]) -> list[Vector]:
    stride, half = len(edges), len(edges) // 2
    across = [outputs[2 * i].maximum(outputs[2 * i + 1] + edges[i % half]) for i in range(stride * half)]
    firsts = (i for i in range(len(across)) if i % stride < half)
    return [across[i].maximum(across[i + half] + edges[half + i // stride]) for i in firsts]


def _finisher(pool: bool) -> Any:
    @vectorised
    def finish(
        span: int,
        stride: int,
        products: Array,
        edges: Array,
        bias: Array,
        floor: Array,
        target: Array,
        pixels: Array,
        channel: Integer,
    ) -> None:
        outputs = transform_output([(products + point * PANEL * 4).load() for point in range(span**2)], stride)
        if pool:
            outputs = _pooled(outputs, [(edges + index * 4).load_repeated() for index in range(stride)])
        shift, least = bias.load(), floor.load_repeated()
        for index, output in enumerate(outputs):
            (pixels.load_integer(index) + channel * target.itemsize).store((output + shift).maximum(least), target.bf16)

    return finish


_finish, _finish_pooled = _finisher(pool=False), _finisher(pool=True)
