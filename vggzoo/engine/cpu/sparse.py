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
from vggzoo.engine.cpu.ops import Maps, allocate
from vggzoo.engine.cpu.simd import LANES, LINE, Array, Constant, Integer, Vector, constant, vectorised
from vggzoo.parallel import Team, shares

DEPTH = 256
"""Input channels in a block of weights, which stays in the cache while every group uses it."""
_MOST_GROUPS = 256  # so that a panel's sums stay in the cache too
_ROW_LEAD, _LIST_LEAD = 12, 128  # how many steps early the weights, and the list of steps itself, are asked for
_Steps = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Sparse:
    weights: np.ndarray
    """(panels, taps, inputs, a panel's channels)"""
    group: int
    """The positions that share each weight that is loaded."""
    bias: np.ndarray
    relu: bool

    def __call__(self, source: Maps, team: Team) -> Maps:
        side, width = math.isqrt(self.weights.shape[1]), self.weights.shape[3]
        most, members = _MOST_GROUPS * self.group, constant(self.group)
        target = Maps.empty(source.sizes - (side - 1), len(self.bias), np.float32)
        inputs, windows = _as_bits(source.rows, self.weights.dtype), _windows(source, side)

        def convolve(part: slice, panels: slice) -> None:
            weights, channels = self.weights[panels], slice(panels.start * width, panels.stop * width)
            for chunk in shares(part.stop - part.start, math.ceil((part.stop - part.start) / most)):
                outputs = target.rows[part][chunk, channels]
                sums = allocate((len(weights), math.ceil(len(outputs) / self.group) * self.group, width), np.float32)
                sums.fill(0)
                steps = _list_steps(inputs, windows[part][chunk], members, weights.strides[2])
                _convolve(steps, members, constant(width // LANES), weights, sums)
                side_by_side = sums.transpose(1, 0, 2).reshape(sums.shape[1], -1)
                np.add(side_by_side[: len(outputs), : outputs.shape[1]], self.bias[channels], out=outputs)
                if self.relu:
                    np.maximum(outputs, 0, out=outputs)

        team.run(convolve, team.divide(len(windows), most // 4, len(self.weights)))
        return target


def _windows(source: Maps, side: int) -> np.ndarray:
    """(positions, taps): the row of the source that each tap of the filter meets at each position."""
    numbered = Maps(np.arange(len(source.rows)), source.sizes)
    windows = (np.lib.stride_tricks.sliding_window_view(one, (side, side, 1)) for one in numbered)
    return np.concatenate([one.reshape(-1, side**2) for one in windows])


def _as_bits(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In the weights' precision, as unsigned integers."""
    if rows.dtype != dtype:
        rows, given = allocate(rows.shape, dtype), rows
        _convert(given, rows)
    return rows.view(f"u{dtype.itemsize}")


@compiled
def _convert(source: np.ndarray, target: np.ndarray) -> None:
    for start in range(0, source.size, LANES):
        _convert_vector(source, target, start)


@vectorised
def _convert_vector(source: Array, target: Array, start: Integer) -> None:
    vector = format_of(source).load(source + start * source.dtype.itemsize)
    format_of(target).store(target + start * target.dtype.itemsize, vector)


@compiled
def _list_steps(inputs: np.ndarray, windows: np.ndarray, members: Constant, stride: int) -> _Steps:
    """The work for each tap, block and group in turn, in steps of one lane's worth of inputs.

    Returns where each one's steps start, the offsets of the steps' rows of weights, and their values at each position.
    """
    pair, depth = 4 // inputs.itemsize, inputs.shape[1]
    groups, blocks = -(-len(windows) // len(members)), -(-depth // DEPTH)
    starts = np.zeros(windows.shape[1] * blocks * groups + 1, np.int64)
    most = windows.shape[1] * groups * depth // pair + _ROW_LEAD  # memory that is never touched costs nothing
    offsets, values = np.empty((most, pair), np.int32), np.empty((most, len(members), pair), inputs.dtype)
    rows, live = np.empty((len(members), DEPTH), inputs.dtype), np.empty(DEPTH + 1, np.int64)
    step, done = 0, 0
    for tap in range(windows.shape[1]):
        for first in range(0, depth, DEPTH):
            length = min(DEPTH, depth - first)
            for group in range(groups):
                for member in range(len(members)):
                    row = inputs[windows[min(group * len(members) + member, len(windows) - 1), tap], first:]
                    for channel in range(length):
                        rows[member, channel] = row[channel]
                count = 0
                for channel in range(length):
                    either = 0
                    for member in range(len(members)):
                        either |= rows[member, channel]
                    live[count] = channel
                    count += either != 0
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
                    _add_rows(members, across, block, offsets[start:], values[start:], count, ahead, pace, place)
                    done += 1


@vectorised
def _add_rows(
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

    def lines(step: Integer) -> list[list[Integer]]:
        """The addresses of a step's weights: for each vector of a row, where it lies in each of the rows."""
        rows = [weights + (offsets + (step * pair + half) * 4).load_int32() for half in range(pair)]
        return [[row + line * LINE for row in rows] for line in range(across // pair)]

    def advance(step: Integer, totals: list[Vector]) -> list[Vector]:
        lists = offsets + (step + _LIST_LEAD) * pair * 4, values + (step + _LIST_LEAD) * group * 4
        (weights + ahead + step * pace).prefetch()
        for address in chain(lists, *lines(step + _ROW_LEAD)):
            address.prefetch(level=1)
        factors = [(values + (step * group + member) * 4).load_repeated() for member in range(group)]
        for line, addresses in enumerate(lines(step)):
            loaded = [address.load() for address in addresses]
            for column, weight in enumerate(numbers.interleave(loaded), line * pair):
                for index, factor in zip(range(column, len(totals), across), factors, strict=True):
                    totals[index] = numbers.multiply_add(totals[index], factor, weight)
        return totals

    places = [sums + index * LINE for index in range(group * across)]
    for place, total in zip(places, count.accumulate([place.load() for place in places], advance), strict=True):
        place.store(total)
