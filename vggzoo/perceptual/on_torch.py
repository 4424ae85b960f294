"""The terms' sums through torch, on whole maps: for GPUs, and for nets that the CPU's kernels cannot stream."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from vggzoo.devices import full_fp32, fused_on_gpu
from vggzoo.engine.plan import Plan
from vggzoo.engine.torch_trunk import TorchTrunk
from vggzoo.parallel import shares
from vggzoo.perceptual.terms import Pair, Read, Region, Tap, Term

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

    def _read(
        self, pair: Pair, regions: Sequence[Region]
    ) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], list[Tensor]]]:
        passes = [self.trunk.forward(one, self._steps, pair.wanted[side]) for side, one in enumerate(pair.pictures)]

        def both(at: int) -> list[Tensor]:
            return [maps[self.taps[at].step][..., *regions[at]] for maps, _ in passes] + pair.features[at : at + 1]

        def backward(slopes: Sequence[Tensor]) -> list[Tensor]:
            def of_side(side: int) -> Tensor:
                def add_taps(step: int, gradient: Tensor | None) -> Tensor:
                    for at, tap in enumerate(self.taps):
                        if tap.step == step:
                            settings = tap.term, bool(pair.features), side, self.trunk.gradients
                            gradient = _plus_gradient(*settings, gradient, slopes[at], *both(at))
                    assert gradient is not None
                    return gradient

                return self.trunk.backward(passes[side][1], add_taps)

            return [of_side(side) for side in (0, 1) if pair.wanted[side]]

        return [_fused_sums(tap.term, bool(pair.features), *both(at)) for at, tap in enumerate(self.taps)], backward


def _sums(term: Term, is_fixed: bool, x: Tensor, y: Tensor) -> Tensor:
    return term.sums(x.float(), y.float() if is_fixed else term.features(y.float()))


_fused_sums = fused_on_gpu(_sums)


@fused_on_gpu
def _plus_gradient(
    term: Term, is_fixed: bool, side: int, dtype: torch.dtype, later: Tensor | None, slope: Tensor, x: Tensor, y: Tensor
) -> Tensor:
    """What `later` steps have given, and this term's gradient for x or for y."""

    def total(own: Tensor) -> Tensor:
        return term.total(_sums(term, is_fixed, *((x, own) if side else (own, y))))

    [gradient] = torch.func.vjp(total, (y if side else x).float())[1](slope)
    return gradient.to(dtype) if later is None else (gradient + later).to(later.dtype)
