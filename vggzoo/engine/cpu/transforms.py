"""Winograd's F(4×4, 3×3): 36 multiplications for a tile of 16 outputs, where direct convolution takes 144.

A filter is evaluated at six points, multiplied there with the transformed input, and interpolated back (Lavin and
Gray, 2016). The points are 0, infinity and two pairs ±p. Those of a pair share their even and their odd terms.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from vggzoo.engine.cpu.vectors import Vector

PAIRS = (0.625, 1.5)  # the textbook's 1 and 2 amplify bf16's rounding several times more
STRIDE = 2 * len(PAIRS)
"""The side of a tile of outputs."""
SPAN = STRIDE + 2
"""The side of the tile of inputs that it needs."""

_POINTS = (0.0, *(sign * point for point in PAIRS for sign in (1, -1)))
_BASIS = {point: polyfromroots([other for other in _POINTS if other != point]) for point in _POINTS}

_FILTER = np.array([*(point ** np.arange(3) / polyval(point, _BASIS[point]) for point in _POINTS), (0, 0, 1)])
FILTER_TRANSFORM = np.kron(_FILTER, _FILTER)
"""(36, 9): from a flattened 3×3 filter to its flattened transform."""


def transform_input(tile: Sequence[Vector]) -> list[Vector]:
    """6×6 inputs to 6×6 factors, both in reading order."""
    return _along_both_axes(_input_line, tile)


def transform_output(tile: Sequence[Vector]) -> list[Vector]:
    """6×6 products to 4×4 outputs, both in reading order."""
    return _along_both_axes(_output_line, tile)


def _input_line(line: Sequence[Vector]) -> list[Vector]:
    factors = [_weighted(_BASIS[0], line)]
    for point in PAIRS:
        even, odd = (_weighted(_BASIS[point][parity::2], line[parity::2]) for parity in (0, 1))
        factors += [even + odd, even - odd]
    return [*factors, _weighted(polyfromroots(_POINTS), line)]


def _output_line(line: Sequence[Vector]) -> list[Vector]:
    pairs = list(zip(line[1:-1:2], line[2:-1:2], strict=True))
    by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
    first, *middle, last = (_weighted(np.power(PAIRS, power), by_parity[power % 2]) for power in range(STRIDE))
    return [first + line[0], *middle, last + line[-1]]


def _weighted(weights: np.ndarray, vectors: Sequence[Vector]) -> Vector:
    terms = [vector * float(weight) for weight, vector in zip(weights, vectors, strict=False) if abs(weight) > 1e-9]
    return reduce(add, reversed(terms))  # the last weight is often 1, which makes the rest fused multiply-adds


def _along_both_axes(transform: Callable[[Sequence[Vector]], list[Vector]], tile: Sequence[Vector]) -> list[Vector]:
    columns = [transform(tile[column::SPAN]) for column in range(SPAN)]
    return [vector for row in zip(*columns, strict=True) for vector in transform(row)]
