"""Any of a net's layers by the paper's names, as a differentiable module."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from vggzoo.errors import SettingError
from vggzoo.models.names import layers_through
from vggzoo.models.vgg import WINDOW


class Layers(nn.Module):
    """Maps a batch (n, 3, h, w) to a dict of the layers called `names`: `conv3_3` before its ReLU, `relu3_3` after.

    It holds its own copy of `model` up to the last layer asked for, without dropout. With `normalise` it takes RGB in
    0–1, and otherwise what `model` takes. While `frozen`, its weights need no gradient and it stays in eval mode.
    """

    def __init__(self, model: Any, names: str | Sequence[str], *, normalise: bool = False, frozen: bool = True) -> None:
        super().__init__()
        self.names = [names] if isinstance(names, str) else list(names)
        if not self.names:
            raise SettingError('Name at least one layer, such as "relu3_3".')
        layers = deepcopy(max((layers_through(model, name) for name in self.names), key=len))
        for before, name in pairwise(layers):
            if isinstance(relu := layers[name], nn.ReLU):
                relu.inplace = before not in self.names  # or it would overwrite the convolution that was asked for
        if "fc8" in layers:
            layers["fc8"] = nn.Sequential(deepcopy(model.head.global_pool), layers["fc8"])
        self.normalise = Normalise(model) if normalise else nn.Identity()
        self.layers = nn.ModuleDict(layers)
        self.frozen = frozen
        self.requires_grad_(not frozen).train(model.training)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x = self.normalise(x)
        found = {}
        for name, layer in self.layers.items():
            if name == "fc6":
                x = _stretched(_stretched(x, 2), 3)
            x = layer(x)
            if name in self.names:
                found[name] = x
        return {name: found[name] for name in self.names}


class Normalise(nn.Module):
    """From RGB in 0–1 to what a model's weights were trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not hasattr(model, "pretrained_cfg"):
            raise SettingError("This model does not say how its input is normalised. Make it with timm.create_model.")
        weight = next(model.parameters())
        for name in ("mean", "std"):
            self.register_buffer(name, weight.new_tensor(model.pretrained_cfg[name]).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise SettingError(f"The batch holds {x.dtype}. Give floating-point RGB in 0–1: divide by 255.")
        return (x - self.mean) / self.std


def _stretched(x: Tensor, axis: int) -> Tensor:
    """Enlarge an axis that is shorter than fc6's window, exactly as timm's adaptive pooling does.

    Each output is the mean of one or two inputs. Having no branch on the size, this exports with free image size.
    """
    size = x.shape[axis]
    target: Any = torch.sym_max(size, WINDOW)
    edges = torch.arange(target, device=x.device) * size
    return (x.index_select(axis, edges // target) + x.index_select(axis, (edges + size - 1) // target)) / 2
