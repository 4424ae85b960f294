"""People change VGGs, as for segmentation. A change that the engine would overlook is refused here."""

from itertools import pairwise
from typing import Any

from torch import nn

from vggzoo.errors import SettingError
from vggzoo.models.names import named_layers
from vggzoo.models.vgg import LocalResponseNorm

_HARMLESS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    *(nn.Identity, nn.Dropout, nn.Dropout2d, LocalResponseNorm),
)


def check_plain(model: Any) -> None:
    layers = named_layers(model)
    for index, (before, layer) in enumerate(pairwise([None, *model.features])):
        # A layer that has no name has lost it to the next.
        if not (layer in layers.values() and _fits_trunk(layer, before)):
            raise _refusal(f"features[{index}]", layer)
    for name in ("fc6", "fc7"):
        if name in layers and not _is_convolution(layers[name], padded=False):
            raise _refusal(name, layers[name])
    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks:
            raise SettingError(f"accelerate runs no hooks, and {name or 'the model'} has one. Remove it first.")


def _fits_trunk(layer: Any, before: nn.Module | None) -> bool:
    kind = type(layer)  # a subclass may compute anything
    if kind is nn.Conv2d or before is None:
        return _is_convolution(layer, padded=True)
    if kind in (nn.MaxPool2d, nn.AvgPool2d):
        given = layer.kernel_size, layer.stride, layer.padding, getattr(layer, "dilation", 1)
        return all(value in (usual, (usual, usual)) for value, usual in zip(given, (2, 2, 0, 1), strict=True))
    if kind in (nn.BatchNorm2d, nn.SyncBatchNorm):
        return isinstance(before, nn.Conv2d) and layer.affine and layer.track_running_stats
    return kind in _HARMLESS


def _is_convolution(layer: nn.Module, padded: bool) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    side = layer.kernel_size[0]
    given = layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups, layer.padding_mode
    return given == ((side, side), (side // 2 * padded,) * 2, (1, 1), (1, 1), 1, "zeros")


def _refusal(place: str, layer: object) -> SettingError:
    return SettingError(f"accelerate cannot run {place}, {layer}: a plain VGG has no such layer there.")
