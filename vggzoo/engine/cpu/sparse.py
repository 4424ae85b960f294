"""An unpadded convolution that skips its input's zeros: the fc layers, run densely.

After ReLU, about six in seven of fc6's inputs are zero, and neighbouring positions have much the same ones. So
positions go in groups, and each input that any of a group has adds one row of weights to the group's outputs.
"""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.maps import Maps, allocate, as_float32
from vggzoo.engine.cpu.vectors import HAS_AVX512, LANES, LINE, Array, Integer, Vector, vectorised
from vggzoo.engine.streams import Team, shares

GROUP, WIDTH = (3, 128) if HAS_AVX512 else (2, 48)
"""The positions that share each weight that is loaded, and their output channels whose sums fill the registers."""
DEPTH = 256
"""Input channels in a block of weights, which stays in the cache while every group uses it."""
_MOST_POSITIONS = 256 * GROUP  # so that a panel's sums stay in the cache too
_ROW_LEAD, _LIST_LEAD = 12, 128  # how many steps early the weights, and the list of steps itself, are asked for


@dataclass(frozen=True)
class Sparse:
    weights: np.ndarray
    """(panels, taps, inputs, WIDTH)"""
    bias: np.ndarray
    relu: bool
    pool: bool = False

    def __call__(self, source: Maps, team: Team) -> Maps:
        side = math.isqrt(self.weights.shape[1])
        target = Maps.empty(source.sizes - (side - 1), len(self.bias), np.float32)
        inputs, windows = _as_bits(source.rows, self.weights.dtype), _windows(source, side)

        def convolve(part: slice, panels: slice) -> None:
            weights, channels = self.weights[panels], slice(panels.start * WIDTH, panels.stop * WIDTH)
            for chunk in shares(part.stop - part.start, math.ceil((part.stop - part.start) / _MOST_POSITIONS)):
                outputs = target.rows[part][chunk, channels]
                sums = allocate((len(weights), math.ceil(len(outputs) / GROUP) * GROUP, WIDTH), np.float32)
                sums.fill(0)
                _convolve(*_list_steps(inputs, windows[part][chunk], weights.strides[2]), weights, sums)
                side_by_side = sums.transpose(1, 0, 2).reshape(sums.shape[1], -1)
                np.add(side_by_side[: len(outputs), : outputs.shape[1]], self.bias[channels], out=outputs)
                if self.relu:
                    np.maximum(outputs, 0, out=outputs)

        team.run(convolve, team.divide(len(windows), _MOST_POSITIONS // 4, len(self.weights)))
        return target


def _windows(source: Maps, side: int) -> np.ndarray:
    """(positions, taps): the row of the source that each tap of the filter meets at each position."""
    numbered = Maps(np.arange(len(source.rows)), source.sizes)
    windows = (np.lib.stride_tricks.sliding_window_view(one, (side, side, 1)) for one in numbered)
    return np.concatenate([one.reshape(-1, side**2) for one in windows])


def _as_bits(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In the weights' precision, as unsigned integers."""
    if dtype == np.float32:
        return as_float32(rows).view(np.uint32)
    if rows.dtype == np.uint16:
        return rows
    rounded = allocate(rows.shape, np.uint16)
    _round(rows, rounded)
    return rounded


@compiled
def _round(source: np.ndarray, target: np.ndarray) -> None:
    for start in range(0, source.size, LANES):
        _round_vector(source, target, start)


@vectorised
def _round_vector(source: Array, target: Array, start: Integer) -> None:
    (target + start * 2).store((source + start * 4).load(), bf16=True)


@compiled
def _list_steps(inputs: np.ndarray, windows: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The work for each tap, block and group in turn, as steps of one input in fp32 and of two in bf16.

    Returns where each one's steps start, the offsets of the steps' rows of weights, and their values at each position.
    """
    pair, depth = 4 // inputs.itemsize, inputs.shape[1]
    groups, blocks = -(-len(windows) // GROUP), -(-depth // DEPTH)
    starts = np.zeros(windows.shape[1] * blocks * groups + 1, np.int64)
    most = windows.shape[1] * groups * depth // pair + _ROW_LEAD  # memory that is never touched costs nothing
    offsets, values = np.empty((most, pair), np.int32), np.empty((most, GROUP, pair), inputs.dtype)
    rows, live = np.empty((GROUP, DEPTH), inputs.dtype), np.empty(DEPTH + 1, np.int64)
    step, done = 0, 0
    for tap in range(windows.shape[1]):
        for first in range(0, depth, DEPTH):
            length = min(DEPTH, depth - first)
            for group in range(groups):
                for member in range(GROUP):
                    row = inputs[windows[min(group * GROUP + member, len(windows) - 1), tap], first:]
                    for channel in range(length):
                        rows[member, channel] = row[channel]
                count = 0
                for channel in range(length):
                    either = 0
                    for member in range(GROUP):
                        either |= rows[member, channel]
                    live[count] = channel
                    count += either != 0
                for index in range(0, count, pair):
                    for half in range(pair):
                        channel = live[min(index + half, count - 1)]
                        offsets[step, half] = (first + channel) * stride
                        for member in range(GROUP):
                            values[step, member, half] = rows[member, channel] if index + half < count else 0
                    step += 1
                done += 1
                starts[done] = step
    return starts, offsets, values


@compiled
def _convolve(
    starts: np.ndarray, offsets: np.ndarray, values: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    groups, depth = sums.shape[1] // GROUP, weights.shape[2]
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
                    place = sums[panel, group * GROUP]
                    _add_rows(weights[panel, tap], offsets[start:], values[start:], count, ahead, pace, place)
                    done += 1


@vectorised
def _add_rows(
    weights: Array, offsets: Array, values: Array, count: Integer, ahead: Integer, pace: Integer, sums: Array
) -> None:
    """Add `count` steps to a group's sums, while the weights that lie `ahead` are fetched, `pace` bytes a step."""
    pair, across = 4 // weights.itemsize, WIDTH // LANES

    def lines(step: Integer) -> list[list[Integer]]:
        """The addresses of a step's weights: for each vector of a row, where it lies in each of the rows."""
        rows = [weights + (offsets + (step * pair + half) * 4).load_int32() for half in range(pair)]
        return [[row + line * LINE for row in rows] for line in range(across // pair)]

    def advance(step: Integer, totals: list[Vector]) -> list[Vector]:
        lists = offsets + (step + _LIST_LEAD) * pair * 4, values + (step + _LIST_LEAD) * GROUP * 4
        (weights + ahead + step * pace).prefetch()
        for address in chain(lists, *lines(step + _ROW_LEAD)):
            address.prefetch(level=1)
        factors = [(values + (step * GROUP + member) * 4).load_repeated() for member in range(GROUP)]
        for line, addresses in enumerate(lines(step)):
            loaded = [address.load() for address in addresses]
            for column, weight in enumerate(Vector.interleave(*loaded) if weights.bf16 else loaded, line * pair):
                for index, factor in zip(range(column, len(totals), across), factors, strict=True):
                    totals[index] = totals[index].plus_product(factor, weight, weights.bf16)
        return totals

    places = [sums + index * LINE for index in range(GROUP * across)]
    for place, total in zip(places, count.accumulate([place.load() for place in places], advance), strict=True):
        place.store(total)
