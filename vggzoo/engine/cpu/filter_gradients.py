"""The gradient of a convolution's weights and bias.

It is itself a convolution, of the layer's input with the gradient of its output, summed over tiles. So it takes
Winograd's transforms and products with other parts to play: a tile of that gradient is the filter, the input's channels
are the rows of the product, and the tiles are its steps. Each thread has sums of its own, and they are added in order.
"""

import math

import numpy as np

from vggzoo.compiling import compiled, subroutine
from vggzoo.engine.cpu.filters import panel_buffers
from vggzoo.engine.cpu.grid import Places, locate_in_grid
from vggzoo.engine.cpu.isa import PANEL, NumberFormat
from vggzoo.engine.cpu.memory import Allocator, Scratch
from vggzoo.engine.cpu.products import filters_shape, multiply
from vggzoo.engine.cpu.rounding import round_columns
from vggzoo.engine.cpu.simd import LANES, Array, Constant, Integer, constant, for_python, vectorised
from vggzoo.engine.cpu.transforms import add_rows, load_masked, transform_columns, transform_filter, transform_input
from vggzoo.parallel import Team, shares

_BUFFERS, _SUMS = Scratch(2**26), Scratch(2**28)
_CHUNK = 128
"""Tiles in a product. More leave the cache, and with fewer the way back to the filters takes too long."""
_RUN, _VECTORS = 9, LANES // 8
"""In `directly`, the neighbouring inputs and the vectors of outputs whose sums fill the registers."""


def by_winograd(
    places: tuple[Places, ...], tiles: int, numbers: NumberFormat, team: Team, to: np.ndarray
) -> np.ndarray:
    """Fill `to`, (outputs, inputs, side, side) in any layout, and return the bias's gradient.

    The `places` are those of the input, of the output's gradient and of its masks.
    """
    (outputs, inputs, side, _), span = to.shape, len(places[0].side)
    parts = [*team.divide(tiles, _CHUNK // 2, outputs // PANEL)]
    starts = sorted({part.start for part, _ in parts})
    of_bias = np.zeros((len(starts), outputs), np.float32)

    def add_up(part: slice, panels: slice) -> None:
        own, count = starts.index(part.start), part.stop - part.start
        chunk = 4 * math.ceil(count / 4 / math.ceil(count / _CHUNK))
        sums[own, :, :, panels.start * PANEL : panels.stop * PANEL] = 0
        shape = filters_shape(PANEL * (panels.stop - panels.start), span**2, chunk, numbers)
        with _BUFFERS.lend() as take:
            buffers = (
                *panel_buffers(span, chunk, take),
                take((span**2, 1, shape[3], PANEL, numbers.per_lane), numbers.dtype),
                take(shape, numbers.dtype),
                take((PANEL + numbers.product_tile[0], span**2 | 1, PANEL), np.float32),
            )
            layer = panels.start, constant(side), numbers.product_tile[0]
            _add_up(*places, part.start, part.stop, *layer, *buffers, sums[own], of_bias[own])

    with _SUMS.lend() as take:
        sums = take((len(starts), inputs, side**2, outputs), np.float32)
        team.run(add_up, parts)
        team.run(_gather, ((sums[:, some], constant(side), to[:, some]) for some in shares(inputs, team.size)))
    return of_bias.sum(axis=0)


@compiled
def _add_up(
    x: Places,
    of_y: Places,
    masks: Places,
    first_tile: int,
    end_tile: int,
    first_panel: int,
    side: Constant,
    group: int,
    spare: np.ndarray,
    unrounded: np.ndarray,
    factors: np.ndarray,
    filters: np.ndarray,
    products: np.ndarray,
    sums: np.ndarray,
    of_bias: np.ndarray,
) -> None:
    span, stride, size = x.side, of_y.side, unrounded.shape[1] - 1
    inputs, outputs = np.zeros((size + 1, len(span) ** 2), np.int64), np.zeros((size + 1, len(stride) ** 2), np.int64)
    bits, zeros = np.zeros_like(outputs), np.zeros(max(len(sums), len(of_bias)), np.float32)

    for start in range(first_tile, end_tile, size):
        tiles = min(size, end_tile - start)
        steps = -(-tiles // 4) * 4 // factors.shape[-1]  # in whole pairs of pairs, for folding
        unrounded[:, tiles : tiles + 3] = 0
        locate_in_grid(of_y, start, tiles, zeros, outputs)
        locate_in_grid(masks, start, tiles, zeros, bits)
        for panel in range(len(filters)):
            first, totals = (first_panel + panel) * PANEL, np.zeros(PANEL, np.float32)
            for tile in range(tiles):
                transform_filter(span, stride, outputs, tile, first, bits, spare, totals, unrounded)
            round_columns(unrounded, steps, filters[panel])
            for channel in range(PANEL):
                of_bias[first + channel] += totals[channel]

        locate_in_grid(x, start, tiles, zeros, inputs)
        for first in range(0, len(sums), PANEL):
            for tile in range(tiles):
                transform_input(span, inputs, tile, first, None, None, spare, spare, unrounded)
            round_columns(unrounded, steps, factors)
            for panel in range(len(filters)):
                multiply(factors, None, -(-PANEL // group), filters, panel, steps, products)
                for row in range(PANEL):
                    transform_columns(span, side, products, row, spare)
                    add_rows(span, side, spare, sums, first + row, first_panel + panel)


@for_python
@subroutine
def _gather(sums: np.ndarray, side: Constant, to: np.ndarray) -> None:
    """Add up the threads' sums, (threads, inputs, taps, outputs), and lay them out as the weights are."""
    outputs, inputs = to.shape[:2]
    for first in range(0, inputs, 16):
        for start in range(0, outputs, 16):
            for at in range(np.uint64(first), np.uint64(min(first + 16, inputs))):
                for output in range(np.uint64(start), np.uint64(start + 16)):
                    for tap in range(len(side) ** 2):
                        total = sums[0, at, tap, output]
                        for thread in range(1, len(sums)):
                            total += sums[thread, at, tap, output]
                        to[output, at, tap // len(side), tap % len(side)] = total


def directly(
    x: np.ndarray, of_y: np.ndarray, masks: np.ndarray, pool: bool, team: Team, take: Allocator, to: np.ndarray
) -> np.ndarray:
    """The same in fp32, for a layer with so few inputs that the transforms would cost more than they save."""
    (n, height, width, _), (outputs, inputs, side, _) = x.shape, to.shape
    sums = np.zeros((n, side, math.ceil(side * inputs / _RUN), _RUN + 1, outputs), np.float32)

    def add_up(some: slice) -> None:
        padded = take((height + side, width + side - 1, inputs), np.float32)  # a row more, for runs that overshoot
        padded.fill(0)
        for at in range(some.start, some.stop):
            padded[side // 2 :, side // 2 :][:height, :width] = x[at]
            _add_runs(padded, of_y[at], masks[at], int(pool), sums[at])

    team.run(add_up, zip(shares(n, team.size)))
    total = sums.sum(axis=0)
    by_tap = total[:, :, :_RUN].reshape(side, -1, outputs)[:, : side * inputs]
    to[:] = by_tap.reshape(side, side, inputs, outputs).transpose(3, 2, 0, 1)
    return total[0, 0, _RUN].copy()


@for_python
@vectorised
def _add_runs(padded: Array, of_y: Array, masks: Array, pool: Integer, sums: Array) -> None:
    """Of one picture, to (a filter's rows, runs, a run's inputs and then the bias, outputs)."""
    loop, (height, width) = pool.loop, (of_y.shape[axis] * (pool + 1) for axis in (0, 1))
    groups = of_y.shape[2] // (_VECTORS * LANES)
    row_bytes = of_y.shape[1] * of_y.shape[2] * 4
    pace = row_bytes // ((pool + 1) * sums.shape[0] * groups * width) + 1  # at which the next row is fetched
    for y in loop(height):
        for row in loop(sums.shape[0]):
            for run in loop(sums.shape[1]):
                for some in loop(groups):
                    vectors = [some * _VECTORS + one for one in range(_VECTORS)]
                    places = [sums[row, run, at, vector * LANES] for at in range(_RUN + 1) for vector in vectors]
                    ahead = of_y[(y >> pool) + 1] + (((y & pool) * sums.shape[0] + row) * groups + some) * width * pace
                    totals = [pool.zeros()] * len(places)
                    for x in loop(width, totals):
                        (ahead + x * pace).prefetch()
                        pixel, bits = of_y[y >> pool, x >> pool], masks[y, x]
                        passed = [load_masked(pixel, bits, vector) for vector in vectors]
                        run_of = (padded[y + row, x, run * _RUN + at].load_repeated() for at in range(_RUN))
                        terms = [*(value * one for value in run_of for one in passed), *passed]
                        totals[:] = [total + term for total, term in zip(totals, terms, strict=True)]
                    for place, total in zip(places, totals, strict=True):
                        place.store(place.load() + total)
