"""A net's convolutions on pictures of one size: several outputs from one pass, and the gradient of the input.

Since the weights need none, the forward pass keeps only a bit for each ReLU and two for each pooling window.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from torch import nn

from vggzoo.engine.cpu.isa import NumberFormat, this_processor
from vggzoo.engine.cpu.layers import Convolving, rectifying
from vggzoo.engine.cpu.ops import Allocator, Scratch, allocate, rescale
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
_NOISE = {"fp32": 1e-5, "int16": 7e-4}
"""More than the share of a pixel's norm by which rounding changes it."""


def can_stream(step: Step, channels: int) -> bool:
    """Whether `CpuTrunk` has this step, in a net whose input has so many channels."""
    if isinstance(step, Convolution):
        return channels <= LANES and bool(span_for(step, (), ()))
    return isinstance(step, nn.ReLU | Pooling) and getattr(step, "divisor_override", None) is None


class CpuTrunk:
    """The steps of a plan, packed. A tap is a `Layer` that reads the output of a step, or with −1 the net's input."""

    def __init__(self, plan: Plan, numbers: NumberFormat, forward_in_fp32: bool = False) -> None:
        self.plan, self.numbers, self.scratch = plan, numbers, _SCRATCH.setdefault("", Scratch(_MOST_KEPT))
        self.units: dict[int, np.ndarray] = {-1: (np.arange(LANES) < len(plan.gain)).astype(np.float32)}
        """By step, what its channels must be multiplied by to give the net's. Those that fill up a panel have 0."""
        self._layers: list[list[Layer]] = []
        self._convolutions: list[Convolving] = []
        self.noise = _NOISE["fp32" if forward_in_fp32 else numbers.name]
        for index, (step, forward, gains, channels) in enumerate(balanced(plan, numbers)):
            self.units[index] = (np.arange(len(gains[1])) < channels) / gains[1].numpy()
            if isinstance(step, Convolution):
                forward = this_processor().fp32 if forward_in_fp32 else forward
                self._convolutions.append(convolving := Convolving(step, plan.steps[:index], gains, forward, numbers))
                relu, pooling = partial(rectifying, True), partial(Pool("max", False).layer, self.noise)
                self._layers.append([convolving, *[relu] * step.relu, *[pooling] * step.pool])
            elif isinstance(step, nn.ReLU):
                self._layers.append([partial(rectifying, False)])
            else:
                pool = kernel_for(step, numbers, None, gains)
                assert isinstance(pool, Pool)
                self._layers.append([partial(pool.layer, self.noise)])

    def prepare_backward(self) -> None:
        """Pack the transposed filters now, and not in each thread that is the first to need them."""
        for convolving in self._convolutions:
            convolving.transposed  # noqa: B018

    def forward(self, stream: Stream, pictures: Sequence[np.ndarray], taps: Iterable[tuple[int, Layer]]) -> "Tape":
        """`pictures` are batches, (n, channels, height, width), whose maps are to lie side by side."""
        plan, height, width = self.plan, *pictures[0].shape[2:]

        def read(stage: Stage, where: Where, _: slice) -> None:
            values, start = stage[where], 0
            values.fill(0)
            for batch in pictures:
                place, start = values[:, start : start + len(batch)], start + len(batch)
                rescale(side_by_side(batch)[where], plan.gain, plan.shift, False, place)

        layers: list[list[Layer]] = [*map(list, self._layers), []]
        for index, tap in taps:
            layers[index].append(tap)
        stream.stages.append(Stage(height, width, LANES, read))
        backwards = [layer(stream) for step in (layers[-1], *layers[:-1]) for layer in step]
        stream.run()
        return Tape(backwards, (stream.last.height, stream.last.width, stream.last.channels), plan.gain)

    def maps(self, x: np.ndarray, outputs: Sequence[np.ndarray], with_backward: bool) -> Callable[..., None]:
        """Fill the plan's `outputs` from `x`. All are (n, channels, height, width), in any layout.

        Returns the backward pass: from a gradient for each output, or None, it fills an array with that of `x`.
        """
        pixels, given = x.shape[2] * x.shape[3], list[np.ndarray | None]()
        groups, tapes = groups_of(len(x), pixels), {}

        def tap(at: int, group: slice, stream: Stream) -> Backward:
            units = self.units[self.plan.outputs[at]][: outputs[at].shape[1]]
            stream.last.visitors.append(_writing(side_by_side(outputs[at][group]), units))

            def add(gradients: Stream) -> None:
                if (gradient := given[at]) is not None:
                    source, gain = side_by_side(gradient[group]), units * BOOST
                    gradients.last.visitors.append(lambda part, to: rescale(source[to], gain, 0 * gain, True, part))

            return add

        def forward(group: slice, team: Team) -> None:
            taps = [(index, partial(tap, at, group)) for at, index in enumerate(self.plan.outputs)]
            with self.scratch.lend() as take:
                stream = Stream(len(x[group]), team, take, allocate, ALL if with_backward else slice(0))
                tapes[group.start] = self.forward(stream, [x[group]], taps)

        def backward(gradients: Sequence[np.ndarray | None], of_x: np.ndarray) -> None:
            def of_group(group: slice, team: Team) -> None:
                with self.scratch.lend() as take:
                    tapes[group.start].backward(of_x[group], team, take)

            given[:] = gradients
            in_groups(of_group, groups, pixels)

        in_groups(forward, groups, pixels)
        return backward


@dataclass(frozen=True)
class Tape:
    """What a forward pass leaves for the backward pass."""

    backwards: Sequence[Backward]
    shape: tuple[int, int, int]
    """The height, width and channels of the last stage."""
    gain: np.ndarray

    def backward(self, gradient: np.ndarray, team: Team, take: Allocator) -> None:
        """Fill `gradient`, (wanted maps, channels, height, width), from what the taps add on the way."""
        stream = Stream(len(gradient), team, take, take)
        stream.stages.append(Stage(*self.shape, lambda stage, where, _: stage[where].fill(0)))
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
    return lambda values, where: rescale(values, gain, 0 * gain, False, target[where])
