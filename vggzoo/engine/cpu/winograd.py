"""A 3×3 convolution with its bias, ReLU and pooling, over maps of any sizes.

The tiles of all the maps form one list, which is worked through in chunks that stay in the cache: transform the
inputs, and then, for each panel of output channels, multiply at the 36 points and transform back.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.maps import Maps, Scratch, allocate
from vggzoo.engine.cpu.transforms import SPAN, STRIDE, transform_input, transform_output
from vggzoo.engine.cpu.vectors import LANES, LINE, PANEL, Array, Integer, Vector, vectorised
from vggzoo.engine.streams import Team, shares

POINTS = SPAN**2
ROWS = 6
"""Tiles multiplied together, so that each weight that is loaded is used six times."""
CHUNK = 8 * ROWS


@dataclass(frozen=True)
class Winograd:
    filters: np.ndarray
    """(panels, POINTS, steps, PANEL, pair): a step is one input channel in fp32, and a pair of them in bf16."""
    bias: np.ndarray
    relu: bool
    pool: bool
    bf16: bool
    """Whether the output is."""

    def __call__(self, source: Maps, team: Team, scratch: Scratch | None = None) -> Maps:
        target = Maps.empty(source.sizes >> self.pool, len(self.bias), np.uint16 if self.bf16 else np.float32, scratch)
        tiles = _list_tiles(source.sizes, self.pool)
        floor = np.full(1, 0 if self.relu else -np.inf, np.float32)
        depth = -(-source.rows.shape[1] // LANES) * LANES

        def convolve(part: slice, panels: slice) -> None:
            # One spare tile keeps the 36 planes from falling on the same cache sets.
            factors = allocate((POINTS, CHUNK + 1, depth), self.filters.dtype)
            factors.fill(0)
            buffers = factors, allocate((CHUNK, POINTS, PANEL), np.float32)
            ending = self.bias, floor, self.pool
            _convolve(source.rows, tiles[part], self.filters, panels.start, panels.stop, *ending, *buffers, target.rows)

        # A team divides the tiles or, where those are too few to pay for reading the filters, the panels.
        parts = shares(len(tiles), min(team.size, len(tiles) // (CHUNK // 2)))
        team.run(convolve, product(parts, shares(len(self.filters), team.size // len(parts))))
        return target


@compiled
def _list_tiles(sizes: np.ndarray, pool: bool) -> np.ndarray:
    """A row a tile: its map's first row in the source and in the target, the map's size, and the tile's corner."""
    tiles, source, target = [], 0, 0
    for height, width in sizes:
        for y in range(0, height >> pool << pool, STRIDE):
            for x in range(0, width >> pool << pool, STRIDE):
                tiles.append((source, target, height, width, y, x))
        source += height * width
        target += (height >> pool) * (width >> pool)
    return np.array(tiles)


@compiled
def _convolve(
    source: np.ndarray,
    tiles: np.ndarray,
    filters: np.ndarray,
    first_panel: int,
    end_panel: int,
    bias: np.ndarray,
    floor: np.ndarray,
    pool: bool,
    factors: np.ndarray,
    products: np.ndarray,
    target: np.ndarray,
) -> None:
    # Pixels outside a map are read from `padding` and written to `discard`, so no tile is a special case.
    padding, discard = np.zeros(factors.shape[2], source.dtype), np.empty(target.shape[1], target.dtype)
    pixels = np.empty(POINTS, np.int64)
    steps = filters.shape[2]
    for start in range(0, len(tiles), CHUNK):
        chunk = tiles[start : start + CHUNK]
        for tile in range(len(chunk)):
            first, _, height, width, y, x = chunk[tile]
            _locate(source, first, height, width, y - 1, x - 1, SPAN, padding, pixels)
            for channel in range(0, factors.shape[2], LANES):
                _transform_input(source, pixels, channel, factors[0, tile], factors.strides[0])

        for panel in range(first_panel, end_panel):
            for point in range(POINTS):
                weights = filters[panel, point]
                for tile in range(0, len(chunk), ROWS):
                    ahead = weights.nbytes + tile // ROWS * steps * LINE
                    _multiply(factors[point, tile], factors.strides[1], weights, steps, ahead, products[tile, point])

            for tile in range(len(chunk)):
                _, first, height, width, y, x = chunk[tile]
                side = STRIDE >> pool
                _locate(target, first, height >> pool, width >> pool, y >> pool, x >> pool, side, discard, pixels)
                for lane in range(0, PANEL, LANES):
                    channel = panel * PANEL + lane
                    if pool:
                        _finish_pooled(products[tile, 0, lane:], bias, floor, target, pixels, channel)
                    else:
                        _finish(products[tile, 0, lane:], bias, floor, target, pixels, channel)


@compiled
def _locate(
    rows: np.ndarray,
    first: int,
    height: int,
    width: int,
    y: int,
    x: int,
    side: int,
    outside: np.ndarray,
    to: np.ndarray,
) -> None:
    """Note the address of each pixel in a square of a map."""
    origin, elsewhere = np.int64(rows.ctypes.data), np.int64(outside.ctypes.data)
    for i in range(side):
        for j in range(side):
            inside = 0 <= y + i < height and 0 <= x + j < width
            to[i * side + j] = origin + (first + (y + i) * width + x + j) * rows.strides[0] if inside else elsewhere


@vectorised
def _transform_input(source: Array, pixels: Array, channel: Integer, factors: Array, plane: Integer) -> None:
    tile = [(pixels.load_integer(index) + channel * source.itemsize).load(source.bf16) for index in range(POINTS)]
    for point, factor in enumerate(transform_input(tile)):
        (factors + plane * point + channel * factors.itemsize).store(factor, factors.bf16)


@vectorised
def _multiply(factors: Array, stride: Integer, weights: Array, steps: Integer, ahead: Integer, products: Array) -> None:
    """(ROWS, depth) @ (depth, PANEL), while the weights that lie `ahead` are fetched from memory."""
    across = PANEL // LANES

    def advance(step: Integer, sums: list[Vector]) -> list[Vector]:
        (weights + ahead + step * LINE).prefetch()
        columns = [(weights + (step * across + column) * LINE).load() for column in range(across)]
        for row in range(ROWS):
            factor = (factors + stride * row + step * 4).load_repeated()
            for index, weight in enumerate(columns, row * across):
                total = sums[index]
                sums[index] = total.plus_pair_products(factor, weight) if weights.bf16 else total + factor * weight
        return sums

    for index, total in enumerate(steps.accumulate([steps.zeros()] * ROWS * across, advance)):
        row, column = divmod(index, across)
        (products + (row * POINTS * across + column) * LINE).store(total)


def _finisher(pool: bool) -> Any:
    @vectorised
    def finish(products: Array, bias: Array, floor: Array, target: Array, pixels: Array, channel: Integer) -> None:
        outputs = transform_output([(products + point * PANEL * 4).load() for point in range(POINTS)])
        if pool:
            across = [left.maximum(right) for left, right in zip(outputs[::2], outputs[1::2], strict=True)]
            half = STRIDE // 2
            outputs = [across[i].maximum(across[i + half]) for i in range(len(across)) if i % STRIDE < half]
        shift, least = (bias + channel * 4).load(), floor.load_repeated()
        for index, output in enumerate(outputs):
            (pixels.load_integer(index) + channel * target.itemsize).store((output + shift).maximum(least), target.bf16)

    return finish


_finish, _finish_pooled = _finisher(pool=False), _finisher(pool=True)
