"""Max, average and L2 pooling, and their gradients. Each gathers a pixel's window through a table for each axis."""

from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, product
from typing import Literal, NamedTuple

import numpy as np

from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.simd import BITS, LANES, Array, Integer, Vector, constant, for_python, vectorised
from vggzoo.engine.cpu.stream import Backward, Stage, Stream, Where
from vggzoo.parallel import Team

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
            self._gather(whole[:, None], rows, columns, half[:, None])

        target = Maps.empty((source.sizes + self.ceil) // 2, source.rows.shape[1])
        team.run(halve, zip(source, target, strict=True))
        return target

    def layer(self, stream: Stream) -> Backward:
        source, wanted, has_backward = stream.last, stream.wanted, bool(stream.count_wanted)
        down, across, channels = self._windows(source.height), self._windows(source.width), source.channels

        def make(stage: Stage, where: Where, _: slice) -> None:
            rows, columns = down.of(where[0]), across.of(where[2])
            self._gather(source.ring, rows, columns, stage[where])
            if winners is not None:
                _note_winners(source.ring[:, wanted], rows[0], columns[0], squared_noise, winners[where])

        stream.stages.append(pooled := Stage(len(down.inputs), len(across.inputs), channels, make, down.reads))
        winners = stream.kept(2, channels // LANES, dtype=BITS) if has_backward and self.kind == "max" else None
        squared_noise = np.full(1, stream.noise**2, np.float32)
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
                    _unpool(after.ring, *tables, winners, rows.start, columns.start, values)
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

    def _gather(self, source: np.ndarray, rows: tuple, columns: tuple, target: np.ndarray) -> None:
        if self.kind == "max":
            _max_pool(source, rows[0], columns[0], target)
        else:
            power = _OF_SQUARES if self.kind == "l2" else _LINEAR
            _blend(constant(len(self.taps)), power, source, *rows, *columns, self.epsilon, target)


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
def _max_pool(source: Array, rows: Array, columns: Array, target: Array) -> None:
    for pixel in target.pixels():
        corners = window(source, rows, columns, 2, pixel)
        for channel in target.vectors():
            target[*pixel, channel].store(reduce(Vector.maximum, ((corner + channel * 4).load() for corner in corners)))


@for_python
@vectorised
def _note_winners(source: Array, rows: Array, columns: Array, squared_noise: Array, winners: Array) -> None:
    """Two bits for each window and channel: whether the greatest is in its lower row, and in its right column.

    In a flat area or along a straight edge, torch finds pixels equal, and gives the gradient to the first. Ours differ
    by rounding. So a pixel cannot win if, in all channels together, it is that close to one before it.
    """
    pairs = list(combinations(range(4), 2))
    for pixel in winners.pixels():
        corners, sums = window(source, rows, columns, 2, pixel), [source.zeros()] * (len(pairs) + 1)
        for channel in source.vectors(sums):
            values = [(corner + channel * 4).load() for corner in corners]
            parts = *(values[first] - values[second] for first, second in pairs), values[0]
            sums[:] = [total + part * part for total, part in zip(sums, parts, strict=True)]
        noise, handicaps = sums[-1] * squared_noise.load_repeated(), [source.zeros()] * 4
        for (_, second), total in zip(pairs, sums, strict=False):
            handicaps[second] += source.repeated(np.inf).where((noise - total).total().exceeds(source.zeros()))
        for channel in source.vectors():
            a, b, c, d = ((corner + channel * 4).load() - less for corner, less in zip(corners, handicaps, strict=True))
            is_lower, above, below = c.maximum(d).exceeds(a.maximum(b)), b.exceeds(a), d.exceeds(c)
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
        [gradient] = window(source, rows, columns, 1, pixel)
        [weight] = window_weights(row_weights, column_weights, 1, pixel)
        inside = weight.exceeds(y.zeros())  # an odd last row or column may be in no window
        flips = [position % 2 + -1 for position in (top + y, left + x)]  # all ones in a window's first row or column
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
