"""A net's convolutions on pictures of one size: several outputs from one pass, and the gradient of the input.

Since the weights need none, the forward pass keeps only a bit for each ReLU and two for each pooling window.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from torch import nn

from vggzoo.engine.cpu.isa import NumberFormat
from vggzoo.engine.cpu.layers import Convolving, rectifying
from vggzoo.engine.cpu.memory import Allocator, Scratch, allocate
from vggzoo.engine.cpu.ops import rescale
from vggzoo.engine.cpu.pack import balanced, kernel_for, span_for
from vggzoo.engine.cpu.pooling import Pool
from vggzoo.engine.cpu.simd import LANES
from vggzoo.engine.cpu.stream import ALL, Backward, Layer, Stage, Stream, Visitor, Where
from vggzoo.engine.plan import Convolution, Plan, Pooling, Step
from vggzoo.parallel import Team, shares, thread_count, workers

R = TypeVar("R")

BOOST = np.float32(2**24)
"""Gradients travel multiplied by this. A mean over a large map leaves them so small that their squares would vanish."""
_GROUP_PIXELS = 2**19  # maps that go together share each reading of the weights
_HUGE_PIXELS = 2**20  # with more, a group's memory is too much for each thread to have one
_MOST_KEPT = 2**30
_SCRATCH = WeakValueDictionary[str, Scratch]()  # one for all trunks, which goes with the last
FP32_BLOCKS_FOR_A_GRADIENT = 2
"""In a smooth picture, their pooling windows' pixels differ by less than int16's rounding, which would pick winners."""


def can_stream(step: Step, channels: int) -> bool:
    """Whether `CpuTrunk` has this step, in a net whose input has so many channels."""
    if isinstance(step, Convolution):
        return channels <= LANES and bool(span_for(step, (), ()))
    return isinstance(step, nn.ReLU | Pooling) and getattr(step, "divisor_override", None) is None


class CpuTrunk:
    """The steps of a plan, packed. A tap is a `Layer` that reads the output of a step, or with −1 the net's input."""

    def __init__(self, plan: Plan, numbers: NumberFormat) -> None:
        self.plan, self.numbers, self.scratch = plan, numbers, _SCRATCH.setdefault("", Scratch(_MOST_KEPT))
        self.units: dict[int, np.ndarray] = {-1: (np.arange(LANES) < len(plan.gain)).astype(np.float32)}
        """By step, what its channels must be multiplied by to give the net's. Those that fill up a panel have 0."""
        self._layers: list[list[Layer]] = []
        self._convolutions: list[Convolving] = []
        for index, (step, forward, gains, channels) in enumerate(balanced(plan, numbers)):
            self.units[index] = (np.arange(len(gains[1])) < channels) / gains[1].numpy()
            if isinstance(step, Convolution):
                self._convolutions.append(convolving := Convolving(step, plan.steps[:index], gains, forward, numbers))
                relu, pooling = partial(rectifying, True), Pool("max", False).layer
                self._layers.append([convolving, *[relu] * step.relu, *[pooling] * step.pool])
            elif isinstance(step, nn.ReLU):
                self._layers.append([partial(rectifying, False)])
            else:
                pool = kernel_for(step, numbers, None, gains)
                assert isinstance(pool, Pool)
                self._layers.append([pool.layer])

    def prepare(self, fp32_blocks: int, backward: bool) -> None:
        """Pack the filters for such a pass now, and not in each thread that is the first to need them."""
        for convolving in self._convolutions:
            convolving.kernel(fp32_blocks)
            if backward:
                convolving.transposed  # noqa: B018

    def forward(self, stream: Stream, pictures: Sequence[np.ndarray], taps: Iterable[tuple[int, Layer]]) -> "Tape":
        """`pictures` are batches, (n, channels, height, width), whose maps are to lie side by side."""
        plan, height, width = self.plan, *pictures[0].shape[2:]

        def read(stage: Stage, where: Where, _: slice) -> None:
            values, start = stage[where], 0
            values.fill(0)
            for batch in pictures:
                place, start = values[:, start : start + len(batch)], start + len(batch)
                rescale(side_by_side(batch)[where], plan.gain, plan.shift, place)

        layers: list[list[Layer]] = [*map(list, self._layers), []]
        for index, tap in taps:
            layers[index].append(tap)
        stream.stages.append(Stage(height, width, LANES, read))
        backwards = [layer(stream) for step in (layers[-1], *layers[:-1]) for layer in step]
        stream.run()
        return Tape(backwards, stream.last.shape, plan.gain)

    def maps(
        self, x: np.ndarray, outputs: Sequence[np.ndarray], fp32_blocks: int, backward: bool
    ) -> list["BackwardPart"]:
        """Fill the plan's `outputs` from `x`. All are (n, channels, height, width), in any layout.

        Returns the backward pass in parts: from each output to the one before it, and from the first to `x`.
        """
        self.prepare(fp32_blocks, backward)
        pixels, steps = x.shape[2] * x.shape[3], self.plan.outputs
        units = [self.units[step][: one.shape[1]] for step, one in zip(steps, outputs, strict=True)]

        def forward(group: slice, team: Team) -> list[Tape]:
            shapes = []

            def tap(at: int, stream: Stream) -> Backward:
                stream.last.visitors.append(_writing(side_by_side(outputs[at][group]), units[at]))
                shapes.append(stream.last.shape)
                return _cut

            with self.scratch.lend() as take:
                stream = Stream(len(x[group]), team, take, allocate, ALL if backward else slice(0), fp32_blocks)
                whole = self.forward(stream, [x[group]], [(step, partial(tap, at)) for at, step in enumerate(steps)])
            parts = [list(part) for is_cut, part in groupby(whole.backwards, lambda one: one is _cut) if not is_cut]
            return list(map(Tape, parts, shapes, [self.plan.gain, *(1 / one for one in units)]))

        groups = groups_of(len(x), pixels)
        tapes = zip(*in_groups(forward, groups, pixels), strict=True)
        return [partial(self._back, groups, pixels, *each) for each in zip(tapes, units, strict=True)]

    def _back(
        self,
        groups: list[slice],
        pixels: int,
        tapes: Sequence["Tape"],
        units: np.ndarray,
        given: np.ndarray,
        wanted: np.ndarray,
    ) -> None:
        def of_group(group: slice, team: Team) -> None:
            def start(values: np.ndarray, where: Where) -> None:
                rescale(side_by_side(given[group])[where], units * BOOST, 0 * units, values)

            with self.scratch.lend() as take:
                tapes[groups.index(group)].backward(wanted[group], team, take, [start])

        in_groups(of_group, groups, pixels)


BackwardPart = Callable[[np.ndarray, np.ndarray], None]
"""From the gradient of one batch of maps, it fills that of an earlier one."""


def _cut(_: Stream) -> None:
    """Marks an output's place on a tape."""


@dataclass(frozen=True)
class Tape:
    """What a forward pass leaves for the backward pass."""

    backwards: Sequence[Backward]
    shape: tuple[int, int, int]
    """The height, width and channels of the last stage."""
    gain: np.ndarray
    """What the first stage's channels were multiplied by."""

    def backward(self, gradient: np.ndarray, team: Team, take: Allocator, starts: Sequence[Visitor] = ()) -> None:
        """Fill `gradient`, (wanted maps, channels, height, width), from what the `starts` and the taps add."""
        stream = Stream(len(gradient), team, take, take)
        stream.stages.append(Stage(*self.shape, lambda stage, where, _: stage[where].fill(0), visitors=[*starts]))
        for backward in reversed(self.backwards):
            backward(stream)
        stream.last.visitors.append(_writing(side_by_side(gradient), self.gain / BOOST))
        stream.run()


def groups_of(count: int, pixels: int) -> list[slice]:
    """Of items with so many pixels each. If there are enough, every thread gets as many groups."""
    threads = thread_count()
    return shares(count, threads * math.ceil(count / threads / max(1, _GROUP_PIXELS // pixels)))


def in_groups(work: Callable[[slice, Team], R], groups: Sequence[slice], pixels: int) -> list[R]:
    with workers(threads := thread_count()) as pool:
        return list(Team(pool, threads).share_out(work, groups, lambda _: pixels > _HUGE_PIXELS))


def side_by_side(batch: np.ndarray) -> np.ndarray:
    """From torch's order of axes to a stream's."""
    return batch.transpose(2, 0, 3, 1)


def _writing(target: np.ndarray, gain: np.ndarray) -> Visitor:
    return lambda values, where: rescale(values, gain, 0 * gain, target[where])
