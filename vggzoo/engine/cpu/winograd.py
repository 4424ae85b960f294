"""A 1×1, 3×3 or 5×5 convolution with its bias, ReLU and pooling, over maps of any sizes, by Winograd's method.

F(4×4, 3×3) takes 36 multiplications for a tile of 16 outputs, and direct convolution 144. A filter is evaluated at some
points, multiplied there with the transformed input, and interpolated back (Lavin and Gray, 2016). The points are 0,
infinity and pairs ±p, which share their even and their odd terms. A tile reads `span` pixels a side, one for each
point, and writes `stride` = `span` − the filter's side + 1.

The tiles of all the maps form one list, which is worked through in chunks that stay in the cache: transform the
inputs, and then, for each panel of output channels, multiply at every point and transform back.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.isa import format_of
from vggzoo.engine.cpu.ops import Maps, Scratch, allocate
from vggzoo.engine.cpu.simd import LANES, LINE, Array, Constant, Integer, Vector, constant, vectorised
from vggzoo.parallel import Team

_TILES_WORTH_A_THREAD = 24
_BUFFERS = Scratch()

# By span. With two points the transforms change nothing. With six, the usual ±1 and ±2 amplify rounding much more.
_PAIRS = {2: (), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


@dataclass(frozen=True)
class Winograd:
    filters: np.ndarray
    """(panels, span², steps, a panel's channels, the inputs of a step): a step is one lane's worth of inputs."""
    rows: int
    """The tiles that are multiplied together."""
    span: int
    stride: int
    bias: np.ndarray
    relu: bool
    pool: bool
    output: str
    """The NumPy type in which the output is stored."""
    ceil: bool = False
    """Whether pooling keeps an odd last row or column, as Caffe's does."""

    def __call__(self, source: Maps, team: Team, scratch: Scratch | None = None) -> Maps:
        # This runs under the interpreter's lock, with cold caches, so it leaves what it can to compiled code.
        sizes, tiles = _list_tiles(source.sizes, self.span, self.stride, self.pool, self.ceil)
        target = Maps.empty(sizes, len(self.bias), self.output, scratch)
        points, depth = self.span**2, -(-source.rows.shape[1] // LANES) * LANES
        width = self.filters.shape[3]
        # Small filters stay in the cache beside a small chunk. Large ones are read from memory once for each chunk.
        chunk = self.rows * min(max(2, self.filters.shape[2] // 16), 256 // points)

        def convolve(part: slice, panels: slice) -> None:
            # A spare line keeps the planes from falling on the same cache sets.
            factors = allocate((points, chunk * depth + LINE // self.filters.itemsize), self.filters.dtype, _BUFFERS)
            buffers = factors, depth, allocate((chunk, points, width), np.float32, _BUFFERS)
            shapes = map(constant, (self.span, self.stride, self.rows, width // LANES))
            layer = self.filters, *shapes, self.bias, self.relu, self.pool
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
    rows: Constant,
    across: Constant,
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
    group, width = len(rows), len(across) * LANES
    size = group * math.ceil(len(tiles) / group / math.ceil(len(tiles) / len(products)))  # so that no chunk is short
    factors[:, len(tiles) * depth : size * depth] = 0  # rows that only fill up a group
    inputs, outputs = np.zeros((size, points), np.int64), np.zeros((size, points), np.int64)
    read, written = source.strides[0] // (end_panel - first_panel), width * target.itemsize

    _locate(source, tiles[:size, 0], len(span), padding, inputs)
    for start in range(0, len(tiles), size):
        chunk = tiles[start : start + size]
        for tile in range(len(chunk)):
            for channel in range(0, depth, LANES):
                _transform_input(span, source, inputs[tile], channel, factors[0, tile * depth :], factors.strides[0])
        _locate(source, tiles[start + size : start + 2 * size, 0], len(span), padding, inputs)
        _locate(target, chunk[:, 1], side, discard, outputs)

        for panel in range(first_panel, end_panel):
            for point in range(points):
                weights = filters[panel, point]
                for first in range(0, len(chunk), group):
                    # The products leave the memory idle. So, bit by bit, they fetch the next weights, the pixels that
                    # the next chunk will read, and those that this one will write.
                    ahead, own = weights.nbytes + first // group * steps * LINE, factors[point, first * depth :]
                    _multiply(span, rows, across, own, depth, weights, steps, ahead, products[first, point])
                    for tile in range(first, first + group):
                        _fetch(inputs[tile, point] + (panel - first_panel) * read, read)
                        _fetch(outputs[tile, point] + panel * written, written if point < side * side else 0)

            for tile in range(len(chunk)):
                _mark_edges(chunk[tile, 0], len(span), edges)
                for lane in range(0, width, LANES):
                    sums, channel = products[tile, 0, lane:], panel * width + lane
                    shift, pixels = bias[channel:], outputs[tile]
                    if pool:
                        _finish_pooled(span, stride, across, sums, edges, shift, floor, target, pixels, channel)
                    else:
                        _finish(span, stride, across, sums, edges, shift, floor, target, pixels, channel)


@compiled
def _fetch(address: int, length: int) -> None:
    for line in range(address, address + length, LINE):
        _prefetch(line)


@vectorised
def _prefetch(address: Integer) -> None:
    address.prefetch()


@vectorised
def _transform_input(span: int, source: Array, pixels: Array, channel: Integer, factors: Array, plane: Integer) -> None:
    offset = channel * source.dtype.itemsize
    tile = [format_of(source).load(pixels.load_integer(index) + offset) for index in range(span**2)]
    for point, factor in enumerate(_along_both_axes(_input_line, tile)):
        format_of(factors).store(factors + plane * point + channel * factors.dtype.itemsize, factor)


@vectorised
def _multiply(
    span: int,
    rows: int,
    across: int,
    factors: Array,
    depth: Integer,
    weights: Array,
    steps: Integer,
    ahead: Integer,
    products: Array,
) -> None:
    """(rows, depth) @ (depth, `across` vectors), while the weights that lie `ahead` are fetched from memory."""

    def advance(step: Integer, sums: list[Vector]) -> list[Vector]:
        (weights + ahead + step * LINE).prefetch()
        columns = [(weights + (step * across + column) * LINE).load() for column in range(across)]
        for row in range(rows):
            factor = (factors + depth * (row * factors.dtype.itemsize) + step * 4).load_repeated()
            for index, weight in enumerate(columns, row * across):
                sums[index] = format_of(weights).multiply_add(sums[index], factor, weight)
        return sums

    for index, total in enumerate(steps.accumulate([steps.zeros()] * rows * across, advance)):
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
        across: int,
        products: Array,
        edges: Array,
        bias: Array,
        floor: Array,
        target: Array,
        pixels: Array,
        channel: Integer,
    ) -> None:
        sums = [(products + point * across * LINE).load() for point in range(span**2)]
        outputs = _along_both_axes(lambda line: _output_line(line, stride), sums)
        if pool:
            outputs = _pooled(outputs, [(edges + index * 4).load_repeated() for index in range(stride)])
        shift, least = bias.load(), floor.load_repeated()
        for index, output in enumerate(outputs):
            place = pixels.load_integer(index) + channel * target.dtype.itemsize
            format_of(target).store(place, (output + shift).maximum(least))

    return finish


_finish, _finish_pooled = _finisher(pool=False), _finisher(pool=True)


@compiled
def _list_tiles(sources: np.ndarray, span: int, stride: int, pool: bool, ceil: bool) -> tuple[np.ndarray, np.ndarray]:
    """From the maps' sizes: the sizes of their outputs, and for each tile the squares that it reads and writes.

    A square is its map's first row among all the maps' pixels, the map's height and width, and its own corner.
    """
    targets, side, margin = (sources + ceil) >> pool, stride >> pool, (span - stride) // 2
    counts = (targets + side - 1) // side
    tiles = np.empty(((counts[:, 0] * counts[:, 1]).sum(), 2, 5), np.int64)
    tile, source, target = 0, 0, 0
    for index in range(len(sources)):
        (height, width), (rows, columns) = sources[index], targets[index]
        for y in range(0, rows, side):
            for x in range(0, columns, side):
                tiles[tile, 0] = source, height, width, (y << pool) - margin, (x << pool) - margin
                tiles[tile, 1] = target, rows, columns, y, x
                tile += 1
        source += height * width
        target += rows * columns
    return targets, tiles


@compiled
def _locate(rows: np.ndarray, squares: np.ndarray, side: int, outside: np.ndarray, to: np.ndarray) -> None:
    """Note the address of each pixel in these squares."""
    origin, elsewhere = np.int64(rows.ctypes.data), np.int64(outside.ctypes.data)
    for square, (first, height, width, y, x) in enumerate(squares):
        for i in range(side):
            for j in range(side):
                inside = 0 <= y + i < height and 0 <= x + j < width
                address = origin + (first + (y + i) * width + x + j) * rows.strides[0]
                to[square, i * side + j] = address if inside else elsewhere


@compiled
def _mark_edges(read: np.ndarray, span: int, edges: np.ndarray) -> None:
    """For each pair of a tile's columns and then of its rows: minus infinity if its second lies outside the map."""
    _, height, width, y, x = read
    pairs, margin = len(edges) // 2, (span - len(edges)) // 2
    for pair in range(pairs):
        second = margin + 2 * pair + 1
        edges[pair] = 0 if x + second < width else -np.inf
        edges[pairs + pair] = 0 if y + second < height else -np.inf


def filter_transform(span: int, side: int) -> np.ndarray:
    """(span², side²): from a flattened filter to its flattened transform."""
    finite = [point ** np.arange(side) / polyval(point, _basis(span, point)) for point in _points(span)]
    line = np.array([*finite, np.eye(side)[-1]])
    return np.kron(line, line)


def _points(span: int) -> list[float]:
    return [0.0, *(sign * point for point in _PAIRS[span] for sign in (1, -1))]


def _basis(span: int, point: float) -> np.ndarray:
    """The polynomial that is zero at every finite point but this one."""
    return polyfromroots([other for other in _points(span) if other != point])


def _input_line(line: Sequence[Vector]) -> list[Vector]:
    span = len(line)
    factors = [_weighted(_basis(span, 0), line)]
    for point in _PAIRS[span]:
        even, odd = (_weighted(_basis(span, point)[parity::2], line[parity::2]) for parity in (0, 1))
        factors += [even + odd, even - odd]
    return [*factors, _weighted(_basis(span, math.inf), line)]


def _output_line(line: Sequence[Vector], stride: int) -> list[Vector]:
    pairs, points = list(zip(line[1:-1:2], line[2:-1:2], strict=True)), _PAIRS[len(line)]
    by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    weights = ([power == 0, power == stride - 1, *np.power(points, power)] for power in range(stride))
    return [_weighted(row, [line[0], line[-1], *by_parity[power % 2]]) for power, row in enumerate(weights)]


def _weighted(weights: Iterable[float], vectors: Sequence[Vector]) -> Vector:
    terms = [(float(weight), vector) for weight, vector in zip(weights, vectors, strict=False) if abs(weight) > 1e-9]
    terms.sort(key=lambda term: term[0] != 1)  # after a weight of 1, the rest are fused multiply-adds
    return reduce(add, (vector * weight for weight, vector in terms))


def _along_both_axes(transform: Callable[[Sequence[Vector]], list[Vector]], tile: Sequence[Vector]) -> list[Vector]:
    """From one square to another, both in reading order."""
    span = math.isqrt(len(tile))
    columns = [transform(tile[column::span]) for column in range(span)]
    return [vector for row in zip(*columns, strict=True) for vector in transform(row)]
