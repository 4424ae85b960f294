"""Winograd's transforms. F(4×4, 3×3) takes 36 multiplications for a tile of 16 outputs, and direct convolution 144.

A filter is evaluated at some points, multiplied there with the transformed input, and interpolated back (Lavin and
Gray, 2016). The points are 0, infinity and pairs ±p. Those of a pair share their even and their odd terms.

A tile reads `span` pixels a side, one for each point, and writes `stride` = `span` − the filter's side + 1.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from vggzoo.engine.cpu.vectors import Vector

# By span. With two points the transforms change nothing. With six, the usual ±1 and ±2 amplify rounding much more.
_PAIRS = {2: (), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


def filter_transform(span: int, side: int) -> np.ndarray:
    """(span², side²): from a flattened filter to its flattened transform."""
    finite = [point ** np.arange(side) / polyval(point, _basis(span, point)) for point in _points(span)]
    line = np.array([*finite, np.eye(side)[-1]])
    return np.kron(line, line)


def transform_input(tile: Sequence[Vector]) -> list[Vector]:
    """A square of inputs to as many factors, both in reading order."""
    return _along_both_axes(_input_line, tile)


def transform_output(tile: Sequence[Vector], stride: int) -> list[Vector]:
    """A square of products to a smaller one of outputs, both in reading order."""
    return _along_both_axes(lambda line: _output_line(line, stride), tile)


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
    span = math.isqrt(len(tile))
    columns = [transform(tile[column::span]) for column in range(span)]
    return [vector for row in zip(*columns, strict=True) for vector in transform(row)]
