"""An unpadded convolution that skips its input's zeros: the fc layers, run densely.

After ReLU, about six in seven of fc6's inputs are zero, and neighbouring positions have much the same ones. So
positions go in groups, and each input that any of a group has adds one row of weights to the group's outputs.
"""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.isa import format_of
from vggzoo.engine.cpu.memory import allocate
from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.rounding import input_scale
from vggzoo.engine.cpu.simd import LANES, LINE, VECTOR, Array, Constant, Integer, constant, vectorised
from vggzoo.parallel import Team, shares

DEPTH = 256
"""Input channels in a block of weights, which stays in the cache while every group uses it."""
_MOST_GROUPS = 256  # so that a panel's sums stay in the cache too
ROW_LEAD, _LIST_LEAD = 12, 128  # how many steps early the weights, and the list of steps itself, are asked for
_Steps = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Sparse:
    weights: np.ndarray
    """(panels, taps, inputs, a panel's channels)"""
    scales: np.ndarray
    """What each channel's weights were divided by."""
    bias: np.ndarray
    relu: bool

    def __call__(self, source: Maps, team: Team) -> Maps:
        side, width, numbers = math.isqrt(self.weights.shape[1]), self.weights.shape[3], format_of(self.weights)
        group = numbers.sparse_tile[0]
        most, windows = _MOST_GROUPS * group, _windows(source, side)
        target = Maps.empty(source.sizes - (side - 1), len(self.bias))
        scales = _scales(source.rows, windows) if numbers.rounds else np.ones(len(windows), np.float32)

        @np.errstate(invalid="ignore", over="ignore")  # outputs that are not finite are reported where they are used
        def convolve(part: slice, panels: slice) -> None:
            weights, channels = self.weights[panels], slice(panels.start * width, panels.stop * width)
            for chunk in shares(part.stop - part.start, math.ceil((part.stop - part.start) / most)):
                outputs, by_position = target.rows[part][chunk, channels], scales[part][chunk]
                sums = allocate((len(weights), math.ceil(len(outputs) / group) * group, width), np.float32)
                sums.fill(0)
                steps = _list_steps(source.rows, windows[part][chunk], 1 / by_position, constant(group), weights)
                _convolve(steps, constant(group), constant(width // LANES), weights, sums)
                side_by_side = sums.view(f"{weights.dtype.kind}4").transpose(1, 0, 2).reshape(sums.shape[1], -1)
                outputs[:] = side_by_side[: len(outputs), : outputs.shape[1]]
                outputs *= self.scales[channels]
                outputs *= by_position[:, None]
                outputs += self.bias[channels]
                if self.relu:
                    np.maximum(outputs, 0, out=outputs)

        team.run(convolve, team.divide(len(windows), most // 4, len(self.weights)))
        return target


def _windows(source: Maps, side: int) -> np.ndarray:
    """(positions, taps): the row of the source that each tap of the filter meets at each position."""
    numbered = Maps(np.arange(len(source.rows)), source.sizes)
    windows = (np.lib.stride_tricks.sliding_window_view(one, (side, side, 1)) for one in numbered)
    return np.concatenate([one.reshape(-1, side**2) for one in windows])


@compiled
def _scales(inputs: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """What each position's inputs are divided by when they are rounded."""
    squares, scales = np.zeros(len(inputs)), np.empty(len(windows), np.float32)
    for pixel in range(len(inputs)):
        for value in inputs[pixel]:
            squares[pixel] += np.float64(value) ** 2
    for position, window in enumerate(windows):
        total = 0.0
        for pixel in window:
            total += squares[pixel]
        scales[position] = input_scale(total)
    return scales


@compiled
def _list_steps(
    inputs: np.ndarray, windows: np.ndarray, inverses: np.ndarray, members: Constant, weights: np.ndarray
) -> _Steps:
    """The work for each tap, block and group in turn, in steps of one lane's worth of inputs.

    Returns where each one's steps start, the offsets of the steps' rows of weights, and their values at each position.
    """
    pair, depth, stride = 4 // weights.itemsize, inputs.shape[1], weights.strides[2]
    groups, blocks = -(-len(windows) // len(members)), -(-depth // DEPTH)
    starts = np.zeros(windows.shape[1] * blocks * groups + 1, np.int64)
    most = windows.shape[1] * groups * depth // pair + ROW_LEAD  # memory that is never touched costs nothing
    offsets, values = np.empty((most, pair), np.int32), np.empty((most, len(members), pair), weights.dtype)
    rows, live = np.empty((len(members), DEPTH), weights.dtype), np.empty(DEPTH + 1, np.int64)
    step, done = 0, 0
    for tap in range(windows.shape[1]):
        for first in range(0, depth, DEPTH):
            length = min(DEPTH, depth - first)
            for group in range(groups):
                for member in range(len(members)):
                    position = min(group * len(members) + member, len(windows) - 1)
                    row, inverse = inputs[windows[position, tap], first:], inverses[position]
                    for channel in range(length):
                        rows[member, channel] = row[channel] if pair == 1 else np.rint(row[channel] * inverse)
                count = 0
                for channel in range(length):
                    either = False
                    for member in range(len(members)):
                        either |= rows[member, channel] != 0
                    live[count] = channel
                    count += either
                for index in range(0, count, pair):
                    for half in range(pair):
                        channel = live[min(index + half, count - 1)]
                        offsets[step, half] = (first + channel) * stride
                        for member in range(len(members)):
                            values[step, member, half] = rows[member, channel] if index + half < count else 0
                    step += 1
                done += 1
                starts[done] = step
    return starts, offsets, values


@compiled
def _convolve(steps: _Steps, members: Constant, across: Constant, weights: np.ndarray, sums: np.ndarray) -> None:
    starts, offsets, values = steps
    groups, depth = sums.shape[1] // len(members), weights.shape[2]
    for panel in range(len(weights)):
        done = 0
        for tap in range(weights.shape[1]):
            for first in range(0, depth, DEPTH):
                # The next block is fetched at a pace that spreads it over this one's steps, or a line a step at most.
                length, earliest = min(DEPTH, depth - first) * weights.strides[2], starts[done]
                pace = min(LINE, length // max(1, starts[done + groups] - earliest))
                for group in range(groups):
                    start, count = starts[done], starts[done + 1] - starts[done]
                    ahead = first * weights.strides[2] + length + (start - earliest) * pace
                    block, place = weights[panel, tap], sums[panel, group * len(members)]
                    add_rows_of(members, across, block, offsets[start:], values[start:], count, ahead, pace, place)
                    done += 1


@vectorised
def add_rows_of(
    group: int,
    across: int,
    weights: Array,
    offsets: Array,
    values: Array,
    count: Integer,
    ahead: Integer,
    pace: Integer,
    sums: Array,
) -> None:
    """Add `count` steps to a group's sums, while the weights that lie `ahead` are fetched, `pace` bytes a step."""
    numbers = format_of(weights)
    pair = numbers.per_lane

    def rows(step: Integer) -> list[Integer]:
        return [weights + (offsets + (step * pair + half) * 4).load_int32() for half in range(pair)]

    places = [sums + index * VECTOR for index in range(group * across)]
    totals, length = [place.load() for place in places], across // pair * VECTOR
    for step in count.loop(count, totals):
        lists = offsets + (step + _LIST_LEAD) * pair * 4, values + (step + _LIST_LEAD) * group * 4
        (weights + ahead + step * pace).prefetch()
        for address in chain(lists, (row + line for row in rows(step + ROW_LEAD) for line in range(0, length, LINE))):
            address.prefetch(level=1)
        factors = [(values + (step * group + member) * 4).load_repeated() for member in range(group)]
        now = rows(step)
        for vector in range(across // pair):
            loaded = [(row + vector * VECTOR).load() for row in now]
            for column, weight in enumerate(numbers.interleave(loaded), vector * pair):
                for index, factor in zip(range(column, len(totals), across), factors, strict=True):
                    totals[index] = numbers.multiply_add(totals[index], factor, weight)
    for place, total in zip(places, totals, strict=True):
        place.store(total)
