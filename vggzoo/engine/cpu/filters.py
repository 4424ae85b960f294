"""From a layer's weights to Winograd's filters, quickly enough to be done at every step of training."""

import numpy as np

from vggzoo.compiling import subroutine
from vggzoo.engine.cpu.isa import PANEL, NumberFormat
from vggzoo.engine.cpu.memory import Allocator, Scratch
from vggzoo.engine.cpu.products import filters_shape
from vggzoo.engine.cpu.rounding import round_columns
from vggzoo.engine.cpu.simd import LANES, Constant, constant, for_python
from vggzoo.engine.cpu.transforms import transform_filter
from vggzoo.parallel import Team, shares

_TOGETHER = 2 * LANES  # input channels, which `rounding.round_tile` pairs among themselves
_BUFFERS = Scratch()


def pack_filters(
    weight: np.ndarray,
    input_gains: np.ndarray,
    output_gains: np.ndarray,
    span: int,
    numbers: NumberFormat,
    take: Allocator,
    team: Team,
) -> np.ndarray:
    """From (outputs, inputs, side, side) in any layout, for inputs and outputs that are multiplied by those gains."""
    outputs, inputs, side, _ = weight.shape
    filters = take(filters_shape(outputs, span**2, inputs, numbers), numbers.dtype)

    def pack(panels: slice) -> None:
        with _BUFFERS.lend() as borrow:
            buffers = borrow((_TOGETHER + 1, side**2, PANEL), np.float32), *panel_buffers(span, inputs, borrow)
            for panel in range(panels.start, panels.stop):
                some = slice(panel * PANEL, (panel + 1) * PANEL)
                gains = 1 / input_gains, output_gains[some]
                _pack(weight[some], *gains, constant(span), constant(side), *buffers, filters[panel])

    team.run(pack, zip(shares(len(filters), team.size)))
    return filters


def panel_buffers(span: int, rows: int, take: Allocator) -> tuple[np.ndarray, np.ndarray]:
    """For a tile's panel half transformed, and for so many tiles' before they are rounded: (points, rows, PANEL)."""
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
        for at in range(count):
            place = np.uint64(at if panel.itemsize == 4 else at % LANES * 2 + at // LANES)
            channel = np.uint64(first + at)
            for output in range(PANEL):
                gain = by_output[output] * by_input[channel]
                for y in range(len(side)):
                    for x in range(len(side)):
                        taps[place, y * len(side) + x, output] = weight[output, channel, y, x] * gain
        for at in range(count):
            transform_filter(span, side, pixels, at, 0, None, spare, totals, unrounded[:, first:])
    round_columns(unrounded, len(by_input) // panel.shape[-1], panel)
