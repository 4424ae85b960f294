"""A net and its terms, as a function of two batches: on the backend that suits their device, and under autograd.

A pair's distance is one number, so its gradient is computed with it, while the maps are at hand. All that then waits
for the backward pass is as large as the pictures.
"""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import add
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from vggzoo.engine.autograd import is_transformed, plain_gradients
from vggzoo.engine.build import check_precision
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.cpu.trunk import can_stream
from vggzoo.engine.plan import Convolution, Plan, lengths_after, pools, stride
from vggzoo.parallel import shares
from vggzoo.perceptual.on_cpu import OnCpu
from vggzoo.perceptual.on_torch import OnTorch
from vggzoo.perceptual.terms import Local, Pair, Read, Region, Tap, Term

_BY_KEY = WeakValueDictionary[str, "Measure"]()
"""An operator of torch's takes only tensors and plain values."""


class Measure:
    def __init__(self, plan: Plan, taps: Sequence[Tap], precision: str) -> None:
        check_precision(precision)
        self.plan, self.taps, self.precision = plan, taps, precision
        self.has_backends = all(can_stream(step, len(plan.gain)) for step in plan.steps)
        """Not with fc layers, LRN, or another activation than ReLU."""
        self._scaling = torch.from_numpy(np.stack([plan.gain, plan.shift]))[..., None, None]
        self._backends: dict[torch.device, OnCpu | OnTorch] = {}
        self._key = uuid.uuid4().hex
        _BY_KEY[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Measure, (self.plan, self.taps, self.precision)

    def __deepcopy__(self, _: object) -> Self:
        return self  # it never changes

    def backend(self, device: torch.device) -> OnCpu | OnTorch:
        if device not in self._backends:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
                if device.type == "cpu" and (numbers := this_processor().formats.get(self.precision)):
                    self._backends[device] = OnCpu(self.plan, self.taps, numbers)
                else:
                    self._backends[device] = OnTorch(self.plan, self._taps_on(device), device, self.precision)
        return self._backends[device]

    def _taps_on(self, device: torch.device) -> list[Tap]:
        return [replace(tap, term=tap.term.to(device)) for tap in self.taps]

    def __call__(self, x: Tensor, y: Tensor | None, features: list[Tensor]) -> Tensor:
        """(n,), from a batch and either another or its `features`."""
        pictures = [x] if y is None else [x, y]
        if not self.has_backends or is_transformed(*pictures):
            return self.plain(x, y, *features)
        of_x, of_y = (one is not None and one.requires_grad and torch.is_grad_enabled() for one in (x, y))
        if of_x or of_y:  # they are saved for a second derivative, and the caller may change them, as with `lpips`
            x, y = x.clone(), y if y is None else y.clone()
        return _distances(self._key, x, y, of_x, of_y, features)[0]

    def plain(self, x: Tensor, y: Tensor | None, *features: Tensor) -> Tensor:
        """The same by torch's own operations, in fp32, with all that autograd keeps."""
        terms = [tap.term for tap in self._taps_on(x.device)]
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            targets = features if y is None else self._features(self._plain_maps(y))
            maps = self._plain_maps(x)
            each = zip(terms, self.taps, targets, strict=True)
            totals = [term.total(term.sums(maps[tap.step], target)) for term, tap, target in each]
            return self._distance(terms, x.shape, totals)

    def _plain_maps(self, pictures: Tensor) -> dict[int, Tensor]:
        maps = {-1: (x := self._net_input(pictures))}
        for index, step in enumerate(self.plan.steps):
            if isinstance(step, Convolution):  # cuDNN's kernel with the ReLU can be neither differentiated nor traced
                x = replace(step, relu=False).to(x.device, torch.float32)(x)
                x = x.relu() if step.relu else x
            else:
                x = step(x)
            maps |= {index: x} if index in self.plan.outputs else {}
        return maps

    def _net_input(self, pictures: Tensor) -> Tensor:
        gain, shift = self._scaling.to(pictures.device)
        return pictures * gain + shift

    def _features(self, maps: dict[int, Tensor]) -> list[Tensor]:
        return [tap.term.features(maps[tap.step].float()) for tap in self.taps]

    @torch.compiler.disable
    @torch.inference_mode(False)
    @torch.no_grad()
    def features(self, y: Tensor) -> list[Tensor]:
        """What each term needs of a fixed target."""
        with torch.autocast(y.device.type, enabled=False):
            maps = self.backend(y.device).maps(y) if self.has_backends else self._plain_maps(y)
            return self._features({-1: self._net_input(y)} | maps)

    @torch.compiler.disable
    @torch.no_grad()
    def heat_maps(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Of each term that is a mean over positions: its values at those, (n, height, width)."""
        backend, pair = self.backend(x.device), Pair(x.detach(), y.detach())
        local = {at: tap.term for at, tap in enumerate(self.taps) if isinstance(tap.term, Local)}
        sizes = self._sizes(x.shape)
        maps = {at: torch.empty(len(x), *sizes[at], dtype=torch.float32, device=x.device) for at in local}

        def fill(group: slice, read: Read) -> None:
            for places, sums in self._by_window(read, pair[group], backend.window):
                for at, one in maps.items():
                    one.data[group, *places[at]] = sums[at]

        with torch.autocast(x.device.type, enabled=False):
            backend.in_groups(fill, pair)
        return [maps[at].mul_(term.weight) for at, term in local.items()]

    def with_gradients(self, pair: Pair) -> list[Tensor]:
        """The distances and, for each side that is wanted, the gradient of their sum."""
        backend = self.backend(pair.x.device)
        terms, sizes = [tap.term for tap in backend.taps], self._sizes(pair.x.shape)

        def totals_of(sums: Sequence[Tensor]) -> list[Tensor]:
            return [term.total(one) for term, one in zip(terms, sums, strict=True)]

        def of_group(group: slice, read: Read) -> list[Tensor]:
            if not (any(pair.wanted) or pair.features):
                parts = [totals_of(sums) for _, sums in self._by_window(read, pair[group], backend.window)]
                return [self._distance(terms, pair.x.shape, [reduce(add, each) for each in zip(*parts, strict=True)])]
            whole = [(slice(0, height), slice(0, width)) for height, width in sizes]
            with read(pair[group], whole) as (sums, backward):
                distances = self._distance(terms, pair.x.shape, totals := totals_of(sums))
                if not any(pair.wanted):
                    return [distances]
                each = zip(terms, totals, sizes, strict=True)
                return [distances, *backward([term.slopes(total, math.prod(size)) for term, total, size in each])]

        with torch.autocast(pair.x.device.type, enabled=False):
            return [torch.cat(each) for each in zip(*backend.in_groups(of_group, pair), strict=True)]

    def _sizes(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """Of each term's maps, for a batch of that shape."""
        heights, widths = (lengths_after(self.plan.steps, side) for side in shape[2:])
        return [(heights[tap.step], widths[tap.step]) for tap in self.taps]

    def _distance(self, terms: Sequence[Term], shape: Sequence[int], totals: Sequence[Tensor]) -> Tensor:
        each = zip(terms, totals, self._sizes(shape), strict=True)
        return reduce(add, [term.distance(total, height * width) for term, total, (height, width) in each])

    def _by_window(self, read: Read, pair: Pair, most: Sequence[int]) -> Iterator[tuple[list[Region], list[Tensor]]]:
        """The sums of a picture that may be too large to read at once, and which positions of each map they are for.

        A window is read with margins that hold all that its positions see, so it gives what the whole picture would.
        """
        for (rows, *down), (columns, *across) in product(*map(self._cuts, pair.x.shape[2:], most)):
            places, regions = (list(zip(*both, strict=True)) for both in zip(down, across, strict=True))
            x, y = (one[..., rows, columns] for one in pair.pictures)
            with read(Pair(x, y), regions) as (sums, backward):
                del backward  # which holds the window's maps
            yield places, sums

    def _cuts(self, length: int, most: int) -> Iterator[tuple[slice, list[slice], list[slice]]]:
        """Along one axis: the pixels to read, and the positions that count in each whole map and in the window's."""
        steps, reach, cell = self.plan.steps, 0, 1
        for step in steps:
            reach, cell = reach + cell * (step.padding if isinstance(step, Convolution) else 0), cell << pools(step)
            reach += cell // 2 * pools(step)
        margin, whole = math.ceil(reach / cell) * cell, lengths_after(steps, length)
        count = 1 if length <= most else math.ceil(length / max(most - 2 * margin, margin))
        for cells in shares(math.ceil(length / cell), count):
            start, stop = cells.start * cell, cells.stop * cell
            first, places, regions = max(0, start - margin), [], []
            for tap in self.taps:
                size = stride(steps[: tap.step + 1])
                places.append(place := slice(start // size, min(stop // size, whole[tap.step])))
                regions.append(slice(place.start - first // size, place.stop - first // size))
            yield slice(first, stop + margin), places, regions


@torch.library.custom_op("vggzoo::perceptual_distances", mutates_args=())
def _distances(
    key: str, x: Tensor, y: Tensor | None, of_x: bool, of_y: bool, features: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """As one operator, `torch.compile` takes it whole. A gradient that is not wanted is empty."""
    pair = Pair(x.detach(), y if y is None else y.detach(), features, (of_x, of_y))
    distances, *gradients = _BY_KEY[key].with_gradients(pair)
    nan_or_zero = 0 * distances[:, None, None, None]  # a scaler of gradients must see that the loss is not finite
    of_each = [
        (gradients.pop(0) + nan_or_zero).contiguous() if wanted else distances.new_empty(0) for wanted in pair.wanted
    ]
    return distances, of_each[0], of_each[1]


@_distances.register_fake
def _shapes(key: str, x: Tensor, y: Tensor | None, of_x: bool, of_y: bool, features: list[Tensor]) -> tuple:
    shapes = x.shape[:1], x.shape if of_x else (0,), x.shape if of_y else (0,)
    return tuple(x.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    key, x, y, *ctx.wanted, features = inputs
    ctx.measure = _BY_KEY[key]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], x, y, *features)


def _backward(ctx: Any, slope: Tensor, *_: Tensor) -> tuple[Any, ...]:
    of_x, of_y, *inputs = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second derivative
        of_x, of_y = plain_gradients(ctx.measure.plain, inputs, slope)[:2]
    else:
        both = zip((of_x, of_y), ctx.wanted, strict=True)
        of_x, of_y = (one * slope[:, None, None, None] if is_wanted else None for one, is_wanted in both)
    return None, of_x, of_y, None, None, [None] * len(inputs[2:])


_distances.register_autograd(_backward, setup_context=_keep)
