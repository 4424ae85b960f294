"""Runs a net's steps on the CPU: a thread to a batch of maps, with no barrier and no shared buffer between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import torch

from vggzoo.engine.cpu.maps import Maps, as_float32, as_tensor
from vggzoo.engine.cpu.sparse import Sparse
from vggzoo.engine.cpu.vectors import PANEL
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.plan import Convolution, Plan, Step, Stretch, pools
from vggzoo.engine.streams import batches, run_ahead, workers

Kernel = Callable[[Maps], Maps]

# The deeper the layer, the smaller its maps and the larger its weights, so the more maps should share one reading of
# them. After this many poolings, maps are gathered anew into batches of this many pixels.
_BATCH_PIXELS = {0: 2**16, 3: 6000, 5: 1400}


@dataclass
class _Stage:
    batch_pixels: int
    kernels: list[Kernel] = field(default_factory=list)


class CpuBackend:
    def __init__(self, plan: Plan, dtype: torch.dtype) -> None:
        self.plan = plan
        self.stages = [_Stage(_BATCH_PIXELS[0])]
        channels, depth = len(plan.gain), 0
        for step in plan.steps:
            if isinstance(step, Convolution):
                step = step.padded(channels, -(-len(step.bias) // PANEL) * PANEL)
                channels = len(step.bias)
            self.stages[-1].kernels.append(_kernel(step, dtype))
            depth += pools(step)
            if pools(step) and depth in _BATCH_PIXELS:
                self.stages.append(_Stage(_BATCH_PIXELS[depth]))

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[np.ndarray]:
        threads = torch.get_num_threads()
        stages = [stage for stage in self.stages if stage.kernels]
        maps: Iterator[np.ndarray] = (one for view in views for one in (view, view[:, ::-1])[: 1 + flip])
        with workers(threads) as pool:
            for stage in stages:
                work = partial(self._run_stage, stage, pooled and stage is stages[-1])
                gathered = batches(maps, lambda one: one.shape[0] * one.shape[1], stage.batch_pixels)
                maps = chain.from_iterable(run_ahead(pool, work, gathered, ahead=2 * threads))
            for group in zip(*[maps] * (1 + flip), strict=True):
                yield as_float32(np.stack(group))[..., : self.plan.channels]

    def _run_stage(self, stage: _Stage, pooled: bool, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        maps = self._normalise(batch) if stage is self.stages[0] else Maps.join(batch)
        for kernel in stage.kernels:
            maps = kernel(maps)
        return [_mean(one) if pooled else one for one in maps]

    def _normalise(self, views: Sequence[np.ndarray]) -> Maps:
        maps = Maps.empty(np.array([view.shape[:2] for view in views]), len(self.plan.gain), np.float32)
        for place, view in zip(maps, views, strict=True):
            for channel, (gain, shift) in enumerate(zip(self.plan.gain, self.plan.shift, strict=True)):
                place[..., channel] = view[..., channel] * gain + shift
        return maps


def _mean(one: np.ndarray) -> np.ndarray:
    """An axis at a time: one running sum over a million positions would lose digits."""
    return as_float32(one).mean(axis=0).mean(axis=0)


def _kernel(step: Step, dtype: torch.dtype) -> Kernel:
    if isinstance(step, Stretch):
        return lambda maps: maps if maps.sizes.min() >= step.side else _through_torch(step, maps)
    if isinstance(step, Convolution) and (step.side, step.padding) == (3, 1):
        return Winograd(step, dtype)
    if isinstance(step, Convolution) and not step.padding:
        return Sparse(step, dtype)
    return partial(_through_torch, step)


def _through_torch(step: Step, maps: Maps) -> Maps:
    """For the rare steps that have no kernel here: LRN, 5×5 filters, pooling that is not fused."""
    results = (step(as_tensor(one).float().permute(2, 0, 1)[None]) for one in maps)
    return Maps.join([result[0].permute(1, 2, 0).numpy() for result in results])
