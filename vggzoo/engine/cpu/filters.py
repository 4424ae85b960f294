"""Filters on their way into Winograd's domain, and their gradients on the way out.

A filter's gradient is itself a convolution, of the layer's input with the gradient of its output, summed over tiles. So
it takes the same transforms and products, in other parts: a tile of that gradient is the filter, the input's channels
are the rows of the product, and the tiles are its steps.
"""

import math

import numpy as np

from vggzoo.compiling import compiled, subroutine
from vggzoo.engine.cpu.isa import PANEL, NumberFormat
from vggzoo.engine.cpu.memory import Allocator, Scratch
from vggzoo.engine.cpu.products import filters_shape, multiply
from vggzoo.engine.cpu.rounding import round_columns
from vggzoo.engine.cpu.simd import LANES, Constant, constant, for_python
from vggzoo.engine.cpu.tiles import MASKS, READS, WRITES, locate
from vggzoo.engine.cpu.transforms import add_rows, transform_columns, transform_filter, transform_input
from vggzoo.parallel import Team, shares

_BUFFERS, _SUMS = Scratch(2**27), Scratch(2**28)
_TILES_WORTH_A_THREAD = 128
_TOGETHER = 2 * LANES  # input channels, which int16 pairs among themselves
CHUNK = {}


def pack_filters(
    weight: np.ndarray,
    gains: tuple[np.ndarray, np.ndarray],
    span: int,
    numbers: NumberFormat,
    take: Allocator,
    team: Team,
) -> np.ndarray:
    """From (outputs, inputs, side, side) in any layout, divided by `gains[0]` of its input and times `gains[1]`."""
    outputs, inputs, side, _ = weight.shape
    filters = take(filters_shape(outputs, span**2, inputs, numbers), numbers.dtype)

    def pack(panels: slice) -> None:
        with _BUFFERS.lend() as take:
            taps, *buffers = take((_TOGETHER + 1, side**2, PANEL), np.float32), *_buffers(span, inputs, take)
            for panel in range(panels.start, panels.stop):
                some = slice(panel * PANEL, (panel + 1) * PANEL)
                _pack(
                    weight[some],
                    1 / gains[0],
                    gains[1][some],
                    constant(span),
                    constant(side),
                    taps,
                    *buffers,
                    filters[panel],
                )

    team.run(pack, zip(shares(len(filters), team.size)))
    return filters


def _buffers(span: int, rows: int, take: Allocator) -> tuple[np.ndarray, np.ndarray]:
    """For a panel half transformed, and for so many rows of it before they are rounded."""
    return take((PANEL // LANES, span**2 | 1, LANES), np.float32), take((span**2, rows | 1, PANEL), np.float32)


@for_python
@subroutine
def _pack(
    weight: np.ndarray,
    by_input: np.ndarray,
    by_output: np.ndarray,
    span: Constant,
    side: Constant,
    taps: np.ndarray,
    spare: np.ndarray,
    unrounded: np.ndarray,
    panel: np.ndarray,
) -> None:
    pixels, totals = np.empty(taps.shape[:2], np.int64), np.zeros(PANEL, np.float32)
    for row in range(len(taps)):
        for tap in range(taps.shape[1]):
            pixels[row, tap] = taps[row, tap].ctypes.data
    for first in range(0, len(by_input), _TOGETHER):
        count = min(_TOGETHER, len(by_input) - first)
        for output in range(PANEL):
            for at in range(count):
                row = at if panel.itemsize == 4 else at % LANES * 2 + at // LANES
                gain = by_output[output] * by_input[first + at]
                for y in range(len(side)):
                    for x in range(len(side)):
                        taps[row, y * len(side) + x, output] = weight[output, first + at, y, x] * gain
        for row in range(count):
            transform_filter(span, side, pixels, row, None, spare, totals, unrounded[:, first:])
    round_columns(unrounded, len(by_input) // panel.shape[-1], panel)


def filter_gradients(
    maps: tuple[np.ndarray, np.ndarray, np.ndarray],
    tiles: np.ndarray,
    pool: bool,
    span: int,
    numbers: NumberFormat,
    team: Team,
    of_weight: np.ndarray,
) -> np.ndarray:
    """Fill `of_weight`, (outputs, inputs, side, side) in any layout, and return the bias's gradient.

    The `maps` are the layer's input, its output's gradient and its masks, a row a pixel.
    """
    outputs, inputs, side, _ = of_weight.shape
    parts = [*team.divide(len(tiles), _TILES_WORTH_A_THREAD, outputs // PANEL)]
    starts = sorted({part.start for part, _ in parts})
    of_bias = np.zeros((len(starts), outputs), np.float32)

    def add_up(part: slice, panels: slice) -> None:
        own, count = starts.index(part.start), part.stop - part.start
        chunk = 4 * math.ceil(count / 4 / math.ceil(count / CHUNK.get(inputs, 256)))
        sums[own, :, :, panels.start * PANEL : panels.stop * PANEL] = 0
        with _BUFFERS.lend() as take:
            shape = filters_shape(PANEL * (panels.stop - panels.start), span**2, chunk, numbers)
            buffers = (
                *_buffers(span, chunk, take),
                take((span**2, 1, shape[3], PANEL, numbers.per_lane), numbers.dtype),
                take(shape, numbers.dtype),
                take((PANEL + numbers.product_tile[0], span**2 | 1, PANEL), np.float32),
            )
            layer = int(pool), constant(span), constant(side), constant(span - side + 1), numbers.product_tile[0]
            _add_up(*maps, tiles[part], panels.start, *layer, *buffers, sums[own], of_bias[own])

    with _SUMS.lend() as take:
        sums = take((len(starts), inputs, side**2, outputs), np.float32)
        team.run(add_up, parts)
        team.run(_gather, ((sums[:, some], of_weight[:, some]) for some in shares(inputs, team.size)))
    return of_bias.sum(axis=0)


@compiled
def _add_up(
    source: np.ndarray,
    gradient: np.ndarray,
    masks: np.ndarray,
    tiles: np.ndarray,
    first_panel: int,
    pool: int,
    span: Constant,
    side: Constant,
    stride: Constant,
    group: int,
    spare: np.ndarray,
    unrounded: np.ndarray,
    factors: np.ndarray,
    filters: np.ndarray,
    products: np.ndarray,
    sums: np.ndarray,
    of_bias: np.ndarray,
) -> None:
    size, zeros = unrounded.shape[1] - 1, np.zeros(max(len(sums), len(of_bias)) + PANEL, np.float32)
    inputs = np.zeros((size + 1, len(span) ** 2), np.int64)
    outputs, bits = np.zeros((size + 1, len(stride) ** 2), np.int64), np.zeros((size, len(stride) ** 2), np.int64)

    for start in range(0, len(tiles), size):
        chunk = tiles[start : start + size]
        steps = -(-len(chunk) // 4) * 4 // factors.shape[-1]
        unrounded[:, len(chunk) : len(chunk) + 3] = 0
        locate(gradient, chunk[:, WRITES], len(stride), pool, zeros, outputs)
        locate(masks, chunk[:, MASKS], len(stride), 0, zeros, bits)
        _advance(outputs, bits, first_panel)
        for panel in range(len(filters)):
            totals = np.zeros(PANEL, np.float32)
            for tile in range(len(chunk)):
                transform_filter(span, stride, outputs, tile, bits, spare, totals, unrounded)
            round_columns(unrounded, steps, filters[panel])
            for channel in range(PANEL):
                of_bias[(first_panel + panel) * PANEL + channel] += totals[channel]
            _advance(outputs, bits, 1)

        locate(source, chunk[:, READS], len(span), 0, zeros, inputs)
        for first in range(0, len(sums), PANEL):
            rows = min(PANEL, len(sums) - first)
            for tile in range(len(chunk)):
                transform_input(span, inputs, tile, None, None, spare[: -(-rows // LANES)], spare, unrounded)
            round_columns(unrounded, steps, factors)
            _advance(inputs, bits, 1)
            for panel in range(len(filters)):
                multiply(factors, None, -(-rows // group), filters, panel, steps, products)
                for row in range(rows):
                    transform_columns(span, side, products, row, spare)
                    add_rows(span, side, spare, sums, first + row, first_panel + panel)


@subroutine
def _advance(pixels: np.ndarray, masks: np.ndarray, panels: int) -> None:
    """Move tables of addresses on by so many panels."""
    for table, each in ((pixels.reshape(-1), PANEL * 4), (masks.reshape(-1), PANEL // 8)):
        for at in range(len(table)):
            table[at] += panels * each


@for_python
@subroutine
def _gather(sums: np.ndarray, of_weight: np.ndarray) -> None:
    """Add up the threads' sums, (threads, inputs, taps, outputs), and lay them out as the weights are."""
    outputs, inputs, side, _ = of_weight.shape
    for first in range(0, inputs, 16):
        for start in range(0, outputs, 16):
            for at in range(first, min(first + 16, inputs)):
                for tap in range(side**2):
                    y, x = divmod(tap, side)
                    for output in range(start, start + 16):
                        total = sums[0, at, tap, output]
                        for thread in range(1, len(sums)):
                            total += sums[thread, at, tap, output]
                        of_weight[output, at, y, x] = total
