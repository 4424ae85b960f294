"""A convolution and a ReLU as layers of a stream, forward and back. Pooling is in `pooling.py`.

The gradient of a convolution's input goes through the same kernel, with the filters turned round and transposed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from vggzoo.engine.cpu.isa import NumberFormat, format_of, this_processor
from vggzoo.engine.cpu.pack import Gains, span_for, winograd_for
from vggzoo.engine.cpu.pooling import Windows, window, window_weights
from vggzoo.engine.cpu.simd import BITS, LANES, Array, constant, for_python, vectorised
from vggzoo.engine.cpu.stream import ALL, Backward, Stage, Stream, Where
from vggzoo.engine.cpu.tiles import tiles_of_band
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.plan import Convolution, Step, stride

_NOISE = {"fp32": 1e-5, "int16": 7e-4}
_LARGE_TILE_BLOCKS = 1, 2, 3  # in the fourth they gain little, and take 85 MB more in fp32


class Convolving:
    """Only the backward pass takes large tiles. In the forward pass, their rounding would flip twice the masks."""

    def __init__(
        self, step: Convolution, earlier: Sequence[Step], gains: Gains, forward: NumberFormat, backward: NumberFormat
    ) -> None:
        self.step, self.earlier, self.gains = replace(step, pool=False), earlier, gains
        self.forward, self.backward, self._kernels = forward, backward, dict[NumberFormat, Winograd]()

    def kernel(self, fp32_blocks: int) -> Winograd:
        """For a pass in which so many of the net's first blocks are not rounded."""
        numbers = this_processor().fp32 if stride(self.earlier).bit_length() <= fp32_blocks else self.forward
        if numbers not in self._kernels:
            self._kernels[numbers] = self._packed(self.step, numbers, (), self.gains)
        return self._kernels[numbers]

    @cached_property
    def transposed(self) -> Backward:
        step, (before, after) = self.step.transposed(), self.gains
        if self.earlier:
            return partial(_convolve, self._packed(step, self.backward, _LARGE_TILE_BLOCKS, (1 / after, 1 / before)))
        weights = (step.weight * after[:, None, None]).permute(2, 3, 0, 1).flatten(0, 1).contiguous()
        return partial(_convolve_to_colours, weights.numpy())

    def _packed(self, step: Convolution, numbers: NumberFormat, large: tuple[int, ...], gains: Gains) -> Winograd:
        span = span_for(step, self.earlier, large)
        assert span
        return winograd_for(step, numbers, span, gains)

    def __call__(self, stream: Stream) -> Backward:
        _convolve(kernel := self.kernel(stream.fp32_blocks), stream)
        stream.noise = max(stream.noise, _NOISE[format_of(kernel.filters).name])
        return lambda gradients: self.transposed(gradients)


def _convolve(kernel: Winograd, stream: Stream) -> None:
    source, maps, margin = stream.last, stream.maps, (kernel.span - kernel.stride) // 2
    size, channels = (source.height, source.width), len(kernel.bias)

    def make(stage: Stage, where: Where, panels: slice) -> None:
        edges = where[0].start, where[0].stop, where[2].start, where[2].stop
        tiles = tiles_of_band(maps, *size, *edges, kernel.span, kernel.stride)
        kernel.convolve(source.ring.reshape(-1, source.channels), tiles, stage.ring.reshape(-1, channels), ALL, panels)

    def reads(rows: slice) -> slice:
        return slice(max(0, rows.start - margin), min(rows.stop + margin, source.height))

    tiling = kernel.stride, kernel.chunk(source.channels), len(kernel.filters)
    stream.stages.append(Stage(*size, channels, make, reads, *tiling))


def _convolve_to_colours(weights: np.ndarray, stream: Stream) -> None:
    """By (taps, colours, channels). Winograd's kernel would make a whole panel of colours."""
    source, side = stream.last, math.isqrt(len(weights))
    down, across = (Windows.padded(length, 1, np.ones(side, np.float32)) for length in (source.height, source.width))
    sizes = constant(side), constant(weights.shape[1])

    def make(stage: Stage, where: Where, _: slice) -> None:
        _sum_channels(*sizes, source.ring, *down.of(where[0]), *across.of(where[2]), weights, stage[where])

    stream.stages.append(Stage(source.height, source.width, LANES, make, down.reads))


@for_python
@vectorised
def _sum_channels(
    side: int,
    colours: int,
    source: Array,
    rows: Array,
    rows_inside: Array,
    columns: Array,
    columns_inside: Array,
    weights: Array,
    target: Array,
) -> None:
    for pixel in target.pixels():
        inputs = window(source, rows, columns, side, pixel)
        inside = window_weights(rows_inside, columns_inside, side, pixel)
        sums = [target.zeros()] * (side * colours)  # by row and colour, so that few additions wait for one another
        for channel in source.vectors(sums):
            for tap, address in enumerate(inputs):
                value = (address + channel * 4).load() * inside[tap]
                for colour in range(colours):
                    sums[tap // side * colours + colour] += value * weights[tap, colour, channel].load()
        by_colour = [sum(sums[at + colours :: colours], sums[at]).total().where(1 << at) for at in range(colours)]
        target[pixel].store(sum(by_colour[1:], by_colour[0]))


def rectifying(is_done: bool, stream: Stream) -> Backward:
    """A ReLU, which the convolution may have done already."""
    wanted, bits = stream.wanted, stream.kept(stream.last.channels // LANES, dtype=BITS)
    if not is_done:
        stream.last.visitors.append(lambda values, _: np.maximum(values, 0, out=values))
    if stream.count_wanted:
        stream.last.visitors.append(lambda values, where: _note_positive(values[:, wanted], bits[where]))
    return lambda gradients: gradients.last.visitors.append(lambda values, where: _mask(values, bits[where]))


@for_python
@vectorised
def _note_positive(values: Array, bits: Array) -> None:
    for pixel in values.pixels():
        for channel in values.vectors():
            bits[*pixel, channel // LANES].store_bits(values[*pixel, channel].load().exceeds(values.zeros()))


@for_python
@vectorised
def _mask(values: Array, bits: Array) -> None:
    for pixel in values.pixels():
        for channel in values.vectors():
            place = values[*pixel, channel]
            place.store(place.load().where(bits[*pixel, channel // LANES].load_bits()))
