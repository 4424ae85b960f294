"""The weights and the preprocessing that a stage starts from."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import timm.models
import torch
from torch import nn

from vggzoo.errors import SettingError
from vggzoo.models.layers import named_layers
from vggzoo.models.load import load_model
from vggzoo.models.outputs import BOX_OUTPUTS, labels_of, output_names
from vggzoo.training.pictures import Colours
from vggzoo.training.recipe import Recipe, Stage

_INITS = {
    "normal": partial(nn.init.normal_, std=0.01),
    "glorot": nn.init.xavier_uniform_,
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
}


def starting_model(stage: Stage, classes: Sequence[str], colours: Colours, previous: Path | None, seed: int) -> Any:
    """The net on the CPU. Its `pretrained_cfg` holds the preprocessing, and the origin of any weights it inherits."""
    torch.manual_seed(seed)
    outputs = outputs_of(stage, classes)
    if stage.start == "previous":
        return _with_outputs(load_model(str(previous)), outputs)
    if stage.start == "pretrained":
        return _with_outputs(_vgg(stage.model, pretrained=True), outputs)

    model = _vgg(stage.model, pretrained=False, num_classes=len(outputs))
    for layer in _weighted(model).values():
        _INITS[stage.init](layer.weight)  # type: ignore[operator]
        nn.init.zeros_(layer.bias)
    if stage.init == "kaiming":  # its gain is meant for layers that ReLU follows
        _INITS["normal"](model.head.fc.weight)  # type: ignore[operator]
    deviation = colours.deviation if stage.standardise else [1 / 255] * 3
    config = {"mean": colours.mean, "std": deviation, "description": None, "license": None}
    if stage.start == "shallower":
        shallow = load_model(str(previous))
        for ours, theirs in _shared_layers(model, shallow, stage):
            ours.load_state_dict(theirs.state_dict())
        config = {key: shallow.pretrained_cfg.get(key) for key in config}  # type: ignore[union-attr,operator]
    model.pretrained_cfg = model.pretrained_cfg | config
    return model


def outputs_of(stage: Stage, classes: Sequence[str]) -> list[str]:
    """The names of fc8's outputs."""
    return list(classes) if stage.regress == "none" else output_names(classes, per_class=stage.regress == "per-class")


def _with_outputs(model: Any, outputs: list[str]) -> Any:
    """fc8 keeps its rows if it has one for every output: a synset's, or a shared regressor's for each class's box."""
    rows = {name: row for row, name in enumerate(labels_of(model.pretrained_cfg, model.num_classes) or ())}
    wanted = [name.rpartition(": ")[2] for name in outputs] if tuple(rows) == BOX_OUTPUTS else outputs
    old = model.head.fc.state_dict()
    model.reset_classifier(len(outputs))
    if all(name in rows for name in wanted):
        model.head.fc.load_state_dict({key: tensor[[rows[name] for name in wanted]] for key, tensor in old.items()})
    else:
        nn.init.normal_(model.head.fc.weight, std=0.001)  # small, so that its first errors spare the layers below
        nn.init.zeros_(model.head.fc.bias)
    return model


def check_models(recipe: Recipe) -> None:
    """Refuse now a net that a later stage could not start from, not after days of the earlier ones."""
    with torch.device("meta"):
        outlines = [_vgg(stage.model, pretrained=False, num_classes=2) for stage in recipe.stages]
    for (_, shallow), (stage, deep) in pairwise(zip(recipe.stages, outlines, strict=True)):
        if stage.start == "shallower":
            _shared_layers(deep, shallow, stage)


def freeze(model: Any, tune: str) -> None:
    """Leave gradients to the layers that `Stage.tune` names."""
    model.requires_grad_(tune == "all")
    model.pre_logits.requires_grad_(tune != "fc8")
    model.head.requires_grad_(True)


def _vgg(name: str, **options: Any) -> Any:
    model = load_model(name, **options)
    if not isinstance(model, timm.models.VGG):
        raise SettingError(f"{name} is not a VGG. `vggzoo models` lists the nets that can be trained.")
    return model


def _weighted(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in named_layers(model).items() if isinstance(layer, nn.Conv2d | nn.Linear)}


def _shared_layers(deep: Any, shallow: Any, stage: Stage) -> list[tuple[nn.Module, nn.Module]]:
    """Section 3.1: A's first four convolutions and its three fc layers, matched by name since their places differ."""
    ours, theirs = _weighted(deep), _weighted(shallow)
    names = [*[name for name in theirs if name.startswith("conv")][:4], "fc6", "fc7", "fc8"]
    for name in names:
        if name not in ours or ours[name].weight.shape != theirs[name].weight.shape:
            raise SettingError(
                f"{stage.model} cannot start from {shallow.pretrained_cfg['architecture']}: {name} does not fit. "
                "Name a shallow net of the same widths with --set STAGE.model=NAME, or use the recipe ilsvrc-glorot."
            )
    return [(ours[name], theirs[name]) for name in names]
