"""An fc layer that learns: three fp32 matrix products, each of which passes over the weights once, where they lie.

A general library first copies the weights into its own layout, which for a batch of a few dozen takes longer than the
product.
"""

import math

import numpy as np

from vggzoo.engine.cpu.memory import Allocator, allocate
from vggzoo.engine.cpu.simd import LANES, Array, Integer, for_python, vectorised
from vggzoo.parallel import Team, shares

WIDTH = 2 * LANES
"""A layer's inputs must be a multiple of this."""
_ROWS = LANES // 2  # with two vectors across, the sums fill half of the registers
_BLOCK, _MOST_COLUMNS = 2**16, 1024  # so much of the right factor stays in the cache


def outputs(x: np.ndarray, weight: np.ndarray, team: Team) -> np.ndarray:
    """Of (n, inputs) by (outputs, inputs), without the bias."""
    across = allocate((x.shape[1], math.ceil(len(x) / WIDTH) * WIDTH), np.float32)
    across[:, : len(x)], across[:, len(x) :] = x.T, 0
    y = allocate((len(weight), across.shape[1]), np.float32)
    team.run(_product, ((weight[some], across, y[some]) for some in shares(len(weight), team.size)))
    return np.ascontiguousarray(y[:, : len(x)].T)


def input_gradient(gradient: np.ndarray, weight: np.ndarray, team: Team) -> np.ndarray:
    return _by_columns(gradient, weight, team, allocate)


def weight_gradient(gradient: np.ndarray, x: np.ndarray, team: Team, take: Allocator) -> np.ndarray:
    return _by_columns(np.ascontiguousarray(gradient.T), x, team, take)


def _by_columns(left: np.ndarray, right: np.ndarray, team: Team, take: Allocator) -> np.ndarray:
    result = take((len(left), right.shape[1]), np.float32)
    parts = (slice(some.start * WIDTH, some.stop * WIDTH) for some in shares(right.shape[1] // WIDTH, team.size))
    team.run(_product, ((left, right[:, part], result[:, part]) for part in parts))
    return result


def _product(left: np.ndarray, right: np.ndarray, result: np.ndarray) -> None:
    for first in range(0, right.shape[1], _MOST_COLUMNS):
        columns = slice(first, first + _MOST_COLUMNS)
        depth = _BLOCK // min(_MOST_COLUMNS, right.shape[1])
        for start in range(0, len(right), depth):
            steps = slice(start, start + depth)
            _multiply(left[:, steps], right[steps, columns], result[:, columns], -1 if start else 0)


@for_python
@vectorised
def _multiply(left: Array, right: Array, result: Array, kept: Integer) -> None:
    """Add the product to the `kept` lanes of the result, and write it over the others."""
    loop, groups, pairs, depth = kept.loop, (left.shape[0] + (_ROWS - 1)) // _ROWS, right.shape[1] // WIDTH, right.shape[0]
    pace = right.shape[1] * 4 // (groups * pairs)
    for group in loop(groups):
        rows = [(group * _ROWS + row).at_most(left.shape[0] + -1) for row in range(_ROWS)]  # the last one, repeated
        for pair in loop(pairs):
            columns = [pair * WIDTH + half * LANES for half in (0, 1)]
            places = [result[row, column] for row in rows for column in columns]
            sums = [kept.zeros()] * len(places)
            done = (group * pairs + pair) * depth  # of all the steps, over which the next block is fetched row by row
            ahead = right[depth + done // (groups * pairs)] + done % (groups * pairs) * pace
            for step in loop(depth, sums):
                (ahead + step * pace).prefetch()
                vectors = [right.read(step, column) for column in columns]
                products = (left[row, step].load_repeated() * vector for row in rows for vector in vectors)
                sums[:] = [total + product for total, product in zip(sums, products, strict=True)]
            sums = [total + place.load().where(kept) for total, place in zip(sums, places, strict=True)]
            for place, total in zip(places, sums, strict=True):
                place.store(total)
