"""A net's layers by the paper's names (conv3_3, relu3_3, pool5, fc7), and what its input must be."""

from collections.abc import Iterable
from importlib import import_module
from inspect import unwrap
from itertools import cycle, islice
from statistics import fmean
from types import MethodType
from typing import Any

from timm.layers import ClassifierHead
from timm.models.vgg import VGG, ConvMlp
from torch import nn

from vggzoo.errors import SettingError, did_you_mean
from vggzoo.models import vgg

_KINDS = {nn.Conv2d: "conv", nn.BatchNorm2d: "bn", nn.ReLU: "relu"}
_FC_LAYERS = "fc6", "relu6", "fc7", "relu7", "fc8"
UNTRAINED = (
    "This net was never trained. Create it with pretrained=True, or load its weights first. "
    "If random weights are what you want, pass allow_untrained=True."
)


def __getattr__(name: str) -> Any:
    """A pickled `Layers` of an earlier release names this module."""
    if name not in ("Layers", "Normalise"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("vggzoo.engine.layers"), name)


def is_untrained(part: nn.Module) -> bool:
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
    if not hasattr(model, "pretrained_cfg"):
        raise SettingError("This model does not say how its input is normalised. Make it with timm.create_model.")
    channels = getattr(model, "in_chans", 3)
    given = (model.pretrained_cfg[name] for name in ("mean", "std"))
    return tuple((fmean(values),) if channels == 1 else tuple(islice(cycle(values), channels)) for values in given)


def named_layers(model: Any) -> dict[str, nn.Module]:
    """The layers of one of our VGGs or timm's, in the order they run, without dropout and global pooling.

    Only those that run as timm runs them have names. So of torchvision's model, of one that timm has pruned, and of
    one with a `forward` or `pre_logits` of its own, they are the convolutional part.
    """
    model = unwrap(model)  # as `accelerate` gives it for training
    if not _has_plain_trunk(model):
        raise SettingError(
            f"The paper's layer names need a whole VGG, not a {type(model).__name__}. `vggzoo models` lists the nets."
        )
    layers: dict[str, nn.Module] = {}
    block, depth = 1, 0
    for layer in model.features:
        if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d):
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
