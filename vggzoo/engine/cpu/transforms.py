"""Winograd's transforms, derived from their points (Lavin and Gray, 2016).

F(6×6, 3×3) takes 64 multiplications for a tile of 36 outputs, and direct convolution 324. A filter is evaluated at some
points, multiplied there with the transformed input, and interpolated back. The points are 0, infinity and pairs ±p,
which share their even and their odd terms. A tile reads `span` pixels a side, one for each point, and writes `stride` =
`span` − the filter's side + 1.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from vggzoo.engine.cpu.isa import PANEL, format_of
from vggzoo.engine.cpu.simd import LANES, VECTOR, Array, Integer, Vector, vectorised

# By span. With two points the transforms change nothing. With six, the usual ±1 and ±2 amplify rounding much more.
_PAIRS = {2: (), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


def filter_transform(span: int, side: int) -> np.ndarray:
    """(span², side²): from a flattened filter to its flattened transform."""
    finite = [point ** np.arange(side) / polyval(point, _basis(span, point)) for point in _points(span)]
    line = np.array([*finite, np.eye(side)[-1]])
    return np.kron(line, line)


@vectorised
def transform_input(span: int, pixels: Array, tile: Integer, spare: Array, squares: Array, factors: Array) -> None:
    """From a tile's `pixels`, by address, to its `factors`, (points, tiles, inputs).

    If those are integers, they stay in `spare`, (vectors, points, lanes), and their `squares` are summed over vectors.
    """
    loop, vectors, is_rounded = tile.loop, spare.shape[0], format_of(factors).rounds
    for column in loop(span):
        addresses = [pixels[tile, column + y * span].load_integer() for y in range(span)]
        for vector in loop(vectors):
            for y, value in enumerate(_input_line([(pixel + vector * VECTOR).load() for pixel in addresses])):
                (spare[vector] + (column + y * span) * VECTOR).store(value)
    for row in loop(span):
        points, sums = [row * span + x for x in range(span)], [tile.zeros()] * span
        later = [pixels[tile + 1, point].load_integer() for point in points[2:]]  # the next tile shares two columns
        for vector in loop(vectors, sums):
            for pixel in later:
                (pixel + vector * VECTOR).prefetch()
            places = [spare[vector] + point * VECTOR for point in points]
            for x, value in enumerate(_input_line([place.load() for place in places])):
                (places[x] if is_rounded else factors[points[x], tile] + vector * VECTOR).store(value)
                sums[x] += value * value
        if is_rounded:
            for point, total in zip(points, sums, strict=True):
                (squares + point * VECTOR).store(total)


@vectorised
def transform_columns(span: int, stride: int, products: Array, tile: Integer, spare: Array) -> None:
    """The first half of the way back, from a panel of a tile's `products` to `spare`."""
    for x in tile.loop(span):
        for vector in tile.loop(PANEL // LANES):
            places = [(vector * LANES + (x + y * span) * PANEL) * 4 for y in range(span)]
            column = _output_line([(products[tile] + place).load() for place in places], stride)
            for place, value in zip(places, column, strict=False):
                (spare + place).store(value)


@vectorised
def finish_rows(
    span: int,
    stride: int,
    window: int,
    spare: Array,
    tile: Integer,
    panel: Integer,
    edges: Array,
    bias: Array,
    floor: Array,
    pixels: Array,
) -> None:
    """The second half, to the tile's `pixels`, by address. They are pooled in windows of that side, if it is 2."""
    side, least = stride // window, floor.load_repeated()

    def row(y: Integer, vector: Integer) -> list[Vector]:
        places = [(vector * LANES + (y * span + x) * PANEL) * 4 for x in range(span)]
        return _output_line([(spare + place).load() for place in places], stride)

    def greater(first: Vector, second: Vector, edge: Integer | int) -> Vector:
        return first.maximum(second + edges[tile, edge].load_repeated())

    for y in tile.loop(side):
        addresses = [pixels[tile, y * side + x].load_integer() for x in range(side)]
        for vector in tile.loop(PANEL // LANES):
            values, channel = row(y * window, vector), panel * PANEL + vector * LANES
            if window == 2:
                values = [greater(*pair, y + side) for pair in zip(values, row(y * 2 + 1, vector), strict=True)]
                values = [greater(values[2 * x], values[2 * x + 1], x) for x in range(side)]
            shift = bias[channel].load()
            for address, value in zip(addresses, values, strict=True):
                (address + channel * 4).store((value + shift).maximum(least))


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
