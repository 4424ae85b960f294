"""A net's steps in torch, with a backward pass that keeps masks and not activations: `cpu/trunk.py`, for GPUs."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from vggzoo.devices import choose_dtype, fused_on_gpu
from vggzoo.engine.plan import Convolution, L2Pooling, Plan
from vggzoo.engine.torch_backend import TorchBackend

Tape = list[list[Callable[[Tensor], Tensor]]]
"""For each step, what takes the gradient of its output back to its input, last first."""

_L2_POOLING = L2Pooling()
_HEADROOM = 64  # by which a picture's activations may exceed those of noise


def pool_with_winners(x: Tensor) -> tuple[Tensor, Tensor]:
    """2×2 max pooling of (n, height, width, channels) with even sides, and a byte for the corner that won."""
    a, b, c, d = (x[:, row::2, column::2] for row in (0, 1) for column in (0, 1))
    best = a.maximum(b).maximum(c.maximum(d))
    return best, torch.where(a == best, 0, torch.where(b == best, 1, 3 - (c == best).to(torch.int8)))


def unpool(gradient: Tensor, winners: Tensor) -> Tensor:
    """The gradient of `pool_with_winners`. A winner that is no corner lets nothing through."""
    n, height, width, channels = gradient.shape
    corners = torch.arange(4, device=winners.device, dtype=winners.dtype).view(2, 1, 2, 1)
    spread = torch.where(winners[:, :, None, :, None] == corners, gradient[:, :, None, :, None], 0)
    return spread.reshape(n, 2 * height, 2 * width, channels)


class TorchTrunk:
    """bf16 flips too many of ReLU's masks for a true gradient, and fp16 cannot hold small gradients.

    So on a GPU, "auto" goes forward in fp16, if the net's activations are far from its limit, and back in bf16.
    """

    def __init__(self, plan: Plan, device: torch.device, precision: str) -> None:
        first, *rest = plan.steps
        assert isinstance(first, Convolution)
        # Rounding the picture would cost more than all other rounding. Its remainder goes in the channels to spare.
        self.plan = plan = replace(plan, steps=[replace(first, weight=first.weight.repeat(1, 2, 1, 1)), *rest])
        self.device, self.gradients = device, choose_dtype(precision, device)
        dtype = torch.float32 if precision == "auto" else self.gradients
        self.net = TorchBackend(plan, device, dtype)
        if precision == "auto" and device.type == "cuda" and self._fits_fp16():
            self.net = TorchBackend(plan, device, torch.float16)

    @property
    def precision(self) -> str:
        return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[self.net.dtype]

    def _fits_fp16(self) -> bool:
        noise = torch.rand(1, len(self.plan.gain), 64, 64, generator=torch.Generator().manual_seed(0), device="cpu")
        pixels = (4 * noise.to(self.device) - 2 - self.net.shift[:, None, None]) / self.net.gain[:, None, None]
        maps, _ = self.forward(pixels, range(len(self.plan.steps)), with_backward=False)
        return all(one.abs().max() * _HEADROOM < torch.finfo(torch.float16).max for one in maps.values())

    @cached_property
    def _transposed(self) -> dict[int, Convolution]:
        (first, *rest), widened = self.plan.steps, self.net.steps[0]
        assert isinstance(first, Convolution) and isinstance(widened, Convolution)
        steps = enumerate([first.padded(widened.weight.shape[1], len(first.bias)), *rest])
        return {
            at: one.transposed().to(self.device, self.gradients) for at, one in steps if isinstance(one, Convolution)
        }

    def forward(self, pictures: Tensor, taps: Container[int], with_backward: bool) -> tuple[dict[int, Tensor], Tape]:
        """The outputs of these steps, of which −1 is the net's input, from (n, channels, height, width)."""
        x = torch.addcmul(self.net.shift, pictures.permute(0, 2, 3, 1), self.net.gain)
        maps, tape = {-1: x.permute(0, 3, 1, 2)} if -1 in taps else {}, Tape()
        x = self.net.widened(torch.cat([x, x - x.to(self.net.dtype)], 3))
        for index, step in enumerate(self.net.steps):
            back: list[Callable[[Tensor], Tensor]] = []
            tape.append(back)
            if isinstance(step, L2Pooling):
                back += [partial(_through_l2_pooling, x, x := _l2_pool(x))] * with_backward
            elif not with_backward:
                x = step(x)
            elif isinstance(step, Convolution):
                x = replace(step, pool=False)(x)
                back += [self._transposed[index], *([partial(_masked, x <= 0)] if step.relu else [])]
                x = _max_pool(x, False, back) if step.pool else x
            elif isinstance(step, nn.ReLU):
                back.append(partial(_masked, (x := x.relu()) <= 0))
            elif isinstance(step, nn.MaxPool2d):
                x = _max_pool(x, step.ceil_mode, back)
            else:
                assert isinstance(step, nn.AvgPool2d)
                back.append(partial(_unaverage, x.shape, step.ceil_mode))
                x = step(x)
            if index in taps:
                maps[index] = x
        return maps, tape

    def backward(self, tape: Tape, add_taps: Callable[[int, Tensor | None], Tensor]) -> Tensor:
        """The pictures' gradient. `add_taps` adds what the taps give to the gradient of a step's output, if any."""
        gradient = None
        while tape:
            gradient, back = add_taps(len(tape) - 1, gradient).to(self.gradients), tape.pop()
            while back:
                gradient = back.pop()(gradient)
        assert gradient is not None
        return add_taps(-1, gradient[:, : len(self.plan.gain)].float()) * self.net.gain[:, None, None]


_pool_with_winners, _unpool = fused_on_gpu(pool_with_winners), fused_on_gpu(unpool)


def _masked(is_dead: Tensor, gradient: Tensor) -> Tensor:
    return torch.where(is_dead, 0, gradient)


def _max_pool(x: Tensor, ceil: bool, back: list[Callable[[Tensor], Tensor]]) -> Tensor:
    down, across = (side % 2 if ceil else -(side % 2) for side in x.shape[2:])

    def padded(maps: Tensor, sign: int, value: float) -> Tensor:
        sides = 0, 0, 0, sign * across, 0, sign * down
        return nn.functional.pad(maps, sides, value=value) if any(sides) else maps

    best, winners = _pool_with_winners(padded(x.permute(0, 2, 3, 1), 1, -torch.inf))
    back.append(lambda gradient: padded(_unpool(gradient.permute(0, 2, 3, 1), winners), -1, 0).permute(0, 3, 1, 2))
    return best.permute(0, 3, 1, 2)


def _unaverage(shape: Sequence[int], ceil: bool, gradient: Tensor) -> Tensor:
    like_input = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last)
    return torch.ops.aten.avg_pool2d_backward(gradient, like_input, (2, 2), (2, 2), (0, 0), ceil, True, None)


@fused_on_gpu
def _l2_pool(x: Tensor) -> Tensor:
    return _L2_POOLING(x)


@fused_on_gpu
def _through_l2_pooling(x: Tensor, roots: Tensor, gradient: Tensor) -> Tensor:
    """The input × the transposed blur of (gradient / root). That input is an output, and so is kept anyway."""
    spread, (outer, middle, _) = gradient / roots.float().clamp(min=L2Pooling.EPSILON**0.5), L2Pooling.TAPS
    for axis, after in ((2, (0, 0, 0, 1)), (3, (0, 1))):
        following = nn.functional.pad(spread, after).narrow(axis, 1, spread.shape[axis])
        pairs = torch.stack([spread * middle, (spread + following) * outer], axis + 1)
        spread = pairs.flatten(axis, axis + 1).narrow(axis, 0, x.shape[axis])
    return (x * spread).to(gradient.dtype, memory_format=torch.channels_last)
