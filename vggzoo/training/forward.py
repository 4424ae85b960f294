"""The forward pass of training: from a batch of bytes to the outputs of fc8.

A CPU has the engine. cuDNN's convolutions already run near a card's peak, so on a GPU the trunk is rearranged to read
and write its large maps as seldom as it can.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vggzoo.devices import choose_dtype, convolve_and_rectify
from vggzoo.engine.accelerate import accelerate
from vggzoo.engine.build import on_tensors
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.lower import trunk_steps
from vggzoo.engine.torch_trunk import pool_with_winners, unpool

Function = TypeVar("Function", bound=Callable[..., Any])
_DEAD = 4  # in place of a window's winning corner, where ReLU lets no gradient through


def net_input(pixels: Tensor, flips: Tensor, offsets: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8 (n, h, w, 3) flipped, moved by `offsets` (n, 3) and scaled, as a channels-last (n, 3, h, w)."""
    pixels = torch.where(flips[:, None, None, None], pixels.flip(2), pixels)
    return ((pixels + offsets[:, None, None]) * scale).to(dtype).permute(0, 3, 1, 2)


def runs_on_engine(precision: str, device: torch.device) -> bool:
    return device.type == "cpu" and precision in this_processor().formats


def input_dtype(precision: str, device: torch.device) -> torch.dtype:
    return torch.float32 if runs_on_engine(precision, device) else choose_dtype(precision, device)


class EngineNet(nn.Module):
    """A VGG on the CPU engine, sharing the model's parameters. A frozen trunk is packed once, as for inference."""

    def __init__(self, model: Any, precision: str) -> None:
        super().__init__()
        self.model: Any = accelerate(model, train=True, precision=precision)
        is_frozen = not any(weights.requires_grad for weights in model.features.parameters())
        self._frozen = on_tensors(trunk_steps(model), torch.device("cpu"), precision)[0] if is_frozen else None

    def forward(self, x: Tensor) -> Tensor:
        return self.model.forward_head((self._frozen or self.model.features)(x))


class CropNet(nn.Module):
    """A VGG as torch runs it on 224×224 crops, sharing the model's parameters. `fuse` is the default on a GPU.

    fc6 and fc7 are stored as convolutions. On a crop they are plain matrix products, which are far quicker.
    """

    def __init__(self, model: Any, fuse: bool | None = None) -> None:
        super().__init__()
        device = model.head.fc.weight.device
        self.model, self._fuse = model, device.type == "cuda" if fuse is None else fuse
        # The trunk alone is compiled, so the fc layers' gradients, nine tenths of all, are exchanged while it runs.
        self._compiled_trunk = compiled(fused_trunk, device)

    def forward(self, x: Tensor) -> Tensor:
        """fp32 (n, outputs), computed in the type of `x`."""
        model, trunk = self.model, self._compiled_trunk if self.training else fused_trunk
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            x = trunk(list(model.features), x) if self._fuse else model.features(x)
            window = model.pre_logits.fc1.kernel_size
            if x.shape[2:] != window:  # a plugin's net with other than five blocks
                return model.forward_head(x).float()
            x = x.permute(0, 2, 3, 1).flatten(1)
            for fc, drop in ((model.pre_logits.fc1, model.pre_logits.drop), (model.pre_logits.fc2, model.head.drop)):
                x = drop(functional.linear(x, fc.weight.permute(0, 2, 3, 1).flatten(1), fc.bias).relu())
            if model.head.global_pool.feat_mult() == 2:  # catavgmax, of a single position
                x = x.repeat(1, 2)
            return model.head.fc(x).float()


def compiled(function: Function, device: torch.device) -> Function:
    """Compiled on a GPU. A CPU would need a C++ compiler for that, and spends its time in the convolutions anyway."""
    return torch.compile(function, dynamic=False) if device.type == "cuda" else function  # type: ignore[return-value]


def fused_trunk(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    """What `layers` make of `x`, a channels-last (n, c, h, w), computed in the type of `x`."""
    at = 0
    while at < len(layers):
        layer, after = layers[at], [type(later) for later in layers[at + 1 : at + 3]]
        if not (isinstance(layer, nn.Conv2d) and layer.bias is not None and after[:1] == [nn.ReLU]):
            x, at = layer(x), at + 1
            continue
        weight, margin = layer.weight.to(x.dtype), layer.kernel_size[0] // 2
        if spare := -x.shape[1] % 8:  # tensor cores take channels in eights, and cuDNN is slow to pad them itself
            x, weight = (functional.pad(t.permute(0, 2, 3, 1), (0, spare)).permute(0, 3, 1, 2) for t in (x, weight))
        if after[1:] == [nn.MaxPool2d] and x.shape[2] % 2 == x.shape[3] % 2 == 0:
            x, at = _BiasReluPool.apply(functional.conv2d(x, weight, padding=margin), layer.bias), at + 3
        else:
            x, at = _conv_relu(x, weight, layer.bias, margin), at + 2
    return x


def _bias_gradient(gradient: Tensor) -> Tensor:
    """Of (n, h, w, c). Summed in one go, a few dozen channels would leave most of the card idle."""
    return gradient.sum(0, dtype=torch.float32).sum((0, 1))


class _BiasReluPool(torch.autograd.Function):
    """Pooling comes first, so that bias and ReLU see a quarter of the map. Only a byte for each window is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        best, corner = pool_with_winners(x.permute(0, 2, 3, 1))
        y = (best + bias).relu().to(x.dtype)
        ctx.save_for_backward(torch.where(y > 0, corner, _DEAD))
        return y.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (winner,) = ctx.saved_tensors
        gradient = gradient.permute(0, 2, 3, 1)
        return unpool(gradient, winner).permute(0, 3, 1, 2), _bias_gradient(torch.where(winner != _DEAD, gradient, 0))


@torch.library.custom_op("vggzoo::conv_relu", mutates_args=())
def _conv_relu(x: Tensor, weight: Tensor, bias: Tensor, margin: int) -> Tensor:
    """The fused kernel has no gradient of its own."""
    y = convolve_and_rectify(x, weight, bias.to(x.dtype), margin)
    return y.contiguous(memory_format=torch.channels_last)


@_conv_relu.register_fake
def _conv_relu_shape(x: Tensor, weight: Tensor, bias: Tensor, margin: int) -> Tensor:
    return x.new_empty(x.shape[0], *x.shape[2:], weight.shape[0]).permute(0, 3, 1, 2)


def _conv_relu_keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.margin = inputs
    ctx.save_for_backward(x, weight, output)


def _conv_relu_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    x, weight, y = ctx.saved_tensors
    gradient = torch.where(y > 0, gradient, 0)
    wanted = (ctx.needs_input_grad[0], True, False)
    # This operator is undocumented. It gives what torch.nn.grad's conv2d_input and conv2d_weight give, in one call.
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        gradient, x, weight, None, (1, 1), (ctx.margin, ctx.margin), (1, 1), False, (0, 0), 1, wanted
    )
    return of_x, of_weight, _bias_gradient(gradient.permute(0, 2, 3, 1)), None


_conv_relu.register_autograd(_conv_relu_backward, setup_context=_conv_relu_keep)
