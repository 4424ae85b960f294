"""An fc layer that learns: three fp32 matrix products, each of which passes over the weights once, where they lie.

A general library first copies the weights into its own layout, which for a batch of a few dozen takes longer than the
product. And after ReLU and dropout, most of the output's gradient is zeros, which both backward products skip.
"""

import math

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.memory import Allocator
from vggzoo.engine.cpu.simd import LANES, Array, constant, for_python, vectorised
from vggzoo.engine.cpu.sparse import ROW_LEAD, add_rows_of
from vggzoo.parallel import Team, shares

_STRIP = LANES * LANES  # the columns whose sums fill half of the registers
_ROWS, _WIDTH = LANES // 2, 2 * LANES  # and so do these outputs of these pictures
_DEPTH = 256  # a strip of so many rows stays in the cache
_MOST_PICTURES = 128  # with more, the inputs leave the cache, and a library's copy pays for itself
_ONE, _ACROSS = constant(1), constant(_STRIP // LANES)


def suits(pictures: int, inputs: int, outputs: int) -> bool:
    """Whether these kernels are for a layer of that size. Their offsets have 32 bits."""
    return pictures <= _MOST_PICTURES and inputs % _STRIP == 0 and max(pictures, outputs) * inputs * 4 < 2**31


def forward(x: np.ndarray, weight: np.ndarray, team: Team, take: Allocator) -> np.ndarray:
    """Of (n, inputs) by (outputs, inputs), without the bias."""
    across = take((x.shape[1], math.ceil(len(x) / _WIDTH) * _WIDTH), np.float32)
    across[:, : len(x)], across[:, len(x) :] = x.T, 0
    y = take((len(weight), across.shape[1]), np.float32)
    team.run(_multiply, ((weight[some], across, y[some]) for some in shares(len(weight), team.size)))
    return y[:, : len(x)].T.copy()


@for_python
@vectorised
def _multiply(left: Array, right: Array, result: Array) -> None:
    loop, last = left.loop, left.shape[0] + -1
    for group in loop(last // _ROWS + 1):
        rows = [(group * _ROWS + row).at_most(last) for row in range(_ROWS)]
        for some in loop(right.shape[1] // _WIDTH):
            columns = [some * _WIDTH + half * LANES for half in (0, 1)]
            sums = [left.zeros()] * (len(rows) * len(columns))
            for step in loop(right.shape[0], sums):
                (left[rows[0] + step % _ROWS, step] + 1024).prefetch()
                vectors = [right.read(step, column) for column in columns]
                products = (left[row, step].load_repeated() * vector for row in rows for vector in vectors)
                sums[:] = [total + product for total, product in zip(sums, products, strict=True)]
            for total, index in zip(sums, ((row, column) for row in rows for column in columns), strict=True):
                result.write(total, *index)


def sparse_product(left: np.ndarray, right: np.ndarray, team: Team, take: Allocator) -> np.ndarray:
    """`left` is mostly zeros. `right` has no gaps."""
    result, steps = take((len(left), right.shape[1]), np.float32), _list_steps(np.ascontiguousarray(left), right)
    strips = shares(right.shape[1] // _STRIP, team.size)
    team.run(_add_strips, ((*steps, right, some.start, some.stop, result) for some in strips))
    return result


@compiled
def _list_steps(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each block of `right` and each row of `left`: where its steps start, and their offsets and values."""
    starts = np.zeros((-(-len(right) // _DEPTH), len(left) + 1), np.int64)
    offsets, values, step = np.zeros(left.size + ROW_LEAD, np.int32), np.empty(left.size + 1, np.float32), 0
    for block in range(len(starts)):
        starts[block, 0] = step
        for row in range(len(left)):
            for at in range(block * _DEPTH, min((block + 1) * _DEPTH, len(right))):
                offsets[step], values[step] = at * right.strides[0], left[row, at]
                step += left[row, at] != 0
            starts[block, row + 1] = step
    return starts, offsets, values


@compiled
def _add_strips(
    starts: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    right: np.ndarray,
    first: int,
    end: int,
    result: np.ndarray,
) -> None:
    for column in range(first * _STRIP, end * _STRIP, _STRIP):
        strip = right[0, column:]
        for block in range(len(starts)):
            for row in range(len(result)):
                start, stop, sums = starts[block, row], starts[block, row + 1], result[row, column:]
                if not block:
                    sums[:_STRIP] = 0
                add_rows_of(_ONE, _ACROSS, strip, offsets[start:], values[start:], stop - start, 0, 0, sums)
