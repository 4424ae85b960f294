"""From fp32 to int16, with no calibration and no possible overflow.

Each row of a product's inputs, and each column of its weights, is scaled as far as two bounds allow and rounded. Its
elements must fit int16. And its L2 norm must be under the root of 2³¹, for then by Cauchy–Schwarz every sum fits int32.
A row's scale depends on that row alone, and integer sums are exact, so other pictures cannot change a result.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product, repeat

import numpy as np

from vggzoo.compiling import subroutine
from vggzoo.engine.cpu.isa import PANEL, format_of
from vggzoo.engine.cpu.simd import LANES, VECTOR, Array, Constant, Integer, Vector, reduce_lanes, vectorised

# Just under 2¹⁵, or under half of that where folded products add an input to a weight.
_MOST = 16350 if format_of(np.empty(0, np.int16)).folded else 32700
_INPUT_NORM = 46000  # just under the root of 2³¹. The weights' norm takes what is left
_LEAST_NORM = 1e-33  # so that the inverse of a scale is finite
_LOST_SQUARES, _ENOUGH_SQUARES = 1e-33, 1e-18
"""More than a row's squares that are too small for fp32 can add up to, and a sum beside which that is nothing."""
_AT_ONCE = 4  # vectors of columns, so that no sum waits for itself

NOTES = 5
SCALES, OWN_PRODUCTS, INVERSES, SQUARES, GREATEST_LANES = range(NOTES)
"""A tile's notes on its row at each point: what it was divided by; the int32 that folding must take away; 1 over
its scale; and its sum of squares, in all and in the lane where that is greatest."""


def round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (..., inputs, outputs): the same as int16, and what each column was divided by."""
    slack = math.sqrt(weights.shape[-2])  # twice what rounding can add to a norm
    most_norm = 2**31 / (_INPUT_NORM + slack) - slack
    largest = np.maximum(weights.max(axis=-2), -weights.min(axis=-2)).clip(_LEAST_NORM)[..., None, :]
    with np.errstate(invalid="ignore"):  # a NaN stays in the scale
        unit = weights / largest
        norms = np.sqrt(np.einsum("...ij,...ij->...j", unit, unit, dtype=np.float64))[..., None, :]
        inverses = np.minimum(most_norm / norms.clip(1), _MOST).astype(np.float32)
        unit *= inverses
        return np.rint(unit, out=unit).astype(np.int16), (largest / inverses)[..., 0, :]


@vectorised
def round_columns(unrounded: Array, steps: Integer, packed: Array) -> None:
    """At each point, the first rows of `unrounded`, (points, rows, PANEL), into a panel of `products.filters_shape`.

    In int16 a lane takes two neighbouring rows, and the `steps` are even. In fp32 this only copies.
    """
    loop, numbers, width = steps.loop, format_of(packed), packed.shape[3]
    ones = steps.repeated(1.0)

    def rows(first: Integer, count: int) -> list[list[Vector]]:
        """For each of the vectors in hand."""
        return [[unrounded[point, first + row, channel].load() for row in range(count)] for channel in channels]

    def store(step: Integer, vectors: Iterable[Vector]) -> None:
        for start, vector in zip(starts, vectors, strict=True):
            (start + step * packed.strides[2]).store(vector)

    for point in loop(unrounded.shape[0]):
        for some in loop(PANEL // LANES // _AT_ONCE):
            channels = [(some * _AT_ONCE + vector) * LANES for vector in range(_AT_ONCE)]
            starts = [packed[point, channel // width, 0, channel % width] for channel in channels]
            if not numbers.rounds:
                for step in loop(steps):
                    store(step, (row for [row] in rows(step, 1)))
                continue
            largest, squares, own = ([start] * _AT_ONCE for start in (ones * _LEAST_NORM, ones * 0.0, ones * 0.0))
            for step in loop(steps, largest):
                largest[:] = map(reduce, repeat(Vector.greater_magnitude), rows(step * 2, 2), largest)
            inverses = [ones / one for one in largest]
            for step in loop(steps, squares):
                for at, pair in enumerate(rows(step * 2, 2)):
                    first, second = (row * inverses[at] for row in pair)
                    squares[at] += first * first + second * second
                for row, channel in product((step * 2, step * 2 + 1), channels[:2]):
                    unrounded[point + 1, row, channel].prefetch()
            shares = [(total.sqrt() * (1 / _INPUT_NORM)).maximum(ones * (1 / _MOST)) for total in squares]
            inverses = [inverse / share for inverse, share in zip(inverses, shares, strict=True)]
            for turn in loop(steps // 2, own):
                both = []
                for step in (turn * 2, turn * 2 + 1):
                    for row, channel in product((step * 2, step * 2 + 1), channels[2:]):
                        unrounded[point + 1, row, channel].prefetch()
                    for start in starts:
                        (start + step * packed.strides[2] + packed.strides[0]).prefetch()
                    pairs = zip(rows(step * 2, 2), inverses, strict=True)
                    both.append([(low * inverse).rounded_with(high * inverse) for (low, high), inverse in pairs])
                    store(step, both[-1])
                own[:] = map(numbers.multiply_add, own, *both)
            store(steps + SCALES, map(Vector.__mul__, largest, shares))
            store(steps + OWN_PRODUCTS, own)


@subroutine
def input_scale(squares: float) -> float:
    """What a row is divided by, if only the sum of its squares is known."""
    return (np.sqrt(squares) + _LEAST_NORM) / _MOST


@subroutine
def round_tile(
    span: Constant, unrounded: np.ndarray, squares: np.ndarray, factors: np.ndarray, notes: np.ndarray, tile: int
) -> None:
    """From a transformed tile, (vectors, points, lanes), and its `squares`, summed over vectors."""
    _sum_and_greatest_lane(squares, notes, tile)
    _choose_scales(len(span) ** 2, unrounded, notes, tile)
    _round(span, unrounded, squares, factors, notes, tile)  # which reuses `squares`


@subroutine
def _choose_scales(points: int, unrounded: np.ndarray, notes: np.ndarray, tile: int) -> None:
    ordinary, overflowed = False, False
    for point in range(points):
        total, greatest = notes[tile, SQUARES, point], notes[tile, GREATEST_LANES, point]
        ordinary |= total > _ENOUGH_SQUARES
        overflowed |= total == np.inf
        # No element's square exceeds its lane's sum.
        bound = np.maximum(total * np.float32((_MOST / _INPUT_NORM) ** 2), greatest) + np.float32(_LOST_SQUARES)
        notes[tile, SCALES, point] = np.sqrt(bound) * np.float32(1 / _MOST)
    if overflowed or not ordinary:  # fp32 cannot hold the squares
        for point in range(points):
            in_double = 0.0
            for vector in range(len(unrounded)):
                for lane in range(unrounded.shape[2]):
                    in_double += np.float64(unrounded[vector, point, lane]) ** 2
            notes[tile, SCALES, point] = input_scale(in_double)
    for point in range(points):
        notes[tile, INVERSES, point] = np.float32(1) / notes[tile, SCALES, point]


@vectorised
def _sum_and_greatest_lane(squares: Array, notes: Array, tile: Integer) -> None:
    _reduce(squares, Vector.__add__, notes[tile, SQUARES])
    _reduce(squares, Vector.maximum, notes[tile, GREATEST_LANES])


@vectorised
def _round(span: int, unrounded: Array, by_lane: Array, factors: Array, notes: Array, tile: Integer) -> None:
    """A lane takes the same lane of two vectors. `filters.pack_filters` pairs the weights to match."""
    loop, numbers = tile.loop, format_of(factors)
    for y in loop(span):
        points, own = [y * span + x for x in range(span)], [tile.zeros()] * span
        inverses = [notes[tile, INVERSES, point].load_repeated() for point in points]
        for step in loop(unrounded.shape[0] // 2, own):
            for x, point in enumerate(points):
                low, high = ((unrounded[step * 2 + half] + point * VECTOR).load() * inverses[x] for half in (0, 1))
                (factors[point, tile] + step * VECTOR).store(pairs := low.rounded_with(high))
                own[x] = numbers.multiply_add(own[x], pairs, pairs.odd_lanes())
        if numbers.folded:
            for point, products in zip(points, own, strict=True):
                (by_lane + point * VECTOR).store(products)
    if numbers.folded:
        _reduce(by_lane, Vector.plus_int32, notes[tile, OWN_PRODUCTS])


def _reduce(vectors: Array, combine: Callable[[Vector, Vector], Vector], results: Integer) -> None:
    for some in results.loop(vectors.shape[0] // LANES):
        loaded = [(vectors + (some * LANES + one) * VECTOR).load() for one in range(LANES)]
        (results + some * VECTOR).store(reduce_lanes(loaded, combine))
