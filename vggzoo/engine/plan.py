"""A net as the engine sees it: convolutions that carry their batch norm, ReLU and pooling with them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.devices import convolve_and_rectify


@dataclass(frozen=True, eq=False)
class Convolution:
    weight: Tensor
    """(outputs, inputs, side, side)"""
    bias: Tensor
    padding: int
    relu: bool = False
    pool: bool = False
    """Whether 2×2 max pooling follows, rounding sizes down."""

    @property
    def side(self) -> int:
        return self.weight.shape[-1]

    def __call__(self, x: Tensor) -> Tensor:
        """In torch, on (batch, channels, height, width) of the weights' device and type."""
        if not self.padding:  # as a convolution, cuDNN gives fc6 a kernel that takes longer than the rest of the net
            x = as_product(x, self.weight, self.bias)
            return x.relu_() if self.relu else x
        convolve = convolve_and_rectify if self.relu else torch.conv2d
        x = convolve(x, self.weight, self.bias, padding=self.padding)
        return torch.max_pool2d(x, 2) if self.pool else x

    def to(self, device: torch.device, dtype: torch.dtype) -> "Convolution":
        weight = self.weight.to(device).to(dtype, memory_format=torch.channels_last)
        return replace(self, weight=weight, bias=self.bias.to(device, dtype))

    def transposed(self) -> "Convolution":
        """From the gradient of the sums, before ReLU and pooling, to that of the input."""
        weight = self.weight.transpose(0, 1).flip(2, 3)
        return Convolution(weight, weight.new_zeros(len(weight)), self.side - 1 - self.padding)

    def padded(self, inputs: int, outputs: int) -> "Convolution":
        """With channels of zeros added, up to these counts."""
        more_out, more_in = outputs - self.weight.shape[0], inputs - self.weight.shape[1]
        if not (more_out or more_in):
            return self
        weight = nn.functional.pad(self.weight, (0, 0, 0, 0, 0, more_in, 0, more_out))
        return replace(self, weight=weight, bias=nn.functional.pad(self.bias, (0, more_out)))


def as_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, linear: Callable[..., Tensor] = nn.functional.linear
) -> Tensor:
    """A convolution without padding, as one matrix product."""
    windows = x.permute(0, 2, 3, 1).unfold(1, weight.shape[2], 1).unfold(2, weight.shape[3], 1)
    if not weight.is_contiguous():  # channels last: follow its order, or all of fc6 would be copied
        windows, weight = windows.movedim(3, -1), weight.permute(0, 2, 3, 1)
    return linear(windows.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Stretch:
    """timm's rule for pictures under 224 pixels: a map smaller than fc6's window is stretched to fill it."""

    side: int
    shrink: bool = False
    """torchvision's rule: a larger map is shrunk to the window too."""

    def __call__(self, x: Tensor) -> Tensor:
        size = length_after(self, x.shape[-2]), length_after(self, x.shape[-1])
        if size == x.shape[-2:]:
            return x
        return nn.functional.adaptive_avg_pool2d(x.cpu(), size).to(x.device)  # MPS cannot pool to any size


class L2Pooling(nn.Module):
    """The root of a blur of the square, at every other position (Ding et al., 2020)."""

    ceil_mode = True
    TAPS = 0.25, 0.5, 0.25  # Hann's window, down and across
    EPSILON = 1e-12

    def forward(self, x: Tensor) -> Tensor:
        squares = nn.functional.pad(x.to(torch.promote_types(x.dtype, torch.float32)) ** 2, (1, 1, 1, 1))
        for axis in (2, 3):
            first, middle, last = (
                one * tap for one, tap in zip(squares.unfold(axis, 3, 2).unbind(4), self.TAPS, strict=True)
            )
            squares = first + middle + last
        return (squares + self.EPSILON).sqrt().to(x.dtype)


Step = Convolution | Stretch | nn.Module
Pooling = nn.MaxPool2d | nn.AvgPool2d | L2Pooling


@dataclass(frozen=True)
class Plan:
    gain: np.ndarray
    shift: np.ndarray
    """With `gain`, by channel: the net's input is pixel × gain + shift."""
    steps: Sequence[Step]
    outputs: Sequence[int]
    """The steps whose maps are wanted, in rising order. The last step is one."""


def channels_after(steps: Sequence[Step]) -> int:
    return [len(step.bias) for step in steps if isinstance(step, Convolution)][-1]


def fuse(layers: Mapping[str, nn.Module]) -> list[Step]:
    """The steps that compute what `layers` do in eval mode. They share the layers' weights and never change them."""
    steps: list[Step] = []
    for name, layer in layers.items():
        if isinstance(layer, nn.BatchNorm2d) and not steps:  # the convolution before it is an output
            ones = torch.ones_like(_plain(layer.weight))
            steps.append(Convolution(ones.diag()[..., None, None], 0 * ones, padding=0))
        last = steps[-1] if steps and isinstance(steps[-1], Convolution) else None
        if isinstance(layer, nn.Conv2d | nn.Linear):
            step = _convolution(layer)
            steps += [Stretch(step.side), step] if name == "fc6" else [step]
        elif last and isinstance(layer, nn.BatchNorm2d):
            steps[-1] = _with_norm(last, layer)
        elif last and isinstance(layer, nn.ReLU):
            steps[-1] = replace(last, relu=True)
        elif last and isinstance(layer, nn.MaxPool2d) and not (layer.ceil_mode or last.pool) and last.side == 3:
            steps[-1] = replace(last, pool=True)
        else:
            steps.append(deepcopy(layer).eval())
    return steps


def fuse_through(layers: Mapping[str, nn.Module], outputs: Container[str]) -> tuple[list[Step], list[int]]:
    """`fuse`, but no step hides one of these outputs. Also gives the steps that make them."""
    ends = [0, *(at for at, name in enumerate(layers, 1) if name in outputs)]
    parts = [fuse(dict(islice(layers.items(), start, end))) for start, end in pairwise(ends)]
    return [*chain.from_iterable(parts)], [count - 1 for count in accumulate(map(len, parts))]


def pools(step: Step) -> bool:
    return isinstance(step, Pooling) or (isinstance(step, Convolution) and step.pool)


def stride(steps: Iterable[Step]) -> int:
    """By how much the steps shrink a side, which is also the least side that they can take."""
    return 2 ** sum(map(pools, steps))


def length_after(step: Step, length: int) -> int:
    """What a step makes of a map's height or width."""
    if isinstance(step, Convolution):
        return (length + 2 * step.padding - step.side + 1) // 2**step.pool
    if isinstance(step, Pooling):
        return (length + int(step.ceil_mode)) // 2
    if isinstance(step, Stretch):
        return step.side if step.shrink else max(length, step.side)
    return length


def lengths_after(steps: Iterable[Step], length: int) -> list[int]:
    """After each step in turn. The given length comes last, where an index of −1 finds it."""
    _, *lengths = accumulate(steps, lambda before, step: length_after(step, before), initial=length)
    return [*lengths, length]


def _convolution(layer: nn.Conv2d | nn.Linear) -> Convolution:
    weight = _plain(layer.weight)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else _plain(layer.bias)
    if isinstance(layer, nn.Linear):
        return Convolution(weight[:, :, None, None], bias, padding=0)
    return Convolution(weight, bias, padding=int(layer.padding[0]))


def _with_norm(step: Convolution, norm: nn.BatchNorm2d) -> Convolution:
    gain = _plain(norm.weight) * (_plain(norm.running_var) + norm.eps).rsqrt()
    bias = (step.bias - _plain(norm.running_mean)) * gain + _plain(norm.bias)
    return replace(step, weight=step.weight * gain[:, None, None, None], bias=bias)


def _plain(tensor: Tensor | None) -> Tensor:
    assert tensor is not None, "a VGG's batch norm has its gains and its statistics"
    return tensor.detach().float().cpu()
