"""Runs a net's kernels on the CPU: a thread to a batch of maps, with no barrier and no shared buffer between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from vggzoo.engine.cpu.ops import Maps, rescale
from vggzoo.engine.cpu.winograd import Winograd, in_bands
from vggzoo.parallel import Team, batches, thread_count, workers

# The deeper the layer, the smaller its maps and the larger its weights, so the more maps should share one reading of
# them. After this many poolings, maps are gathered anew into batches of this many pixels.
_BATCH_PIXELS = {0: 2**16, 3: 6000, 5: 1400}
_HUGE_PIXELS = 2**21  # maps that each take hundreds of megabytes go one at a time

Kernel = Callable[[Maps, Team], Maps]
"""One that halves its maps has a true `pool`."""
_Item = list[np.ndarray]
"""One view's outputs so far and, while there are kernels to come, their input."""


@dataclass(frozen=True)
class CpuBackend:
    gain: np.ndarray
    shift: np.ndarray
    kernels: Sequence[Kernel]
    units: Sequence[np.ndarray]
    """For each kernel, what its channels must be multiplied by to give the net's. Any further ones fill up a panel."""
    outputs: Sequence[int]
    """The kernels whose maps are wanted."""

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[list[np.ndarray]]:
        items: Iterator[_Item] = ([one] for view in views for one in (view, view[:, ::-1])[: 1 + flip])
        threads = thread_count()
        with workers(threads) as pool:
            for stage, batch_pixels in self._stages():
                work = partial(self._run_stage, stage, pooled)
                jobs = batches(items, _pixels, batch_pixels)
                items = chain.from_iterable(Team(pool, threads).share_out(work, jobs, _is_huge))
            for flips in zip(*[items] * (1 + flip), strict=True):
                yield list(map(np.stack, zip(*flips, strict=True)))

    def _stages(self) -> Iterator[tuple[range, int]]:
        """Runs of kernels that take the same batches, with the size of those."""
        after_poolings = [0, *(at for at, kernel in enumerate(self.kernels, 1) if getattr(kernel, "pool", False))]
        starts = [start for depth, start in enumerate(after_poolings) if depth in _BATCH_PIXELS]
        stages = zip(map(range, starts, [*starts[1:], len(self.kernels)]), _BATCH_PIXELS.values(), strict=False)
        return (stage for stage in stages if stage[0])

    def _run_stage(self, stage: range, pooled: bool, batch: list[_Item], team: Team) -> list[_Item]:
        gather = Maps.join if stage.start else self._normalise
        maps = gather([item.pop() for item in batch])  # the items let go of their copies
        block: list[Winograd] = []
        for index in stage:
            if isinstance(kernel := self.kernels[index], Winograd):
                block.append(kernel)
                goes_on = index + 1 in stage and isinstance(self.kernels[index + 1], Winograd)
                if goes_on and not (kernel.pool or index in self.outputs):
                    continue
            maps, block = in_bands(block, maps, team) if block else kernel(maps, team), []
            if index in self.outputs:
                for item, one in zip(batch, maps, strict=True):
                    output = one.mean(axis=0).mean(axis=0) if pooled else one  # one long sum would lose digits
                    item.append(output[..., : len(self.units[index])] * self.units[index])
        if stage.stop == len(self.kernels):
            return batch
        return [[*item, one] for item, one in zip(batch, maps, strict=True)]

    def _normalise(self, views: Sequence[np.ndarray]) -> Maps:
        maps = Maps.empty(np.array([view.shape[:2] for view in views]), len(self.gain))
        for place, view in zip(maps, views, strict=True):
            rescale(view[:, None], self.gain, self.shift, place[:, None])
        return maps


def _pixels(item: _Item) -> int:
    return item[-1].shape[0] * item[-1].shape[1]


def _is_huge(batch: list[_Item]) -> bool:
    return _pixels(batch[0]) > _HUGE_PIXELS
