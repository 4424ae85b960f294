"""`vggzoo.accelerate`: the engine behind the interface of a torch module."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import torch
from timm.models import VGG
from torch import Tensor, nn
from torchvision.models import VGG as TorchvisionVGG

from vggzoo.devices import choose_device
from vggzoo.engine.building import on_tensors
from vggzoo.engine.plan import Convolution, Step, Stretch, fuse, stride
from vggzoo.engine.vetting import check_plain
from vggzoo.errors import DataError, SettingError
from vggzoo.models.names import named_layers
from vggzoo.models.vgg import WINDOW


def accelerate(model: nn.Module, *, device: str | None = None, precision: str = "auto") -> nn.Module:
    """A module that gives what `model` gives in eval mode, sooner. For inference only.

    `model` is one of our VGGs, timm's or torchvision's. Its weights are taken as they are now. The work is done on
    `device`, by default the model's own.
    """
    if not isinstance(model, VGG | TorchvisionVGG):
        raise SettingError(f"accelerate takes a VGG of vggzoo, timm or torchvision, not a {type(model).__name__}.")
    check_plain(model)
    steps, rest = _split(model)
    return Accelerated(steps, rest, choose_device(device or str(next(model.parameters()).device)), precision)


def _split(model: Any) -> tuple[list[Step], nn.Module]:
    """The steps for the engine, and a module that makes the model's output of their map."""
    layers = named_layers(model)
    if isinstance(model, TorchvisionVGG):
        return _torchvision_steps(model, fuse(layers)), nn.Flatten()
    if "fc8" in layers and model.head.global_pool.pool_type == "avg" and isinstance(layers["fc8"], nn.Linear):
        return fuse(layers), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())  # fc8 commutes with the average
    layers.pop("fc8", None)
    return fuse(layers), deepcopy(model.head)


def _torchvision_steps(model: Any, trunk: list[Step]) -> list[Step]:
    """torchvision pools every map to fc6's window, and then has linear layers, which its users often replace."""
    parts = [
        part for part in model.classifier.modules() if not isinstance(part, nn.Sequential | nn.Dropout | nn.Identity)
    ]
    usual_pool = getattr(model.avgpool, "output_size", None) == (WINDOW, WINDOW)
    if not (usual_pool and all(isinstance(part, nn.Linear | nn.ReLU) for part in parts)):
        raise SettingError("accelerate needs torchvision's own avgpool, and a classifier of Linear, ReLU and Dropout.")
    head = fuse({str(index): part for index, part in enumerate(parts)})
    if head and isinstance(fc6 := head[0], Convolution):
        head[0] = replace(fc6, weight=fc6.weight.view(len(fc6.bias), -1, WINDOW, WINDOW))
    return [*trunk, Stretch(WINDOW, shrink=True), *head]


class Accelerated(nn.Module):
    def __init__(self, steps: list[Step], rest: nn.Module, device: torch.device, precision: str) -> None:
        super().__init__()
        assert isinstance(steps[0], Convolution)
        self.channels, self.least_side = steps[0].weight.shape[1], stride(steps)
        self.maps, self.precision = on_tensors(steps, device, precision)
        self.rest = rest.to(device, torch.float32).requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise SettingError("An accelerated model cannot be trained. Train the original, and accelerate it again.")
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is (batch, channels, height, width), normalised as for the original model."""
        if x.requires_grad and torch.is_grad_enabled():
            raise SettingError("An accelerated model has no gradients. Use torch.no_grad(), or the original model.")
        shape = tuple(x.shape)
        if not (x.is_floating_point() and x.ndim == 4 and len(x) and shape[1] == self.channels):
            raise DataError(f"Give floats of shape (batch, {self.channels}, height, width), not {x.dtype} of {shape}.")
        if min(shape[2:]) < self.least_side:
            raise DataError(f"This net needs at least {self.least_side} pixels a side, not {shape[2]}×{shape[3]}.")
        return self.rest(self.maps(x.detach()).float()).to(x.device, x.dtype)
