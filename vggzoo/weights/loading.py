"""Any timm model from a name, a folder or the Hub, with a short message for whatever goes wrong."""

# ruff: noqa: PTH112, PTH113 (where a name is no valid path, os.path answers and pathlib raises)

from collections.abc import Iterable
from os.path import isdir, isfile
from pathlib import Path
from typing import Any

import timm
from timm.models import get_arch_pretrained_cfgs, get_pretrained_cfg
from torch import nn

from vggzoo.errors import SettingError, VggzooError, WeightsError, did_you_mean
from vggzoo.weights.folder import read_config, reading_in, weights_in
from vggzoo.weights.hub import CONFIG, WEIGHTS, fetch, fetch_weights, first_line, local_folder
from vggzoo.weights.state import read_state


def folder_of(name: str | Path, *, weights: bool = True) -> Path | None:
    """The folder that `name` stands for, downloaded if it is on the Hub. None for a plain model name."""
    if isinstance(name, Path):
        return name
    if name.startswith("hf-hub:"):
        hub = name.removeprefix("hf-hub:")
        snapshot = fetch(hub, CONFIG).parent
        if weights:
            read_config(snapshot)  # refuse a stranger's model before its large download
            fetch_weights(f"{hub.partition('@')[0]}@{snapshot.name}")  # the same commit as the config
        return snapshot
    path = local_folder(name)
    if path and (name in timm.list_models() or name in timm.list_pretrained()):
        raise SettingError(f'"{name}" is both a model and a folder here. Write ./{name}, or rename the folder.')
    return path


def load(name: str | Path, ours: Iterable[str], pretrained: bool, **options: Any) -> nn.Module:
    """`registry.load_model`. `ours` are the plugins' nets, which check their own weights."""
    if folder := folder_of(name, weights=pretrained):
        config, identifier = read_config(folder), f"local-dir:{folder}"
        architecture, reading = config["architecture"], reading_in(config)
        if pretrained and (file := weights_in(folder)).name == WEIGHTS and architecture not in ours:
            read_state(file)  # timm will not look at its checksum
    else:
        identifier, reading = str(name), None
        architecture = _architecture(identifier, ours)
    # For another number of classes timm would stop checking that the weights fill the net, so that comes afterwards.
    strange = pretrained and architecture not in ours
    classes = options.pop("num_classes", None) if strange else None
    if strange and not folder:
        options["pretrained_cfg_overlay"] = _downloaded(identifier) | options.get("pretrained_cfg_overlay", {})
    try:
        model: Any = timm.create_model(identifier, pretrained=pretrained, **options)
    except VggzooError:
        raise
    except Exception as error:
        raise WeightsError(
            f"Cannot load {name} as {architecture} ({first_line(error)}). "
            "Its config or weights are damaged, out of reach or for another net: download or save them again."
        ) from error
    if classes is not None and classes != model.num_classes:
        model.reset_classifier(classes)
    names = model.pretrained_cfg.pop("label_names", ())
    if names and len(names) == getattr(model, "num_classes", 0):
        # timm also allows a dict from each output's index to its name.
        ordered = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else list(names)
        model.pretrained_cfg["label_names"] = ordered
    if reading:  # timm could not read a `pretrained_cfg` that it had saved with a key of ours
        model.reading = reading
    if not pretrained:  # random weights have no origin
        model.pretrained_cfg.pop("description", None)
        model.pretrained_cfg.pop("license", None)
    return model.eval()


def _architecture(name: str, ours: Iterable[str]) -> str:
    """The part of a timm name before its tag, both checked."""
    architecture, dot, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise SettingError(_unknown(name, ours))
    tags = [tagged.partition(".")[2] for tagged in get_arch_pretrained_cfgs(architecture) if "." in tagged]
    if dot and tag not in tags:
        if isfile(name) or isdir(name):  # vgg16.pth
            raise SettingError(_unknown(name, ours))
        choice = f"Its tags: {', '.join(tags)}." if tags else "It has none; leave the tag out."
        raise SettingError(f'{architecture} has no weights tagged "{tag}". {choice}')
    return architecture


def _unknown(name: str, ours: Iterable[str]) -> str:
    if isfile(name):
        return f"{name} is a file. Name its model folder, or make one with `vggzoo weights import {name} --out DIR`."
    if isdir(name):
        return f"The folder {name} has no {CONFIG}. Name one that `vggzoo train` or `vggzoo weights import` wrote."
    if "/" in name:
        return f"There is no folder {name}. For a repository on the Hub, write hf-hub:owner/repo."
    hint = did_you_mean(name.lower(), ours) or did_you_mean(name.lower(), timm.list_models())
    return f'There is no model or folder "{name}".{hint} `vggzoo models` lists the nets.'


def _downloaded(name: str) -> dict[str, str]:
    """Fetch one of timm's own models here, where an unreachable Hub is reported at once, and point timm at the file."""
    config = get_pretrained_cfg(name)
    if not (config and config.has_weights):
        raise WeightsError(f"{name} has no weights. `vggzoo models` lists our nets that have.")
    if config.hf_hub_id and not (config.hf_hub_filename or config.file):
        return {"file": str(fetch_weights(config.hf_hub_id))}
    return {}
