"""From a torch module to the engine's steps. People change VGGs, and this is the one place that vets them.

What has a plain VGG's structure becomes steps, and the rest stays torch's. The two together must then give what the
module gives on a probe input.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from inspect import unwrap
from itertools import chain, islice, pairwise, takewhile
from typing import Any

import numpy as np
import torch
from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torchvision.models import VGG as TorchvisionVGG

from vggzoo.engine.plan import Convolution, Plan, Step, Stretch, fuse, fuse_through, stride
from vggzoo.errors import SettingError
from vggzoo.models.layers import input_statistics, layers_through, named_layers, runs_as
from vggzoo.models.vgg import LocalResponseNorm
from vggzoo.paper import WINDOW

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow turns RGB to grey
_HARMLESS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh),
    *(nn.Identity, nn.Dropout, nn.Dropout2d, LocalResponseNorm),
)
_TOLERANCE = 1e-3
"""Of the output's norm. Both sides of the comparison run in fp32, whatever the model's type and the engine's."""


class Steps(nn.Module):
    """The place in a lowered module where the engine works. Until it is given one, torch runs the steps."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x.contiguous()  # a user's forward may call `view`


def lower(model: Any) -> Any:
    """A module that gives what `model` gives in eval mode, in fp32 on the CPU. Its `features` are `Steps`.

    It shares the model's weights where it can, and the model is left as it was.
    """
    _check_trunk(model := unwrap(model))
    lowered = _lower_whole(model)
    if lowered is None:
        lowered = _eval_copy(model)
        lowered.features = Steps(trunk_steps(model))
    _compare(model, lowered)
    return lowered


def plan_for(model: Any, outputs: Sequence[str], pooling: nn.Module | None = None) -> Plan:
    """From RGB in 0–255 to these layers, by the paper's names, in the order they run. fc8 is each position's logits.

    A `pooling` takes the place of the model's own.
    """
    layers = max((layers_through(model, name) for name in outputs), key=len)
    if "fc6" in layers and not has_steps_through(model, last := list(layers)[-1]):
        raise SettingError(f"The engine cannot run {last} of this {type(model).__name__}: its fc layers are changed.")
    lower(model)
    layers |= {name: pooling for name in layers if pooling and name.startswith("pool")}
    (first, *rest), ends = fuse_through(layers, outputs)
    assert isinstance(first, Convolution)
    gain, shift = input_scaling(model)
    if len(gain) == 1:  # a grey net's first convolution takes on the mixing of the colours
        first = replace(first, weight=first.weight * torch.from_numpy(LUMA)[:, None, None])
    return Plan(np.resize(gain, 3), np.resize(shift, 3), [first, *rest], ends)


def input_scaling(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """The gain and the shift that take each channel from 0–255 to the model's input."""
    mean, std = (np.array(values, np.float32) for values in input_statistics(model))
    if len(mean) not in (1, 3):
        raise SettingError(f"This model takes {len(mean)} channels, and pictures are read as RGB or grey.")
    return 1 / (255 * std), -mean / std


def trunk_steps(model: Any) -> list[Step]:
    """The steps of `model.features`."""
    return fuse(dict(islice(named_layers(model).items(), len(model.features))))


def plain_start(layers: Iterable[nn.Module]) -> int:
    """How many of these layers, from the first, are a plain VGG's and have no hooks."""
    pairs = pairwise([None, *layers])
    return len(list(takewhile(lambda pair: _fits_trunk(pair[1], pair[0]) and not is_watched(pair[1]), pairs)))


def is_watched(module: Any) -> bool:
    """Whether it has a hook on either pass."""
    return bool(_has_hooks(module) or module._backward_hooks or module._backward_pre_hooks)


def has_steps_through(model: Any, layer: str) -> bool:
    """Whether a timm VGG is plain up to "relu7" or "fc8". One that lacks a classifier is, as far as it goes."""
    layers = named_layers(model)
    if not _has_plain_fc_layers(layers):
        return False
    if layer != "fc8" or not model.num_classes:
        return True
    return "fc8" in layers and _is(model.head.global_pool, SelectAdaptivePool2d) and _is(layers["fc8"], nn.Linear)


def takes_maxima(model: Any) -> bool:
    """Whether a plain VGG's head pools by "max", "avgmax" or "catavgmax", none of which commutes with fc8."""
    return "max" in model.head.global_pool.pool_type.lower()


def _lower_whole(model: Any) -> nn.Module | None:
    """With the fc layers among the steps. None if they, or the way in which they are called, have been changed."""
    layers = named_layers(model)
    rest: nn.Module
    if isinstance(model, TorchvisionVGG):
        if not (head := _torchvision_head(model)):
            return None
        steps, rest = [*fuse(layers), *head], nn.Flatten()
    elif not _has_plain_fc_layers(layers):
        return None
    elif "fc8" in layers and has_steps_through(model, "fc8") and not takes_maxima(model):
        steps, rest = fuse(layers), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    else:
        steps, rest = fuse(layers_through(model, "relu7")), _eval_copy(model.head)
    return nn.Sequential(OrderedDict(features=Steps(steps), rest=rest))


def _torchvision_head(model: Any) -> list[Step] | None:
    """torchvision pools every map to fc6's window, and then has linear layers, which its users often replace."""
    passive = nn.Sequential, nn.Dropout, nn.Identity
    every = [part for _, part in model.classifier.named_modules(remove_duplicate=False)]
    parts = [part for part in every if not _is(part, *passive)]
    usual_pool = _is(model.avgpool, nn.AdaptiveAvgPool2d) and model.avgpool.output_size in (WINDOW, (WINDOW, WINDOW))
    if not (runs_as(model, TorchvisionVGG) and usual_pool and all(_is(part, nn.Linear, nn.ReLU) for part in parts)):
        return None
    head = fuse({str(index): part for index, part in enumerate(parts)})
    if not (head and isinstance(fc6 := head[0], Convolution)):
        return None
    head[0] = replace(fc6, weight=fc6.weight.reshape(len(fc6.bias), -1, WINDOW, WINDOW))
    return [Stretch(WINDOW, shrink=True), *head]


def _has_plain_fc_layers(layers: dict[str, nn.Module]) -> bool:
    return (
        "fc6" in layers
        and all(is_convolution(layers[name], padded=False) for name in ("fc6", "fc7"))
        and all(_is(layers[name], *_HARMLESS) for name in ("relu6", "relu7"))
    )


def _check_trunk(model: Any) -> None:
    layers = named_layers(model)
    for index, (before, layer) in enumerate(pairwise([None, *model.features])):
        # A layer that has no name has lost it to the next.
        if not (layer in layers.values() and _fits_trunk(layer, before)):
            raise SettingError(
                f"The engine cannot run features[{index}], {layer}: a plain VGG has no such layer there."
            )
    for name, module in model.named_modules():
        if _has_hooks(module):
            raise SettingError(f"The engine runs no hooks, and {name or 'the model'} has one. Remove it first.")


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _fits_trunk(layer: Any, before: nn.Module | None) -> bool:
    if _is(layer, nn.Conv2d) or before is None:
        return is_convolution(layer, padded=True)
    if _is(layer, nn.MaxPool2d, nn.AvgPool2d):
        given = layer.kernel_size, layer.stride, layer.padding, getattr(layer, "dilation", 1)
        return all(value in (usual, (usual, usual)) for value, usual in zip(given, (2, 2, 0, 1), strict=True))
    if _is(layer, nn.BatchNorm2d, nn.SyncBatchNorm):
        is_whole = all(one is not None for one in (layer.weight, layer.bias, layer.running_mean, layer.running_var))
        return isinstance(before, nn.Conv2d) and is_whole and layer.track_running_stats
    return _is(layer, *_HARMLESS)


def is_convolution(layer: Any, padded: bool) -> bool:
    if not _is(layer, nn.Conv2d):
        return False
    side = layer.kernel_size[0]
    given = layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.groups, layer.padding_mode
    return given == ((side, side), (side // 2 * padded,) * 2, (1, 1), (1, 1), 1, "zeros")


def _is(layer: nn.Module, *kinds: type[nn.Module]) -> bool:
    """A subclass may compute anything, and so may an instance that was given another `forward`."""
    return type(layer) in kinds and runs_as(layer, type(layer))


def _tensors(module: nn.Module) -> Iterable[Tensor]:
    """With those that are mere attributes, as a mean often is."""
    loose = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return chain(module.parameters(), module.buffers(), loose)


def _eval_copy(module: nn.Module) -> Any:
    """In fp32 on the CPU. Only parameters that are so already share their memory with the original's."""
    ready: dict[int, Any] = {}
    for tensor in _tensors(module):
        is_weight, dtype = isinstance(tensor, nn.Parameter), torch.float32 if tensor.is_floating_point() else None
        copy = tensor.detach().to("cpu", dtype, copy=not is_weight)
        ready[id(tensor)] = nn.Parameter(copy, requires_grad=False) if is_weight else copy
    try:
        copied = deepcopy(module, ready)
    except Exception as error:  # a user's attributes may be anything
        raise SettingError(f"The engine needs a copy of the {type(module).__name__}, which fails: {error}.") from error
    for part in copied.modules():
        for name in [name for name, value in vars(part).items() if isinstance(value, Tensor)]:
            part.register_buffer(name, vars(part).pop(name), persistent=False)  # so that it moves with the module
    copied.eval()
    return copied


class _Untouched(TorchFunctionMode):
    """A function set on a model may hold the model itself, and then a copy would run the original."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.tensors = set(map(id, _tensors(model)))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.tensors.isdisjoint(map(id, tree_leaves((args, kwargs)))):
            raise SettingError(
                "A function that was set on this model calls the original's layers, which the engine cannot replace. "
                "Make it a method of a subclass."
            )
        return func(*args, **(kwargs or {}))


def _compare(model: Any, lowered: Any) -> None:
    name, steps = type(model).__name__, lowered.features.steps

    def run(module: nn.Module, shape: Sequence[int]) -> Any:
        """The output, or whatever a user's code raised."""
        x = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False), _Untouched(model):
            try:
                return module(4 * x - 2)
            except SettingError:
                raise
            except Exception as error:
                return error

    # The first is cheap, and yet long enough for two positions of fc6. A changed model may take only one of the others.
    channels, least = steps[0].weight.shape[1], stride(steps)
    shapes = (channels, least + 3, (WINDOW + 1) * least + 5), (channels, 224, 224), (channels, 32, 32), (1, 224, 224)
    reference, failures = _eval_copy(model), []
    for shape in shapes:
        if not isinstance(expected := run(reference, shape), Exception):
            break
        failures.append(expected)
    else:
        if isinstance(lowered, nn.Sequential):  # timm's global_pool="" breaks the classifier, but no layer before it
            return
        raise SettingError(f"This {name} cannot be checked, since it fails on a plain batch: {failures[1]!r}.")
    if isinstance(actual := run(lowered, shape), Exception):
        raise SettingError(
            f"The engine runs `features` as one piece, and this {name} then fails: {actual!r}. "
            "Let its forward call self.features(x), or use the model as it is."
        ) from actual
    if _differ(actual, expected):
        raise SettingError(
            f"On a probe input the engine does not give what this {name} gives: something has changed how its layers "
            "run. Use the model as it is."
        )


def _differ(actual: Any, expected: Any) -> bool:
    """Outputs that are not finite pass: damaged weights are reported where they are used."""
    ours, theirs = ([one.double() for one in tree_leaves(out) if isinstance(one, Tensor)] for out in (actual, expected))
    return [one.shape for one in ours] != [one.shape for one in theirs] or any(
        (one - other).norm() > _TOLERANCE * other.norm() for one, other in zip(ours, theirs, strict=True)
    )
