"""A trained SVM with all that is needed to use it, and its file."""

# ruff: noqa: PTH111, PTH117 (these are strings, and pathlib raises without a home)

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vggzoo.data.columns import NO_OPTIONS, ListOptions
from vggzoo.data.datasets import find_images, is_list, open_dataset
from vggzoo.data.images import UNRECORDED, PixelRange, Reading, UnreadableImage
from vggzoo.engine.load import whole_sha256
from vggzoo.errors import RunError, WeightsError
from vggzoo.features.descriptor import Describer, Settings
from vggzoo.files import replacing, write_text
from vggzoo.runs.rows import Item
from vggzoo.weights.hub import CONFIG

FORMAT = 3
FILE = "classifier.safetensors"

_MODEL_FOLDERS = ".models.json"


@dataclass(frozen=True)
class Classifier:
    weight: np.ndarray
    """(classes, width)"""
    bias: np.ndarray
    classes: Sequence[str]
    multi_label: bool
    settings: Settings
    sha256: Sequence[str]
    """Of each net's weights. From format 3, without the fc layers if the descriptor's layer comes before them."""
    reading: Reading
    """How its training pictures were read."""
    format: int = FORMAT

    def items(self, paths: Sequence[Path], options: ListOptions = NO_OPTIONS) -> list[Item]:
        """The pictures under `paths`. A classifier of boxes takes each box of a CSV list, and other pictures whole."""
        if not (self.settings.box and any(map(is_list, paths))):
            return list(map(Item, find_images(paths, options)))
        options = replace(options, label_column="none", split_column="none", group_column="none")
        items: list[Item] = []
        for path in paths:
            if is_list(path):
                listed = open_dataset(path, options=options)
                items += (Item(listed.file(sample), sample.box) for sample in listed.samples)
            else:
                items += map(Item, find_images([path]))
        return list(dict.fromkeys(items))

    def margins(
        self, items: Sequence[Item], device: str, precision: str, pixel_range: PixelRange | None = None
    ) -> Iterator[np.ndarray | UnreadableImage]:
        """For each item, a number for each class that is positive if it seems to be of it. Not probabilities."""
        describer = Describer(self.settings, device, precision)
        self.check(describer)
        reading = self.reading.applied_to([item.file for item in items], pixel_range)
        # Not `@`, whose threads would spin beside the engine's.
        return (
            row if isinstance(row, UnreadableImage) else np.einsum("cd,d", self.weight, row) + self.bias
            for row in describer(items, reading)
        )

    def check(self, describer: Describer) -> None:
        """Raise unless these are the nets that this classifier was trained on."""
        for net, sha256 in zip(describer.nets, self.sha256, strict=True):
            if sha256 != (net.sha256 if self.format >= 3 else whole_sha256(net)):
                raise WeightsError(
                    f"{net.name} no longer has the weights that this classifier was trained on. "
                    "Put them back, or run `vggzoo extract --svm` again."
                )

    def save(self, folder: Path) -> None:
        settings = replace(self.settings, models=_remember_models(folder, self.settings.models))
        about: dict[str, Any] = {
            **vars(self),
            "settings": vars(settings),
            "reading": self.reading.record(),
        }
        tensors = {name: np.ascontiguousarray(about.pop(name)) for name in ("weight", "bias")}
        text = json.dumps(about)
        with replacing(folder / FILE) as temporary:
            temporary.write_bytes(save(tensors, {"vggzoo": text, "crc32": _checksum(text, **tensors)}))

    @classmethod
    def load(cls, run: Path) -> "Classifier":
        """From a run's folder, or from the file itself."""
        path = run if run.is_file() else run / FILE
        if not path.is_file():
            raise RunError(f"There is no {FILE} in {run}. Give the --out folder of `vggzoo extract --svm`.")
        try:
            with safe_open(path, "numpy") as file:
                notes = file.metadata()
                about = json.loads(notes["vggzoo"])
                if about["format"] > FORMAT:
                    raise RunError(f"A later vggzoo wrote {path}. Upgrade vggzoo to read it.")
                weight, bias = file.get_tensor("weight"), file.get_tensor("bias")
            if notes["crc32"] != _checksum(notes["vggzoo"], weight, bias):
                raise ValueError("its checksum does not fit")
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"{path} is damaged ({error}). Run `vggzoo extract --svm` again.") from error
        reading = Reading.from_record(about["reading"]) if "reading" in about else UNRECORDED
        settings = Settings(**about["settings"] | {"models": _find_models(path.parent, about["settings"]["models"])})
        return cls(weight, bias, **about | {"settings": settings, "reading": reading})


def _checksum(text: str, weight: np.ndarray, bias: np.ndarray) -> str:
    return str(zlib.crc32(text.encode() + weight.astype("<f4").tobytes() + bias.astype("<f4").tobytes()))


def _seen_from(folder: Path, path: str) -> str:
    """The way from `folder` to an absolute `path`. Just its name if that leads through the root or the users' homes."""
    with suppress(ValueError):  # on another drive
        common, home = Path(os.path.commonpath([folder.resolve(), path])), Path(os.path.expanduser("~"))
        if common != common.parent and common not in home.parents:
            return Path(os.path.relpath(path, folder.resolve())).as_posix()
    return Path(path).name


def _remember_models(run: Path, models: Sequence[str]) -> list[str]:
    """The models' names for a classifier in `run`. A folder's begins with `./`, and leads there from the run.

    A hidden file keeps where the folders are, for a run that is moved without them.
    """
    names = [f"./{_seen_from(run, model)}" if os.path.isabs(model) else model for model in models]
    if names != list(models):
        write_text(run / _MODEL_FOLDERS, json.dumps(list(models)))
    return names


def _find_models(run: Path, names: Sequence[str]) -> list[str]:
    """The reverse. A model's folder may have moved with the run, have stayed behind, or lie in or beside the run."""
    stayed = list(names)
    with suppress(OSError, ValueError):
        stayed = json.loads((run / _MODEL_FOLDERS).read_bytes())

    def find(name: str, then: str) -> str:
        if not (name.startswith("./") or os.path.isabs(name)):
            return name
        own = Path(then).name
        for folder in (run / name, run / then, run / own, run / ".." / own):
            if (folder / CONFIG).is_file():
                return str(folder.resolve())
        raise WeightsError(
            f'The classifier in {run} needs the model folder "{own}", which is not at {os.path.normpath(run / name)}. '
            "Put it there, or in the run's folder."
        )

    return list(map(find, names, stayed if len(stayed) == len(names) else names))
