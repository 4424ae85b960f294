"""What a user calls a model: where its weights are, found without torch, and the model itself."""

# ruff: noqa: PTH111, PTH112, PTH113 (where a name is no valid path, os.path answers and pathlib raises)

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os.path import expanduser, isdir, isfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vggzoo.errors import SettingError, VggzooError, WeightsError, did_you_mean
from vggzoo.models.registry import zoo
from vggzoo.models.spec import Weights
from vggzoo.weights.folder import read_config, reading_in, weights_in
from vggzoo.weights.hub import CONFIG, WEIGHT_FILES, WEIGHTS, fetch, fetch_weights, first_line
from vggzoo.weights.trunk import fetch_trunk

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class ModelSource:
    """At most one of `folder`, `repo` and `weights` is set. With none, only timm can know the name."""

    given: str
    folder: Path | None = None
    repo: str | None = None
    """On the Hub, as owner/repo[@revision]."""
    weights: Weights | None = None
    """A plugin's."""

    @property
    def name(self) -> str:
        """Means the same weights from any working directory, and after a net's default weights have changed."""
        return str(self.folder.resolve()) if self.folder else self.weights.name if self.weights else self.given

    @property
    def title(self) -> str:
        """For others to read: the folders above a local model are nobody else's business."""
        return self.name if self.repo else Path(self.name).name

    def files(self, trunk: bool = False) -> list[Path]:
        """Those that a folder's or a plugin's weights come from, downloaded if need be. Empty for any other model.

        With `trunk`, only the convolutions are downloaded.
        """
        if self.weights:
            source = self.weights.source
            return [source if isinstance(source, Path) else (fetch_trunk if trunk else fetch_weights)(source)]
        return [self.folder / file for file in (CONFIG, *WEIGHT_FILES)] if self.folder else []

    def fetch_folder(self, weights: bool = True, trunk: bool = False) -> Path | None:
        """The model's folder, downloaded if it is on the Hub. None for a plain name."""
        if self.repo is None:
            return self.folder
        snapshot = fetch(self.repo, CONFIG).parent
        if weights:
            read_config(snapshot)  # refuse a stranger's model before its large download
            same_commit = f"{self.repo.partition('@')[0]}@{snapshot.name}"
            (fetch_trunk if trunk else fetch_weights)(same_commit)
        return snapshot


def resolve(name: str | Path) -> ModelSource:
    """The one place that reads a model's name: timm's or a plugin's, `hf-hub:owner/repo`, or a folder."""
    if isinstance(name, Path):
        return ModelSource(f"local-dir:{name}", folder=name)
    if name.startswith("hf-hub:"):
        return ModelSource(name, repo=name.removeprefix("hf-hub:"))
    path = Path(expanduser(name.removeprefix("local-dir:")))
    if name.startswith("local-dir:") or (name and isfile(path / CONFIG)):
        return ModelSource(name, folder=path)
    return ModelSource(name, weights=zoo().weights.get(name) or next(iter(zoo().weights_of(name)), None))


def load_model(name: str | Path, *, pretrained: bool = True, **options: Any) -> "nn.Module":
    """The model that `--model` names, in eval mode. `options` go to `timm.create_model`.

    With another `num_classes` the classifier is new, and nothing else is.
    """
    import timm

    from vggzoo.weights.tensors import read_state

    source, folder, config = _located(name, weights=pretrained)
    # A plugin's net checks its own weights. For others timm looks at no checksum, and with another number of classes
    # it would stop checking that the weights fill the net, so that change comes afterwards.
    classes = None
    if pretrained and config["architecture"] not in zoo().nets:
        classes = options.pop("num_classes", None)
        if not folder:
            options["pretrained_cfg_overlay"] = _downloaded(source.given) | options.get("pretrained_cfg_overlay", {})
        elif (file := weights_in(folder)).name == WEIGHTS:
            read_state(file)
    with _loading(name, config):
        model: Any = timm.create_model(f"local-dir:{folder}" if folder else source.given, pretrained, **options)
    if classes is not None and classes != model.num_classes:
        model.reset_classifier(classes)
    _describe(model, config)
    if not pretrained:  # random weights have no origin
        model.pretrained_cfg.pop("description", None)
        model.pretrained_cfg.pop("license", None)
    return model.eval()


def load_trunk(name: str | Path) -> "nn.Module":
    """The VGG that `--model` names, in eval mode and without its fc layers, which are neither fetched nor read."""
    import timm

    from vggzoo.models.factory import drop_fc_layers, fill_trunk

    source, folder, config = _located(name, trunk=True)
    model: Any
    if timm.models.is_model_in_modules(config["architecture"], ["vgg"]):  # ours and timm's
        with _loading(name, config):
            model = timm.create_model(f"local-dir:{folder}" if folder else source.given, device="meta")
            _describe(model, config)
            fill_trunk(model, derived=bool(source.weights and source.weights.derived))
    else:
        drop_fc_layers(model := load_model(name))
    return model.eval()


def in_trunk(layer: str | None) -> bool:
    """Whether a layer by the paper's names comes before fc6, as relu5_3 and pool5 do and relu7 does not."""
    return bool(layer and re.fullmatch(r"[a-z]+\d+_\d+|pool\d+", layer))


def load_through(name: str | Path, layers: Iterable[str]) -> "nn.Module":
    """The VGG that `--model` names, with its fc layers only if these layers need them."""
    return load_trunk(name) if all(map(in_trunk, layers)) else load_model(name)


def _located(name: str | Path, weights: bool = True, trunk: bool = False) -> tuple[ModelSource, Path | None, Any]:
    """What the name means, the model's folder if it has one, and its config."""
    import timm

    source = resolve(name)
    if source.folder and (source.given in timm.list_models() or source.given in timm.list_pretrained()):
        raise SettingError(f'"{name}" is both a model and a folder here. Write ./{name}, or rename the folder.')
    folder = source.fetch_folder(weights, trunk)
    return source, folder, read_config(folder) if folder else {"architecture": _architecture(source.given)}


@contextmanager
def _loading(name: str | Path, config: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except VggzooError:
        raise
    except Exception as error:
        raise WeightsError(
            f"Cannot load {name} as {config['architecture']} ({first_line(error)}). "
            "Its config or weights are damaged, out of reach or for another net: download or save them again."
        ) from error


def _describe(model: Any, config: Mapping[str, Any]) -> None:
    """Keep the class names only if they fit, and add how the training pictures were read."""
    names = model.pretrained_cfg.pop("label_names", ())
    if names and len(names) == getattr(model, "num_classes", 0):
        # timm also allows a dict from each output's index to its name.
        ordered = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else list(names)
        model.pretrained_cfg["label_names"] = ordered
    if reading := reading_in(config):  # timm could not read a `pretrained_cfg` that it had saved with a key of ours
        model.reading = reading


def public_recipe(value: Any, key: str = "") -> Any:
    """A recipe without the local paths of the models that it started from."""
    if isinstance(value, Mapping):
        return {key: public_recipe(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public_recipe(item, key) for item in value]
    is_path = isinstance(value, str) and (key == "model" or Path(value).is_absolute())
    return resolve(value).title if is_path and not resolve(value).weights else value


def _architecture(name: str) -> str:
    """The part of a timm name before its tag, both checked."""
    from timm.models import get_arch_pretrained_cfgs, is_model, list_models

    architecture, dot, tag = name.partition(".")
    if is_model(architecture):
        tags = [tagged.partition(".")[2] for tagged in get_arch_pretrained_cfgs(architecture) if "." in tagged]
        if not dot or tag in tags:
            return architecture
        if not (isfile(name) or isdir(name)):  # as vgg16.pth is
            choice = f"Its tags: {', '.join(tags)}." if tags else "It has none; leave the tag out."
            raise SettingError(f'{architecture} has no weights tagged "{tag}". {choice}')
    if isfile(name):
        fault = f"{name} is a file. Name its model folder, or make one with `vggzoo weights import {name} --out DIR`."
    elif isdir(name):
        fault = f"The folder {name} has no {CONFIG}. Name one that `vggzoo train` or `vggzoo weights import` wrote."
    elif "/" in name:
        fault = f"There is no folder {name}. For a repository on the Hub, write hf-hub:owner/repo."
    else:
        hint = did_you_mean(name.lower(), zoo().nets) or did_you_mean(name.lower(), list_models())
        fault = f'There is no model or folder "{name}".{hint} `vggzoo models` lists the nets.'
    raise SettingError(fault)


def _downloaded(name: str) -> dict[str, str]:
    """Fetch one of timm's own models here, where an unreachable Hub is reported at once, and point timm at the file."""
    from timm.models import get_pretrained_cfg

    config = get_pretrained_cfg(name)
    if not (config and config.has_weights):
        raise WeightsError(f"{name} has no weights. `vggzoo models` lists our nets that have.")
    if config.hf_hub_id and not (config.hf_hub_filename or config.file):
        return {"file": str(fetch_weights(config.hf_hub_id))}
    return {}
