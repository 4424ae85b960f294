"""Winograd's transforms, derived from their points (Lavin and Gray, 2016).

F(6×6, 3×3) takes 64 multiplications for a tile of 36 outputs, and direct convolution 324. A filter is evaluated at some
points, multiplied there with the transformed input, and interpolated back. The points are 0, infinity and pairs ±p,
which share their even and their odd terms. A tile reads `span` pixels a side, one for each point, and writes `stride` =
`span` − the filter's side + 1.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from vggzoo.engine.cpu.isa import PANEL, format_of
from vggzoo.engine.cpu.simd import BITS, LANES, VECTOR, Array, Integer, Value, Vector, vectorised

# By span. With two points the transforms change nothing. With six, the usual ±1 and ±2 amplify rounding much more.
_PAIRS = {2: (), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


@vectorised
def transform_input(
    span: int,
    pixels: Array,
    tile: Integer,
    first: Integer,
    gains: Array | None,
    masks: Array | None,
    spare: Array,
    squares: Array,
    factors: Array,
) -> None:
    """From a tile's `pixels`, by address and from that `first` channel on, to its `factors`, (points, tiles, inputs).

    If those are integers, they stay in `spare`, (vectors, points, lanes), and their `squares` are summed over vectors.
    Channels are multiplied by any `gains`. Any `masks` have a bit for each channel, and are by address too.
    """
    loop, vectors, is_rounded = tile.loop, spare.shape[0], format_of(factors).rounds
    for column in loop(span):
        addresses = _addresses(pixels, masks, tile, [column + y * span for y in range(span)])
        for vector in loop(vectors):
            line = [load_masked(*pixel, first // LANES + vector) for pixel in addresses]
            line = [value * gains[vector * LANES].load() for value in line] if gains else line
            for y, value in enumerate(_input_line(line)):
                (spare[vector] + (column + y * span) * VECTOR).store(value)
    for row in loop(span):
        points, sums = [row * span + x for x in range(span)], [tile.zeros()] * span
        later = _addresses(pixels, masks, tile + 1, points[2:])  # the next tile shares two columns
        for _, bits in later if masks else ():
            bits.prefetch()
        for vector in loop(vectors, sums):
            for pixel, _ in later:
                (pixel + first * 4 + vector * VECTOR).prefetch()
            places = [spare[vector] + point * VECTOR for point in points]
            for x, value in enumerate(_input_line([place.load() for place in places])):
                (places[x] if is_rounded else factors[points[x], tile] + vector * VECTOR).store(value)
                sums[x] += value * value
        if is_rounded:
            for point, total in zip(points, sums, strict=True):
                (squares + point * VECTOR).store(total)


@vectorised
def transform_filter(
    span: int,
    side: int,
    pixels: Array,
    tile: Integer,
    first: Integer,
    masks: Array | None,
    spare: Array,
    totals: Array,
    factors: Array,
) -> None:
    """A panel of filters, from their taps as `transform_input` takes pixels. The taps are added to their `totals`."""
    loop, vectors = tile.loop, PANEL // LANES
    for column in loop(side):
        addresses = _addresses(pixels, masks, tile, [column + y * side for y in range(side)])
        for vector in loop(vectors):
            taps = [load_masked(*pixel, first // LANES + vector) for pixel in addresses]
            totals.write(reduce(add, taps) + totals.read(vector * LANES), vector * LANES)
            for y, value in enumerate(_filter_line(taps, span)):
                (spare[vector] + (column + y * span) * VECTOR).store(value)
    for row in loop(span):
        nearest = row.at_most(side - 1)
        later = _addresses(pixels, masks, tile + 1, [nearest * side + x for x in range(side)]) if masks else []
        for _, bits in later:
            (bits + first // 8).prefetch()
        for vector in loop(vectors):
            for pixel, _ in later:
                (pixel + first * 4 + vector * VECTOR).prefetch()
            line = [(spare[vector] + (row * span + x) * VECTOR).load() for x in range(side)]
            for x, value in enumerate(_filter_line(line, span)):
                (factors[row * span + x, tile] + vector * VECTOR).store(value)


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
    masks: Array | None,
    is_large: Value | None,
) -> None:
    """The second half, to the tile's `pixels`, by address. They are pooled in windows of that side, if it is 2.

    Any `masks`, by address too, get what `rectified` says of each pixel before pooling. Unless `is_large` is None,
    the pixels go past the cache.
    """
    side, least = stride // window, floor.load_repeated()

    for y in tile.loop(side):
        addresses = [pixels[tile, y * side + x].load_integer() for x in range(side)]
        for vector in tile.loop(PANEL // LANES):
            rows = [_finished_row(span, stride, spare, y * window + i, vector) for i in range(window)]
            channel = panel * PANEL + vector * LANES
            shift = bias[channel].load()
            for x, address in enumerate(addresses):
                corners = [row[x * window : (x + 1) * window] for row in rows]
                outside = [edges[tile, edge].load_repeated() for edge in (x, y + side)] if window == 2 else []
                value, bits = rectified(corners, shift, least, *outside)
                (Integer.store_past_cache if is_large else Integer.store)(address + channel * 4, value)
                if masks:
                    for (i, j), passes in zip(product(range(window), repeat=2), bits, strict=True):
                        mask = masks[tile, (y * window + i) * stride + x * window + j].load_integer()
                        (mask + (panel * PANEL // LANES + vector) * BITS.itemsize).store_bits(passes)


@vectorised
def add_rows(span: int, stride: int, spare: Array, sums: Array, tile: Integer, panel: Integer) -> None:
    """The second half, added to `sums`, (tiles, pixels, channels)."""
    for y in tile.loop(stride):
        for vector in tile.loop(PANEL // LANES):
            for x, value in enumerate(_finished_row(span, stride, spare, y, vector)):
                place = sums[tile, y * stride + x, panel * PANEL + vector * LANES]
                place.store(place.load() + value)


def rectified(
    window: Sequence[Sequence[Vector]], shift: Vector, least: Vector, *outside: Vector
) -> tuple[Vector, list[Integer]]:
    """The greatest of 1 or 2×2 pixels, shifted and then clipped. For each, the lanes in which its gradient passes.

    The first of equal pixels wins. What `tiles.mark_edges` gives for the second column and row keeps those `outside`.
    """
    if len(window) == 1:
        value = window[0][0] + shift
        return value.maximum(least), [value.exceeds(least)]
    right, below = outside or (-0.0, -0.0)
    (a, b), (c, d) = ((first, second + right) for first, second in window)
    upper, lower = a.maximum(b), c.maximum(d) + below
    value, [passes] = rectified([[upper.maximum(lower)]], shift, least)
    rows = passes & ~lower.exceeds(upper), passes & lower.exceeds(upper)
    columns = b.exceeds(a), d.exceeds(c)
    return value, [
        row & column for row, is_right in zip(rows, columns, strict=True) for column in (~is_right, is_right)
    ]


def load_masked(pixel: Integer, masks: Integer | None, vector: Integer) -> Vector:
    """From the addresses of a pixel and of any masks of it."""
    value = (pixel + vector * VECTOR).load()
    return value.where((masks + vector * BITS.itemsize).load_bits()) if masks else value


def _addresses(pixels: Array, masks: Array | None, tile: Integer, some: Iterable[Integer]) -> list[tuple[Any, Any]]:
    return [(pixels[tile, one].load_integer(), masks and masks[tile, one].load_integer()) for one in some]


def _finished_row(span: int, stride: int, spare: Array, y: Integer, vector: Integer) -> list[Vector]:
    places = [(vector * LANES + (y * span + x) * PANEL) * 4 for x in range(span)]
    return _output_line([(spare + place).load() for place in places], stride)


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


def _filter_line(taps: Sequence[Vector], span: int) -> list[Vector]:
    def weights(point: float) -> np.ndarray:
        return point ** np.arange(len(taps)) / polyval(point, _basis(span, point))

    factors = [_weighted(weights(0), taps)]
    for point in _PAIRS[span]:
        even, odd = (_weighted(weights(point)[parity::2], taps[parity::2]) for parity in (0, 1))
        factors += [even + odd, even - odd]
    return [*factors, taps[-1]]


def _output_line(line: Sequence[Vector], stride: int) -> list[Vector]:
    pairs, points = list(zip(line[1:-1:2], line[2:-1:2], strict=True)), _PAIRS[len(line)]
    by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    weights = ([power == 0, power == stride - 1, *np.power(points, power)] for power in range(stride))
    return [_weighted(row, [line[0], line[-1], *by_parity[power % 2]]) for power, row in enumerate(weights)]


def _weighted(weights: Iterable[float], vectors: Sequence[Vector]) -> Vector:
    terms = [(float(weight), vector) for weight, vector in zip(weights, vectors, strict=False) if abs(weight) > 1e-9]
    terms.sort(key=lambda term: term[0] != 1)  # after a weight of 1, the rest are fused multiply-adds
    return reduce(add, (vector * weight for weight, vector in terms))
