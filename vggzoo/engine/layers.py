"""`vggzoo.Layers`: any layers of a VGG as a differentiable module. Frozen and on a CPU, it runs on the engine."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.engine.autograd import RangeChecking, is_ordinary, tapped
from vggzoo.engine.build import check_precision
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.cpu.ops import fingerprint
from vggzoo.engine.cpu.trunk import CpuTrunk, can_stream
from vggzoo.engine.lower import plain_start
from vggzoo.engine.plan import Plan, fuse, fuse_through, stride
from vggzoo.errors import SettingError
from vggzoo.models.layers import UNTRAINED, input_statistics, is_untrained, layers_through
from vggzoo.models.load import load_through
from vggzoo.paper import WINDOW

_TOO_BRIGHT, _MOST_TOO_BRIGHT = 10, 0.01
"""A batch is taken for 0–255 if more than this share of it exceeds this value. No generator overshoots so far."""
_WRONG_RANGE = "The batch looks like 0–255, and normalise=True takes RGB in 0–1. Divide it by 255."


@dataclass(frozen=True)
class _Packed:
    trunk: CpuTrunk
    outputs: list[str]
    """The last is where torch takes over."""
    made_from: object


class Layers(nn.Module):
    """A module that maps a batch (n, 3, h, w) to a dict of a VGG's layers, differentiably.

    Args:
        model: A model's name, or a module, which is copied up to the last layer asked for and without dropout.
        names: The paper's: `conv3_3` is before its ReLU, and `relu3_3` after.
        normalise: Whether to take RGB in 0–1, and not what `model` takes.
        frozen: Whether its weights need no gradient, and it stays in eval mode.
        allow_untrained: Whether, frozen, it runs on weights that were never trained.
        precision: That of the engine, which runs frozen layers on a CPU: "fp32", or "auto" for the quickest.

    Example:
        >>> maps = vggzoo.Layers("vgg_d_repro", ["relu3_3"], normalise=True)(torch.rand(1, 3, 64, 64))["relu3_3"]
    """

    precision, _untrained = "fp32", False
    _packed: _Packed | None = None

    def __init__(
        self,
        model: Any,
        names: str | Sequence[str],
        *,
        normalise: bool = False,
        frozen: bool = True,
        allow_untrained: bool = False,
        precision: str = "fp32",
    ) -> None:
        super().__init__()
        self.names = [names] if isinstance(names, str) else list(names)
        if not self.names:
            raise SettingError('Name at least one layer, such as "relu3_3".')
        check_precision(precision)
        model = load_through(model, self.names) if isinstance(model, str | Path) else model
        layers = deepcopy(max((layers_through(model, name) for name in self.names), key=len))
        for before, name in pairwise(layers):
            if isinstance(relu := layers[name], nn.ReLU):
                relu.inplace = before not in self.names  # or it would overwrite the convolution that was asked for
        if "fc8" in layers:
            layers["fc8"] = nn.Sequential(deepcopy(model.head.global_pool), layers["fc8"])
        self.normalise = Normalise(model) if normalise else nn.Identity()
        self.layers = nn.ModuleDict(layers)
        self.frozen, self.precision = frozen, precision
        self.requires_grad_(not frozen).train(model.training)
        # Refused only when it runs, since the weights may yet come with the checkpoint of a module that holds it.
        self._untrained = frozen and not allow_untrained and is_untrained(model.features) and is_untrained(self)
        self.register_load_state_dict_post_hook(Layers._look_again)

    def _look_again(self, _: object = None) -> None:
        self._untrained = self._untrained and is_untrained(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if self._untrained and not any(weight.requires_grad for weight in self.parameters()):
            if not torch.compiler.is_compiling():
                self._look_again()
            if self._untrained:
                raise SettingError(UNTRAINED)
        x, found, done = self.normalise(x), {}, 0
        if packed := self._on_engine(x):
            ends = [list(self.layers).index(name) + 1 for name in packed.outputs]
            plain_parts = [partial(self._plain_part, *both) for both in pairwise([0, *ends])]
            maps = tapped(packed.trunk, plain_parts, x)
            found, x, done = dict(zip(packed.outputs, maps, strict=True)), maps[-1], ends[-1]
        found |= self._in_torch(x, self.names, done, None)
        return {name: found[name] for name in self.names}

    def _in_torch(self, x: Tensor, names: Sequence[str], start: int, stop: int | None) -> dict[str, Tensor]:
        found = {}
        for name, layer in list(self.layers.items())[start:stop]:
            if name == "fc6":
                x = _stretched(_stretched(x, 2), 3)
            x = layer(x)
            if name in names:
                found[name] = x
        return found

    def _plain_part(self, start: int, stop: int, x: Tensor) -> Tensor:
        last = list(self.layers)[stop - 1]
        return self._in_torch(x, [last], start, stop)[last]

    def _on_engine(self, x: Tensor) -> _Packed | None:
        """As many of the first layers as the engine can run on this batch, packed as they are now."""
        if torch.compiler.is_compiling() or not is_ordinary(x):
            return None
        numbers, weights = this_processor().formats.get(self.precision), [*self.parameters(), *self.buffers()]
        is_usual = x.dtype == torch.float32 and x.ndim == 4
        if not (numbers and is_usual and self.frozen) or torch.is_autocast_enabled("cpu"):
            return None
        if any(one.requires_grad or not one.is_cpu or one.dtype not in (torch.float32, torch.int64) for one in weights):
            return None
        layers = dict(islice(self.layers.items(), plain_start(self.layers.values())))
        made_from = self.precision, [*self.names], [*map(_state, layers.values())]
        if not (self._packed and self._packed.made_from == made_from):
            layers = dict(takewhile(lambda item: _can_stream(*item, x.shape[1]), layers.items()))
            if not layers:
                return None
            outputs = [name for name in layers if name in self.names or name == list(layers)[-1]]
            gain = np.ones(weights[0].shape[1], np.float32)
            plan = Plan(gain, 0 * gain, *fuse_through(layers, outputs))
            self._packed = _Packed(CpuTrunk(plan, numbers), outputs, made_from)
        plan = self._packed.trunk.plan
        return self._packed if x.shape[1] == len(plan.gain) and min(x.shape[2:]) >= stride(plan.steps) else None


def _can_stream(name: str, layer: nn.Module, channels: int) -> bool:
    if isinstance(layer, nn.BatchNorm2d) and layer.training:
        return False
    return can_stream(fuse({name: layer})[0], channels)


def _state(layer: nn.Module) -> object:
    """With a fingerprint of each tensor, since a change that is made through `.data` leaves no other trace."""
    words = (one.numpy().ravel("K").view(np.uint32) for one in layer.state_dict().values())
    return repr(layer), layer.training, [*map(fingerprint, words)]


class Normalise(RangeChecking):
    """From RGB in 0–1 to what a model's weights were trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        weight = next(model.parameters())
        for name, values in zip(("mean", "std"), input_statistics(model), strict=True):
            self.register_buffer(name, weight.new_tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise SettingError(f"The batch holds {x.dtype}. Give floating-point RGB in 0–1: divide by 255.")
        self._refuse_if(
            lambda: (x > _TOO_BRIGHT).sum() > _MOST_TOO_BRIGHT * x.numel(), x.device, SettingError, _WRONG_RANGE
        )
        return (x - self.mean) / self.std


def _stretched(x: Tensor, axis: int) -> Tensor:
    """Enlarge an axis that is shorter than fc6's window, exactly as timm's adaptive pooling does.

    Each output is the mean of one or two inputs. Having no branch on the size, this exports with free image size.
    """
    size = x.shape[axis]
    target: Any = torch.sym_max(size, WINDOW)
    edges = torch.arange(target, device=x.device) * size
    return (x.index_select(axis, edges // target) + x.index_select(axis, (edges + size - 1) // target)) / 2
