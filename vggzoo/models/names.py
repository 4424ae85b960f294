"""The paper's names for a net's layers: conv3_3, relu3_3, pool5, fc7, relu7."""

from typing import Any

from torch import nn

from vggzoo.errors import SettingError, did_you_mean

_KINDS = {nn.Conv2d: "conv", nn.BatchNorm2d: "bn", nn.ReLU: "relu"}


def named_layers(model: Any) -> dict[str, nn.Module]:
    """The layers of one of our VGGs or timm's, in the order they run, without dropout and global pooling.

    Of a model without timm's fc layers (torchvision's, or one that timm has pruned), the convolutional part.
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
    hidden: Any = getattr(model, "pre_logits", None)
    if hasattr(hidden, "fc1"):
        layers |= {"fc6": hidden.fc1, "relu6": hidden.act1, "fc7": hidden.fc2, "relu7": hidden.act2}
        if model.num_classes:
            layers["fc8"] = model.head.fc
    return layers


def _has_plain_trunk(model: Any) -> bool:
    trunk = getattr(model, "features", None)
    return isinstance(trunk, nn.Sequential) and not any(list(layer.children()) for layer in trunk)


def layers_through(model: nn.Module, last: str) -> dict[str, nn.Module]:
    """`named_layers` from the first to the one called `last`."""
    layers = named_layers(model)
    if last not in layers:
        raise SettingError(f'There is no layer "{last}".{did_you_mean(last, layers)} The layers: {", ".join(layers)}.')
    names = list(layers)
    return {name: layers[name] for name in names[: names.index(last) + 1]}
