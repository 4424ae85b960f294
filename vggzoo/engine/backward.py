"""Layers that learn, on the CPU engine and under torch's autograd."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vggzoo.engine.autograd import needs_plain_backward, plain_gradients
from vggzoo.engine.cpu import linear
from vggzoo.engine.cpu.batch_norm import BatchNorm
from vggzoo.engine.cpu.convolution import BatchConvolution
from vggzoo.engine.cpu.isa import PANEL, NumberFormat
from vggzoo.engine.cpu.memory import Arena, allocate
from vggzoo.engine.lower import plain_start
from vggzoo.parallel import Team, thread_count, workers

Moments = tuple[np.ndarray, np.ndarray]


@dataclass
class Workspace:
    """What the layers of one net share."""

    numbers: NumberFormat
    maps: Arena = field(default_factory=Arena)
    gradients: Arena = field(default_factory=Arena)
    """Of the weights. They outlast the maps, and would leave gaps among them."""
    threads: int = field(default_factory=thread_count)

    def begin(self) -> None:
        """Before a pass."""
        self.maps.grow()
        self.gradients.grow()
        self.threads = thread_count()

    @contextmanager
    def team(self) -> Iterator[Team]:
        with workers(self.threads) as pool:
            yield Team(pool, self.threads)


@dataclass(frozen=True)
class Block:
    """A convolution, and whichever of batch norm, ReLU and max pooling follow it in that order."""

    convolution: nn.Conv2d
    norm: nn.BatchNorm2d | None
    relu: nn.ReLU | None
    pooling: nn.MaxPool2d | None
    mosaic: bool
    """Whether its input's gradient serves only to find those of weights, so that pictures may share its rounding."""

    @classmethod
    def first_of(cls, layers: Sequence[Any], shape: Sequence[int], mosaic: bool) -> "Block | None":
        """As many of these layers as the engine runs on maps of that shape. What torch would refuse is left to it."""
        layers, found = list(layers[: plain_start(layers[:4])]), []
        for kind in (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d):
            found.append(layers.pop(0) if layers and type(layers[0]) is kind else None)
        convolution, norm, relu, pooling = found
        if not convolution or convolution.kernel_size[0] not in (1, 3, 5) or min(shape[2:]) < 2:
            return None
        if pooling and (pooling.return_indices or ((norm or pooling.ceil_mode) and (shape[2] % 2 or shape[3] % 2))):
            pooling = None
        return cls(convolution, norm, relu, pooling, mosaic)

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for layer in (self.convolution, self.norm, self.relu, self.pooling) if layer]

    def __call__(self, x: Tensor, workspace: Workspace) -> Tensor:
        """Both `x` and the result may have channels of zeros, which fill up a panel."""
        weight, bias, norm = self.convolution.weight, self.convolution.bias, self.norm
        if x.shape[1] > PANEL:
            x = _padded(x, 0, -x.shape[1] % PANEL)
        bias, spare = weight.new_zeros(len(weight)) if bias is None else bias, -len(weight) % PANEL
        vectors = (_padded(one, spare) for one in (bias, *((norm.weight, norm.bias) if norm else ())))
        return _BlockFunction.apply(self, workspace, x, _padded(weight, spare, x.shape[1] - weight.shape[1]), *vectors)

    def in_torch(self, moments: Moments | None, x: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor) -> Tensor:
        """Without `moments`, batch norm takes the batch's own."""
        x = torch.conv2d(x, weight, bias, padding=weight.shape[2] // 2)
        if self.norm:
            mean, variance = map(torch.from_numpy, moments) if moments else (None, None)
            x = functional.batch_norm(x, mean, variance, affine[0], affine[1], not moments, eps=self.norm.eps)
        x = x.relu() if self.relu else x
        return self.pooling(x) if self.pooling else x

    def kernels(
        self, workspace: Workspace, team: Team, weight: Tensor, *affine: Tensor
    ) -> tuple[BatchConvolution, Any]:
        """The last of them does the ReLU and the pooling."""
        ending, norm = (bool(self.relu), bool(self.pooling)), None
        if self.norm:
            gain, shift = map(_array, affine)
            ending, norm = (False, False), BatchNorm(gain, shift, self.norm.eps, *ending, team, workspace.maps)
        return BatchConvolution(_array(weight), *ending, workspace.numbers, team, workspace.maps), norm


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Block, workspace: Workspace, x: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor
    ) -> Tensor:
        ctx.block, ctx.workspace, ctx.moments, ctx.of_batch = block, workspace, None, False
        with workspace.team() as team:
            convolution, norm = block.kernels(workspace, team, weight, *affine)
            y, *kept = convolution.forward(_maps(x, workspace), _array(bias).copy())
            if block.norm:
                ctx.of_batch = block.norm.training
                ctx.moments = (
                    _track(block.norm, norm.moments(y), y.size // len(bias)) if ctx.of_batch else _tracked(block.norm)
                )
                y, *more = norm.forward(y, *ctx.moments, workspace.numbers.rounds)
                kept += more
        ctx.save_for_backward(x, weight, bias, *affine, *map(torch.from_numpy, kept))
        return _tensor(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        block, workspace, (_, _, *is_wanted), saved = ctx.block, ctx.workspace, ctx.needs_input_grad, ctx.saved_tensors
        x, weight, _, *affine = inputs = saved[: len(is_wanted)]
        if needs_plain_backward(gradient):
            plain = partial(block.in_torch, None if ctx.of_batch else ctx.moments)
            return None, None, *plain_gradients(plain, inputs, gradient)
        masks, *of_norm = map(_array, saved[len(inputs) :])
        of_y = _maps(gradient, workspace)
        found: list[Tensor | None] = [None] * len(inputs)
        with workspace.team() as team:
            convolution, norm = block.kernels(workspace, team, weight, *affine)
            if norm:
                of_y, *of_affine = norm.backward(of_y, *of_norm, ctx.moments[1], ctx.of_batch)
                found[3:] = map(torch.from_numpy, of_affine)
            if is_wanted[1] or is_wanted[2]:
                of_weight = _empty_like(weight, workspace.gradients)
                of_bias = convolution.weight_gradient(_maps(x, workspace), of_y, masks, of_weight)
                found[1:3] = map(torch.from_numpy, (of_weight, of_bias))
            if is_wanted[0]:
                found[0] = _tensor(convolution.input_gradient(of_y, masks, block.mosaic)[..., : x.shape[1]])
        return None, None, *found


def _track(norm: Any, moments: Moments, count: int) -> Moments:
    """Move the running statistics towards a batch's, as torch does."""
    norm.num_batches_tracked.add_(1)
    share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, now in ((norm.running_mean, moments[0]), (norm.running_var, moments[1] * count / (count - 1))):
        running.lerp_(torch.from_numpy(now[: len(running)]).float(), share)
    return moments


def _tracked(norm: Any) -> Moments:
    spare = 0, -norm.num_features % PANEL
    return np.pad(_array(norm.running_mean), spare), np.pad(_array(norm.running_var), spare, constant_values=1)


def fully_connected(workspace: Workspace, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, in fp32."""
    outputs, inputs = weight.shape
    if not (
        x.shape[-1:] == (inputs,) and weight.is_contiguous() and linear.suits(x.numel() // inputs, inputs, outputs)
    ):
        return functional.linear(x, weight, bias)
    y = _LinearFunction.apply(workspace, x.reshape(-1, x.shape[-1]).float(), weight).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, workspace: Workspace, x: Tensor, weight: Tensor) -> Tensor:
        ctx.workspace = workspace
        ctx.save_for_backward(x, weight)
        with workspace.team() as team:
            return torch.from_numpy(linear.forward(_array(x), _array(weight), team, workspace.maps))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), of_x, of_weight = ctx.saved_tensors, None, None
        if needs_plain_backward(gradient):
            return None, gradient @ weight, gradient.T @ x
        of_y = _array(gradient)
        with ctx.workspace.team() as team:
            if ctx.needs_input_grad[1]:
                of_x = torch.from_numpy(linear.sparse_product(of_y, _array(weight), team, allocate))
            if ctx.needs_input_grad[2]:
                of_weight = torch.from_numpy(
                    linear.sparse_product(of_y.T, _array(x.contiguous()), team, ctx.workspace.gradients)
                )
        return None, of_x, of_weight


def _padded(tensor: Tensor, *spare: int) -> Tensor:
    """With so many zeros at the end of each of its first axes."""
    by_axis = [*spare, *[0] * (tensor.ndim - len(spare))]
    return functional.pad(tensor, [side for count in by_axis[::-1] for side in (0, count)]) if any(spare) else tensor


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def _tensor(maps: np.ndarray) -> Tensor:
    return torch.from_numpy(maps.transpose(0, 3, 1, 2))


def _maps(batch: Tensor, workspace: Workspace) -> np.ndarray:
    """Channels last, and where a vector that overshoots the last pixel does no harm."""
    maps = _array(batch).transpose(0, 2, 3, 1)
    if maps.flags.c_contiguous and maps.shape[3] % PANEL == 0:
        return maps
    torch.from_numpy(copy := workspace.maps(maps.shape, np.float32)).copy_(torch.from_numpy(maps))
    return copy


def _empty_like(weight: Tensor, arena: Arena) -> np.ndarray:
    """In the same layout, or autograd would copy it."""
    order = weight.dim_order()
    return arena([weight.shape[axis] for axis in order], np.float32).transpose(np.argsort(order))
