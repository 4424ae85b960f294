"""What a net's outputs stand for: ImageNet's classes, a user's own, or the parts of a box."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from vggzoo.data.samples import SYNSET
from vggzoo.errors import DataError, RunError, WeightsError, did_you_mean
from vggzoo.files import cache_folder, write_text

BOX_OUTPUTS = ("centre x", "centre y", "width", "height")
"""What a box regressor's outputs are called, where a classifier's are named for classes."""


def labels_of(config: Mapping[str, Any], outputs: int) -> list[str] | None:
    """The labels that a model's `pretrained_cfg` names. A thousand outputs without any are ImageNet's synsets."""
    names = list(config.get("label_names") or ())
    if outputs == 1000 and names in ([], list(imagenet_classes().values())):
        return list(imagenet_classes())
    return names or None


def is_regressor(labels: Sequence[str] | None) -> bool:
    return labels is not None and tuple(name.rpartition(": ")[2] for name in labels[-4:]) == BOX_OUTPUTS


def is_ilsvrc(labels: Sequence[str]) -> bool:
    return len(labels) == 1000 and set(labels) == set(imagenet_classes())


def spelt_out(label: str) -> str:
    """A synset's words, or any other label as it is."""
    return imagenet_classes().get(label, label) if SYNSET.fullmatch(label) else label


def outputs_for(classes: Sequence[str], labels: Sequence[str] | None, model: str) -> dict[str, int]:
    """The output that stands for each of a data set's `classes`. They are matched by name, never by their order."""
    if labels is None:
        raise WeightsError(
            f'{model} does not say what its classes are. List them in its config.json as "label_names", in the order '
            "of its outputs."
        )
    outputs = {label: output for output, label in enumerate(labels)}
    if len(outputs) < len(labels):
        raise WeightsError(f"{model} gives two of its outputs one name. Tell them apart in its config.json.")
    if strangers := [name for name in classes if name not in outputs]:
        fix = (
            "It knows ILSVRC's, which must be named as synsets, such as n01440764. For other classes, "
            "train a model with `vggzoo train finetune` or an SVM with `vggzoo extract --svm`."
            if is_ilsvrc(labels)
            else f"Its classes are {', '.join(labels[:10])}{' and others' * (len(labels) > 10)}."
            + did_you_mean(strangers[0], labels)
        )
        raise DataError(
            f'{model} does not know {len(strangers)} of the {len(classes)} classes, such as "{strangers[0]}". {fix}'
        )
    return {name: outputs[name] for name in classes}


@cache
def imagenet_classes() -> dict[str, str]:
    """Each synset with its words, in the order of a net's outputs."""
    folder = cache_folder()
    with suppress(OSError, ValueError):
        if folder:
            return json.loads((folder / "imagenet.json").read_bytes())

    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    classes = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
    with suppress(OSError, RunError):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / "imagenet.json", json.dumps(classes))
    return classes


def output_names(classes: Sequence[str], per_class: bool) -> list[str]:
    return [f"{name}: {part}" for name in classes for part in BOX_OUTPUTS] if per_class else list(BOX_OUTPUTS)
