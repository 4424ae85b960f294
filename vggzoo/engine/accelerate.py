"""`vggzoo.accelerate`: the engine behind the interface of a torch module."""

from collections.abc import Sequence
from copy import deepcopy
from inspect import unwrap
from typing import Any, Self

import torch
from timm.models import VGG
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.models import VGG as TorchvisionVGG

from vggzoo.devices import choose_device
from vggzoo.engine.build import check_precision, on_tensors
from vggzoo.engine.lower import lower
from vggzoo.engine.plan import Convolution, Step, stride
from vggzoo.engine.trainable import trainable
from vggzoo.errors import DataError, SettingError


def accelerate(
    model: nn.Module, *, train: bool = False, device: str | None = None, precision: str = "auto"
) -> nn.Module:
    """Speed up a VGG's inference or, on a CPU, its training.

    Args:
        model: One of our VGGs, timm's or torchvision's. A `forward` or fc layers of its own still run in torch.
        train: Whether the result shares the model's parameters and has gradients. Otherwise it takes the weights as
            they are now, and is quicker still.
        device: Where the work is done: "cpu", "cuda" and so on. By default the model's own, which training needs.
        precision: "fp32", "bf16", "int16", or "auto" for the quickest. On most x86 processors, "bf16" gives int16.

    Returns:
        A module that gives what `model` gives in eval mode. With `train`, it stands in for `model` in either mode,
        and has the same attributes and `state_dict`.

    Example:
        >>> logits = vggzoo.accelerate(model)(torch.rand(2, 3, 224, 224))
        >>> vggzoo.accelerate(model, train=True)(torch.rand(2, 3, 224, 224)).sum().backward()
    """
    if not isinstance(model, VGG | TorchvisionVGG):
        raise SettingError(f"accelerate takes a VGG of vggzoo, timm or torchvision, not a {type(model).__name__}.")
    model, own_device = unwrap(model), next(model.parameters()).device
    if not train:
        return Accelerated(lower(model), choose_device(device or str(own_device)), precision)
    if device and choose_device(device) != choose_device(str(own_device)):
        raise SettingError(f'Training uses the parameters where they are, on {own_device}. Call model.to("{device}").')
    check_precision(precision)
    return trainable(model, precision)


class Accelerated(nn.Module):
    def __init__(self, lowered: Any, device: torch.device, precision: str) -> None:
        super().__init__()
        features = _OnEngine(lowered.features.steps, device, precision)
        self.model = deepcopy(lowered, {id(lowered.features): features}).to(device)  # with weights of its own
        self.device, self.precision = device, features.precision
        self.eval()

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise SettingError("This accelerated model cannot be trained. Make one with accelerate(model, train=True).")
        return super().train(False)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`x` is (batch, channels, height, width), as for the original model, which also says what else it takes."""
        if x.requires_grad and torch.is_grad_enabled():
            raise SettingError("This accelerated model has no gradients. Use torch.no_grad(), or train=True.")

        def to_engine(one: Tensor) -> Tensor:
            return one.detach().to(self.device, torch.float32 if one.is_floating_point() else None)

        def to_caller(one: Tensor) -> Tensor:
            return one.to(x.device, x.dtype if one.is_floating_point() and x.is_floating_point() else None)

        args, kwargs = tree_map_only(Tensor, to_engine, ((x, *args), kwargs))
        return tree_map_only(Tensor, to_caller, self.model(*args, **kwargs))


class _OnEngine(nn.Module):
    def __init__(self, steps: Sequence[Step], device: torch.device, precision: str) -> None:
        super().__init__()
        assert isinstance(steps[0], Convolution)
        self.channels, self.least_side = steps[0].weight.shape[1], stride(steps)
        self.maps, self.precision = on_tensors(steps, device, precision)

    def forward(self, x: Tensor) -> Tensor:
        shape = tuple(x.shape)
        if not (x.is_floating_point() and x.ndim == 4 and len(x) and shape[1] == self.channels):
            raise DataError(f"Give floats of shape (batch, {self.channels}, height, width), not {x.dtype} of {shape}.")
        if min(shape[2:]) < self.least_side:
            raise DataError(f"This net needs at least {self.least_side} pixels a side, not {shape[2]}×{shape[3]}.")
        return self.maps(x).float().contiguous()
