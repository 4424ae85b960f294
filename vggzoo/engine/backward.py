"""Layers that learn, on the CPU engine and under torch's autograd."""

from collections import defaultdict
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
_LEAST_OUTPUTS = PANEL // 2  # a narrower layer would be mostly padding, and torch is then quicker


@dataclass
class Workspace:
    """What the layers of one net share."""

    numbers: NumberFormat
    maps: Arena = field(default_factory=Arena)
    gradients: dict[torch.Size, Arena] = field(default_factory=lambda: defaultdict(Arena))
    """For weights of each shape. A user may keep one, and it then holds on to no memory of the others."""
    threads: int = field(default_factory=thread_count)

    def begin(self) -> None:
        """Before a pass."""
        for arena in [self.maps, *self.gradients.values()]:
            arena.grow()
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
    is_first: bool
    """Whether its input comes from torch, which may keep that gradient or need it in the input's layout."""

    @classmethod
    def first_of(cls, layers: Sequence[Any], shape: Sequence[int], mosaic: bool, is_first: bool) -> "Block | None":
        """As many of these layers as the engine runs on maps of that shape. What torch would refuse is left to it."""
        layers, found = list(layers[: plain_start(layers[:4])]), []
        for kind in (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d):
            found.append(layers.pop(0) if layers and type(layers[0]) is kind else None)
        convolution, norm, relu, pooling = found
        if not (convolution and convolution.kernel_size[0] in (1, 3, 5) and min(shape[2:]) >= 2):
            return None
        if len(convolution.weight) < _LEAST_OUTPUTS or not _sizes_agree(convolution, norm):
            return None
        if pooling and (pooling.return_indices or ((norm or pooling.ceil_mode) and (shape[2] % 2 or shape[3] % 2))):
            pooling = None
        return cls(convolution, norm, relu, pooling, mosaic, is_first)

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
    ) -> tuple[BatchConvolution, BatchNorm | None]:
        """The last of them does the ReLU and the pooling."""
        convolution = partial(
            BatchConvolution, _array(weight), numbers=workspace.numbers, team=team, take=workspace.maps
        )
        relu, pool = bool(self.relu), bool(self.pooling)
        if not self.norm:
            return convolution(relu, pool), None
        gain, shift = map(_array, affine)
        return convolution(False, False), BatchNorm(gain, shift, self.norm.eps, relu, pool, team, workspace.maps)


def _sizes_agree(convolution: nn.Conv2d, norm: nn.BatchNorm2d | None) -> bool:
    """Pruning by hand can leave them otherwise, and the kernels check nothing."""
    vectors = [convolution.bias, *((norm.weight, norm.bias, norm.running_mean, norm.running_var) if norm else ())]
    shape = convolution.weight.shape
    return shape[2:] == convolution.kernel_size and all(one is None or one.shape == shape[:1] for one in vectors)


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Block, workspace: Workspace, x: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor
    ) -> Tensor:
        ctx.block, ctx.workspace, ctx.moments, ctx.of_batch = block, workspace, None, False
        with workspace.team() as team:
            convolution, norm = block.kernels(workspace, team, weight, *affine)
            y, *kept = convolution.forward(_maps(x, workspace), _array(bias).copy())
            if norm and block.norm:
                ctx.of_batch = block.norm.training
                count = y.size // len(bias)
                mean, variance = _track(block.norm, norm.moments(y), count) if ctx.of_batch else _tracked(block.norm)
                ctx.moments = mean, variance
                y, *more = norm.forward(y, mean, variance, workspace.numbers.rounds)
                kept += more
        ctx.save_for_backward(x, weight, bias, *affine, *map(torch.from_numpy, kept))
        return _tensor(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        block, workspace, saved = ctx.block, ctx.workspace, ctx.saved_tensors
        wants_x, wants_weight, wants_bias, *_ = wanted = ctx.needs_input_grad[2:]
        x, weight, _, *affine = inputs = saved[: len(wanted)]
        if needs_plain_backward(gradient):
            plain = partial(block.in_torch, None if ctx.of_batch else ctx.moments)
            return None, None, *plain_gradients(plain, inputs, gradient)
        masks, *kept_by_norm = map(_array, saved[len(inputs) :])
        of_y, of_x, of_weight, of_bias, of_affine = _maps(gradient, workspace), None, None, None, []
        with workspace.team() as team:
            convolution, norm = block.kernels(workspace, team, weight, *affine)
            if norm:
                of_y, *of_affine = norm.backward(of_y, *kept_by_norm, ctx.moments[1], ctx.of_batch)
            if wants_weight or wants_bias:
                filled = _empty_like(weight, workspace.gradients[weight.shape])
                summed = convolution.weight_gradient(_maps(x, workspace), of_y, masks, filled)
                of_weight, of_bias = torch.from_numpy(filled), torch.from_numpy(summed)
            if wants_x:
                of_x = _tensor(convolution.input_gradient(of_y, masks, block.mosaic)[..., : x.shape[1]])
                of_x = torch.empty_like(x).copy_(of_x) if block.is_first else of_x
        return None, None, of_x, of_weight, of_bias, *map(torch.from_numpy, of_affine)


def _track(norm: Any, moments: Moments, count: int) -> Moments:
    """Move the running statistics towards a batch's, as torch does."""
    norm.num_batches_tracked.add_(1)
    share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, now in ((norm.running_mean, moments[0]), (norm.running_var, moments[1] * count / (count - 1))):
        running.lerp_(torch.from_numpy(now[: len(running)]).float(), share)
    return moments


def _tracked(norm: Any) -> Moments:
    spare = 0, -len(norm.running_mean) % PANEL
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
                    linear.sparse_product(of_y.T, _array(x.contiguous()), team, ctx.workspace.gradients[weight.shape])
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
