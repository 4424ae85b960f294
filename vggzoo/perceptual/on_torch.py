"""The terms' sums through torch, on whole maps: for GPUs, and for bf16 on a CPU that has no int16 or has AMX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from vggzoo.devices import full_fp32, fused_on_gpu
from vggzoo.engine.plan import Plan
from vggzoo.engine.torch_trunk import TorchTrunk
from vggzoo.parallel import shares
from vggzoo.perceptual.terms import BackwardPass, Pair, Read, Region, Tap, Term

R = TypeVar("R")

_GROUP_PIXELS = 2**20


class OnTorch:
    def __init__(self, plan: Plan, taps: Sequence[Tap], device: torch.device, precision: str) -> None:
        self.trunk, self.taps = TorchTrunk(plan, device, precision), taps
        self.precision, self._steps = self.trunk.precision, {tap.step for tap in taps}
        self._exactly = full_fp32 if precision == "fp32" else nullcontext
        self.window = (2176, 2176) if device.type == "cuda" else (768, 768)
        """The most rows and columns to read at once."""

    def maps(self, pictures: Tensor) -> dict[int, Tensor]:
        with self._exactly():
            return self.trunk.forward(pictures, self._steps, with_backward=False)[0]

    def in_groups(self, work: Callable[[slice, Read], R], pair: Pair) -> list[R]:
        with self._exactly():
            count = -(-pair.x[:, 0].numel() // _GROUP_PIXELS)
            return [work(group, self._read) for group in shares(len(pair.x), count)]

    @contextmanager
    def _read(self, pair: Pair, regions: Sequence[Region]) -> Iterator[tuple[list[Tensor], BackwardPass]]:
        passes = [self.trunk.forward(one, self._steps, pair.wanted[side]) for side, one in enumerate(pair.pictures)]
        sides = [
            [maps[tap.step][..., *region] for maps, _ in passes] + pair.features[at : at + 1]
            for at, (tap, region) in enumerate(zip(self.taps, regions, strict=True))
        ]

        def backward(slopes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
            def add_taps(side: int, step: int, gradient: Tensor | None) -> Tensor:
                for tap, both, slope in zip(self.taps, sides, slopes, strict=True):
                    if tap.step == step:
                        dtype = self.trunk.gradients if gradient is None else gradient.dtype
                        gradient = _plus_gradient(tap.term, dtype, gradient, both[side], both[1 - side], slope[side])
                assert gradient is not None
                return gradient

            return [self.trunk.backward(passes[at][1], partial(add_taps, at)) for at in (0, 1) if pair.wanted[at]]

        yield [_sums(tap.term, pair.y is None, *both) for tap, both in zip(self.taps, sides, strict=True)], backward


@fused_on_gpu
def _sums(term: Term, is_fixed: bool, x: Tensor, y: Tensor) -> Tensor:
    return term.sums(x.float(), y if is_fixed else term.features(y.float()))


@fused_on_gpu
def _plus_gradient(
    term: Term, dtype: torch.dtype, later: Tensor | None, own: Tensor, other: Tensor, slope: Tensor
) -> Tensor:
    gradient = term.gradient(own.float(), other.float(), slope)
    return (gradient if later is None else gradient + later).to(dtype)
