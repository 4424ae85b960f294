"""A net's layers by the paper's names (conv3_3, relu3_3, pool5, fc7), and any of them as a differentiable module."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import cycle, islice, pairwise
from statistics import fmean
from types import MethodType
from typing import Any, Self

import torch
from timm.layers import ClassifierHead
from timm.models.vgg import VGG, ConvMlp
from torch import Tensor, nn

from vggzoo.errors import SettingError, did_you_mean
from vggzoo.models import vgg
from vggzoo.paper import WINDOW

_TOO_BRIGHT, _MOST_TOO_BRIGHT = 10, 0.01
"""A batch is taken for 0–255 if more than this share of it exceeds this value. No generator overshoots so far."""
_WRONG_RANGE = "The batch looks like 0–255, and normalise=True takes RGB in 0–1. Divide it by 255."

_KINDS = {nn.Conv2d: "conv", nn.BatchNorm2d: "bn", nn.ReLU: "relu"}
_FC_LAYERS = "fc6", "relu6", "fc7", "relu7", "fc8"


class Layers(nn.Module):
    """A module that maps a batch (n, 3, h, w) to a dict of a VGG's layers, differentiably.

    Args:
        model: It is copied, up to the last layer asked for and without dropout.
        names: The paper's: `conv3_3` is before its ReLU, and `relu3_3` after.
        normalise: Whether to take RGB in 0–1, and not what `model` takes.
        frozen: Whether its weights need no gradient, and it stays in eval mode.
        allow_untrained: Whether, frozen, it runs on weights that were never trained.

    Example:
        >>> maps = vggzoo.Layers(model, ["relu3_3"], normalise=True)(torch.rand(1, 3, 64, 64))["relu3_3"]
    """

    def __init__(
        self,
        model: Any,
        names: str | Sequence[str],
        *,
        normalise: bool = False,
        frozen: bool = True,
        allow_untrained: bool = False,
    ) -> None:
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
        # Refused only when it runs, since the weights may yet come with the checkpoint of a module that holds it.
        self._untrained = frozen and not allow_untrained and _is_untrained(model.features) and _is_untrained(self)
        self.register_load_state_dict_post_hook(Layers._look_again)

    def _look_again(self, _: object = None) -> None:
        self._untrained = self._untrained and _is_untrained(self)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if self._untrained and not any(weight.requires_grad for weight in self.parameters()):
            if not torch.compiler.is_compiling():
                self._look_again()
            if self._untrained:
                raise SettingError(
                    "This net was never trained. Create it with pretrained=True, or load its weights before making "
                    "Layers of it. If random weights are what you want, pass allow_untrained=True."
                )
        x = self.normalise(x)
        found = {}
        for name, layer in self.layers.items():
            if name == "fc6":
                x = _stretched(_stretched(x, 2), 3)
            x = layer(x)
            if name in self.names:
                found[name] = x
        return {name: found[name] for name in self.names}


def _is_untrained(part: nn.Module) -> bool:
    """vggzoo, timm and torchvision all start from zero biases, and from filters that are white noise.

    Training moves the biases and, where it has none to move, still makes neighbouring taps of a filter alike.
    """
    weights = {name: weight.detach() for name, weight in part.named_parameters()}
    biases = [weight for name, weight in weights.items() if name.endswith("bias")]
    if not biases or any(bias.is_meta or bias.any() for bias in biases):
        return False
    filters = (weight[:64].float() for weight in weights.values() if weight.ndim == 4 and weight.shape[3] > 1)
    products = (taps[..., 1:] * taps[..., :-1] for taps in filters)
    return all(one.sum().abs() < 5 * one.norm() for one in products)  # within five standard deviations of zero


def input_statistics(model: Any) -> tuple[tuple[float, ...], ...]:
    """The mean and the deviation of each channel that a timm model takes, for pictures in 0–1.

    Its config keeps those of RGB whatever `in_chans` is. timm adds up the colours' filters for a grey net, and repeats
    them for other counts, and the statistics follow.
    """
    channels = getattr(model, "in_chans", 3)
    given = (model.pretrained_cfg[name] for name in ("mean", "std"))
    return tuple((fmean(values),) if channels == 1 else tuple(islice(cycle(values), channels)) for values in given)


class Normalise(nn.Module):
    """From RGB in 0–1 to what a model's weights were trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not hasattr(model, "pretrained_cfg"):
            raise SettingError("This model does not say how its input is normalised. Make it with timm.create_model.")
        weight = next(model.parameters())
        for name, values in zip(("mean", "std"), input_statistics(model), strict=True):
            self.register_buffer(name, weight.new_tensor(values).view(-1, 1, 1), persistent=False)
        self._batches = 0

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise SettingError(f"The batch holds {x.dtype}. Give floating-point RGB in 0–1: divide by 255.")
        self._check_range(x)
        return (x - self.mean) / self.std

    def _check_range(self, x: Tensor) -> None:
        """A graph that is saved gets no check. One that is compiled gets a check that needs no answer from the GPU."""
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            return
        if torch.compiler.is_compiling():
            torch._assert_async(~_is_too_bright(x), _WRONG_RANGE)
            return
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        # Reading the answer makes the host wait for a GPU, so there only the first batches are checked, and then a few.
        if x.is_cpu or self._batches < 8 or self._batches % 101 == 0:
            with suppress(RuntimeError):  # under vmap and on the meta device there is no answer to read
                if _is_too_bright(x):
                    raise SettingError(_WRONG_RANGE)
        self._batches += 1


def _is_too_bright(x: Tensor) -> Tensor:
    return (x > _TOO_BRIGHT).sum() > _MOST_TOO_BRIGHT * x.numel()


def _stretched(x: Tensor, axis: int) -> Tensor:
    """Enlarge an axis that is shorter than fc6's window, exactly as timm's adaptive pooling does.

    Each output is the mean of one or two inputs. Having no branch on the size, this exports with free image size.
    """
    size = x.shape[axis]
    target: Any = torch.sym_max(size, WINDOW)
    edges = torch.arange(target, device=x.device) * size
    return (x.index_select(axis, edges // target) + x.index_select(axis, (edges + size - 1) // target)) / 2


def named_layers(model: Any) -> dict[str, nn.Module]:
    """The layers of one of our VGGs or timm's, in the order they run, without dropout and global pooling.

    Only those that run as timm runs them have names. So of torchvision's model, of one that timm has pruned, and of
    one with a `forward` or `pre_logits` of its own, they are the convolutional part.
    """
    if not _has_plain_trunk(model):
        raise SettingError(
            f"The paper's layer names need a whole VGG, not a {type(model).__name__}. `vggzoo models` lists the nets."
        )
    layers: dict[str, nn.Module] = {}
    block, depth = 1, 0
    for layer in model.features:
        if isinstance(layer, nn.MaxPool2d):
            layers[f"pool{block}"] = layer
            block, depth = block + 1, 0
        else:
            kind = next((name for base, name in _KINDS.items() if isinstance(layer, base)), "lrn")
            depth += kind == "conv"
            layers[f"{kind}{block}_{depth}"] = layer
    if _has_timms_forward(model) and runs_as(hidden := model.pre_logits, ConvMlp):
        layers |= {"fc6": hidden.fc1, "relu6": hidden.act1, "fc7": hidden.fc2, "relu7": hidden.act2}
        if model.num_classes and runs_as(model.head, ClassifierHead):
            layers["fc8"] = model.head.fc
    return layers


def runs_as(module: nn.Module, kind: type[nn.Module], methods: Iterable[str] = ("forward",)) -> bool:
    """Whether `module` is a `kind` in which neither a subclass nor the instance has replaced these methods."""
    return isinstance(module, kind) and all(
        getattr(module, name) == MethodType(getattr(kind, name), module) for name in (*methods, "__call__")
    )


def _has_timms_forward(model: nn.Module) -> bool:
    kind = vgg.VGG if isinstance(model, vgg.VGG) else VGG
    return runs_as(model, kind, ("forward", "forward_features", "forward_head"))


def _has_plain_trunk(model: Any) -> bool:
    trunk: Any = getattr(model, "features", None)
    return runs_as(trunk, nn.Sequential) and not any(list(layer.children()) for layer in trunk)


def layers_through(model: nn.Module, last: str) -> dict[str, nn.Module]:
    """`named_layers` from the first to the one called `last`."""
    layers = named_layers(model)
    if last in _FC_LAYERS and last not in layers and isinstance(model, VGG) and model.num_classes:
        raise SettingError(
            f'This {type(model).__name__} has a forward, pre_logits or head of its own, so it has no layer "{last}". '
            f"Its last by the paper's names is {list(layers)[-1]}."
        )
    if last not in layers:
        raise SettingError(f'There is no layer "{last}".{did_you_mean(last, layers)} The layers: {", ".join(layers)}.')
    names = list(layers)
    return {name: layers[name] for name in names[: names.index(last) + 1]}
