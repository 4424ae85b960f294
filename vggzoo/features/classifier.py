"""A trained SVM with all that is needed to use it, and its file."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vggzoo.data.datasets import NO_OPTIONS, ListOptions, find_images, is_list, open_dataset
from vggzoo.data.images import UnreadableImage
from vggzoo.data.reading import UNRECORDED, PixelRange, Reading
from vggzoo.errors import RunError, WeightsError
from vggzoo.features.descriptor import Describer, Settings
from vggzoo.files import replacing
from vggzoo.runs.filling import Item
from vggzoo.runs.sharing import find_models, remember_models

FORMAT = 2
FILE = "classifier.safetensors"


@dataclass(frozen=True)
class Classifier:
    weight: np.ndarray
    """(classes, width)"""
    bias: np.ndarray
    classes: Sequence[str]
    multi_label: bool
    settings: Settings
    sha256: Sequence[str]
    """Of each net's weights."""
    reading: Reading
    """How its training pictures were read."""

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
        # Not `@`, whose threads would spin beside the engine's.
        return (
            row if isinstance(row, UnreadableImage) else np.einsum("cd,d", self.weight, row) + self.bias
            for row in describer(items, self.reading.applied_to([item.file for item in items], pixel_range))
        )

    def check(self, describer: Describer) -> None:
        """Raise unless these are the nets that this classifier was trained on."""
        for net, sha256 in zip(describer.nets, self.sha256, strict=True):
            if net.sha256 != sha256:
                raise WeightsError(
                    f"{net.name} no longer has the weights that this classifier was trained on. "
                    "Put them back, or run `vggzoo extract --svm` again."
                )

    def save(self, folder: Path) -> None:
        settings = replace(self.settings, models=remember_models(folder, self.settings.models))
        about: dict[str, Any] = {
            "format": FORMAT,
            **vars(self),
            "settings": vars(settings),
            "reading": self.reading.record(),
        }
        tensors = {name: np.ascontiguousarray(about.pop(name)) for name in ("weight", "bias")}
        text = json.dumps(about)
        with replacing(folder / FILE) as draft:
            draft.write_bytes(save(tensors, {"vggzoo": text, "crc32": _checksum(text, **tensors)}))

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
                if about.pop("format") > FORMAT:
                    raise RunError(f"A later vggzoo wrote {path}. Upgrade vggzoo to read it.")
                weight, bias = file.get_tensor("weight"), file.get_tensor("bias")
            if notes["crc32"] != _checksum(notes["vggzoo"], weight, bias):
                raise ValueError("its checksum does not fit")
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"{path} is damaged ({error}). Run `vggzoo extract --svm` again.") from error
        reading = Reading.from_record(about["reading"]) if "reading" in about else UNRECORDED
        settings = Settings(**about["settings"] | {"models": find_models(path.parent, about["settings"]["models"])})
        return cls(weight, bias, **about | {"settings": settings, "reading": reading})


def _checksum(text: str, weight: np.ndarray, bias: np.ndarray) -> str:
    return str(zlib.crc32(text.encode() + weight.astype("<f4").tobytes() + bias.astype("<f4").tobytes()))
