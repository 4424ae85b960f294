"""Max, average and L2 pooling, and their gradients. Each gathers a pixel's window through a table for each axis."""

from dataclasses import dataclass, field
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.simd import BITS, LANES, Array, Integer, Vector, constant, for_python, vectorised
from vggzoo.engine.cpu.stream import Backward, Stage, Stream, Where
from vggzoo.parallel import Team

TIE = 1 + 1e-5
"""In a flat area, torch finds a window's pixels equal, and the gradient goes to the first. Ours differ by rounding."""
_LINEAR, _OF_SQUARES = constant(1), constant(2)


class Windows(NamedTuple):
    """Along one axis, as (outputs, taps): which inputs each output is made of. One outside the map has no weight."""

    inputs: np.ndarray
    weights: np.ndarray

    @classmethod
    def padded(cls, length: int, stride: int, taps: np.ndarray) -> "Windows":
        inputs = np.arange(0, length, stride)[:, None] + np.arange(len(taps)) - len(taps) // 2
        return cls(inside := inputs.clip(0, length - 1), taps * (inputs == inside))

    def transposed(self, length: int) -> "Windows":
        """Of a pooling: for each of its inputs, the outputs that it went into."""
        positions = np.arange(length)[:, None]
        near = positions // 2 + np.arange(self.inputs.shape[1] - 1)
        outputs = near.clip(max=len(self.inputs) - 1)
        weights = (self.weights[outputs] * (self.inputs[outputs] == positions[..., None])).sum(-1)
        return Windows(outputs, weights * (near == outputs))

    def reads(self, outputs: slice) -> slice:
        return slice(self.inputs[outputs.start, 0], self.inputs[outputs.stop - 1, -1] + 1)

    def of(self, outputs: slice) -> tuple[np.ndarray, np.ndarray]:
        return self.inputs[outputs], self.weights[outputs]


@dataclass(frozen=True)
class Pool:
    """Halves maps of any sizes, where the convolution before it cannot. `layer` does so in a stream."""

    kind: Literal["max", "mean", "l2"]
    ceil: bool
    taps: np.ndarray = field(default_factory=lambda: np.full(2, 0.5, np.float32))
    epsilon: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """For each channel, what L2 pooling adds under the root."""
    pool: bool = True

    def __call__(self, source: Maps, team: Team) -> Maps:
        def halve(whole: np.ndarray, half: np.ndarray) -> None:
            rows, columns = map(self._windows, whole.shape[:2])
            self._gather(whole[:, None], rows, columns, half[:, None], _nowhere(half.shape[2]))

        target = Maps.empty((source.sizes + self.ceil) // 2, source.rows.shape[1])
        team.run(halve, zip(source, target, strict=True))
        return target

    def layer(self, stream: Stream) -> Backward:
        source, wanted, has_backward = stream.last, stream.wanted, bool(stream.count_wanted)
        down, across, channels = self._windows(source.height), self._windows(source.width), source.channels
        size, keeps_winners = (len(down.inputs), len(across.inputs)), has_backward and self.kind == "max"
        winners = stream.keep((size[0], stream.maps, size[1], 2, channels // LANES), BITS) if keeps_winners else None

        def make(stage: Stage, where: Where, _: slice) -> None:
            to = _nowhere(channels) if winners is None else winners[where]
            self._gather(source.ring, down.of(where[0]), across.of(where[2]), stage[where], to)

        stream.stages.append(pooled := Stage(*size, channels, make, down.reads))
        height, width, roots, inputs = source.height, source.width, None, None
        if has_backward and self.kind == "l2":  # whose gradient is the input × the transposed blur of (gradient / root)
            roots, inputs = pooled, source
            roots.is_whole = inputs.is_whole = True

        def backward(gradients: Stream) -> None:
            after, up, back = gradients.last, down.transposed(height), across.transposed(width)

            def spread(stage: Stage, where: Where, _: slice) -> None:
                (rows, _, columns), values = where, stage[where]
                tables = *up.of(rows), *back.of(columns)
                if winners is None:
                    _blend(constant(up.inputs.shape[1]), _LINEAR, after.ring, *tables, self.epsilon, values)
                else:
                    _unpool(after.ring, *tables, winners[:, wanted], rows.start, columns.start, values)
                if inputs:
                    values *= inputs.ring[rows, wanted, columns]

            if roots:
                after.visitors.append(lambda part, at: np.divide(part, roots.ring[at[0], wanted, at[2]], out=part))
            gradients.stages.append(Stage(height, width, channels, spread, up.reads))

        return backward

    def _windows(self, length: int) -> Windows:
        if self.kind == "l2":
            return Windows.padded(length, 2, self.taps)
        pairs = np.arange((length + self.ceil) // 2 * 2).reshape(-1, 2).clip(max=length - 1)  # an odd one, twice
        return Windows(pairs, np.tile(self.taps, (len(pairs), 1)))

    def _gather(self, source: np.ndarray, rows: tuple, columns: tuple, target: np.ndarray, winners: np.ndarray) -> None:
        if self.kind == "max":
            _max_pool(source, rows[0], columns[0], target, winners)
        else:
            power = _OF_SQUARES if self.kind == "l2" else _LINEAR
            _blend(constant(len(self.taps)), power, source, *rows, *columns, self.epsilon, target)


def _nowhere(channels: int) -> np.ndarray:
    """For winners that nobody will ask about. Every pixel's go to the same place."""
    place = np.empty((2, channels // LANES), BITS)
    return np.ndarray((1, 1, 1, *place.shape), BITS, place, strides=(0, 0, 0, *place.strides))


def window(source: Array, rows: Array, columns: Array, taps: int, pixel: tuple[Integer, ...]) -> list[Integer]:
    """The addresses of a pixel's inputs, in reading order. The source may be a ring."""
    y, image, x = pixel
    return [
        source[rows[y, i].load_integer() % source.shape[0], image, columns[x, j].load_integer()]
        for i, j in product(range(taps), repeat=2)
    ]


def window_weights(rows: Array, columns: Array, taps: int, pixel: tuple[Integer, ...]) -> list[Vector]:
    y, _, x = pixel
    return [rows[y, i].load_repeated() * columns[x, j].load_repeated() for i, j in product(range(taps), repeat=2)]


@for_python
@vectorised
def _max_pool(source: Array, rows: Array, columns: Array, target: Array, winners: Array) -> None:
    """`winners` get two bits for each window: whether the greatest is in its lower row, and in its right column."""
    for pixel in target.pixels():
        corners = window(source, rows, columns, 2, pixel)
        for channel in target.vectors():
            a, b, c, d = ((corner + channel * 4).load() for corner in corners)
            top, bottom = a.maximum(b), c.maximum(d)
            target[*pixel, channel].store(top.maximum(bottom))
            is_lower, above, below = bottom.exceeds(top * TIE), b.exceeds(a * TIE), d.exceeds(c * TIE)
            winners[*pixel, 0, channel // LANES].store_bits(is_lower)
            winners[*pixel, 1, channel // LANES].store_bits(above ^ is_lower & (above ^ below))


@for_python
@vectorised
def _unpool(
    source: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    winners: Array,
    top: Integer,
    left: Integer,
    target: Array,
) -> None:
    for y, image, x in target.pixels():
        pixel, pooled = (y, image, x), (rows[y, 0].load_integer(), image, columns[x, 0].load_integer())
        [gradient], [weight] = (
            window(source, rows, columns, 1, pixel),
            window_weights(row_weights, column_weights, 1, pixel),
        )
        inside, flips = weight.exceeds(y.zeros()), [position % 2 + -1 for position in (top + y, left + x)]
        for channel in target.vectors():
            in_row, in_column = (winners[*pooled, axis, channel // LANES].load_bits() ^ flips[axis] for axis in (0, 1))
            target[*pixel, channel].store((gradient + channel * 4).load().where(in_row & in_column & inside))


@for_python
@vectorised
def _blend(
    taps: int,
    power: int,
    source: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    epsilon: Array,
    target: Array,
) -> None:
    """The weighted sum of each window or, with a `power` of 2, the root of that of its squares."""
    for pixel in target.pixels():
        inputs = window(source, rows, columns, taps, pixel)
        weights = window_weights(row_weights, column_weights, taps, pixel)
        for channel in target.vectors():
            total = epsilon[channel].load() if power == 2 else channel.zeros()
            for address, weight in zip(inputs, weights, strict=True):
                value = (address + channel * 4).load()
                total += (value * value if power == 2 else value) * weight
            target[*pixel, channel].store(total.sqrt() if power == 2 else total)
