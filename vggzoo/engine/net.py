"""A named model, ready to run: its engine, the way it wants its pictures, and where its weights come from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.drafts import DRAFT_RULES
from vggzoo.data.images import DECODING_RULES, Source, check_scales, read_scaled
from vggzoo.data.reading import Reading
from vggzoo.engine.engine import kernel_precision
from vggzoo.engine.heads import MaxHead
from vggzoo.engine.prepared import Prepared, prepare
from vggzoo.errors import SettingError
from vggzoo.machine import may_have_gpu
from vggzoo.registry import load_model


class Net:
    def __init__(self, name: str, layer: str | None, device: str, precision: str) -> None:
        prepared = _prepare(name, layer, device, precision)
        self.engine, self.name, self.sha256 = prepared.engine, prepared.name, prepared.sha256
        self.title = Path(self.name).name if Path(self.name).is_absolute() else self.name
        """Its name for others to read, which also stays the same when a model's folder moves."""
        self.config, self.data_config = prepared.config, prepared.data_config
        self.short_side = prepared.short_side
        self.is_vgg = prepared.is_vgg
        self.fixed_size = prepared.fixed_size
        """Whether the model takes one size only, as a ViT does. It then sees what its own timm transform makes."""
        self._exact = precision == "fp32"
        self._pooling = "avg"
        if layer == "fc8" and prepared.max_head:
            self._pooling = prepared.max_head["pooling"]
            relu7 = _prepare(name, "relu7", device, precision).engine.backend
            self.engine = replace(self.engine, backend=MaxHead(relu7, **prepared.max_head))

    @property
    def crop(self) -> tuple[int, int]:
        """The height and width of the crops that it was trained on."""
        _, height, width = self.data_config["input_size"]
        return height, width

    @property
    def short_side_for_crops(self) -> int:
        """timm gives many models a second, larger test size. `short_side` is that one's, and too large for `crop`."""
        return self.short_side if self.is_vgg else int(min(self.crop) / self.data_config["crop_pct"])

    @property
    def stride(self) -> int:
        """Of a VGG: the pixels from one position of a dense map to the next."""
        return self.engine.least_side

    def as_trained(self, reading: Reading) -> Reading:
        """`reading`, with the ranges of the pictures that this model was trained on, if it records them."""
        training = self.config.get("reading")
        return reading.with_ranges_of(Reading.from_record(training)) if training else reading

    def record(self, reading: Reading) -> dict[str, Any]:
        """Everything about this net that its outputs depend on, and its weights' origin."""
        return {
            "name": self.title,
            "origin": self.config.get("description") or self.config.get("hf_hub_id"),
            "licence": self.config.get("license"),
            "sha256": self.sha256,
            "layer": self.engine.layer,
            "precision": self.engine.precision,
            "device": self.engine.device,
            "decoding": {"rules": DECODING_RULES, **reading.record(), "draft": self._drafts(reading) and DRAFT_RULES},
            "ceil_pooling": self.engine.ceil_pooling,
            "global_pooling": self._pooling,
            "preprocessing": {key: self.data_config[key] for key in ("mean", "std", "interpolation")},
            "fixed_transform": self.data_config if self.fixed_size else None,
        }

    def scales(self, wanted: Sequence[int] | None, usual: Sequence[int]) -> tuple[int, ...]:
        """The short sides to run at: those `wanted`, or else the `usual` ones. A fixed-size model has only its own."""
        if not self.fixed_size:
            scales = tuple(wanted or usual)
            check_scales(scales, self.config["interpolation"])
            self.engine.check_side(min(scales))
            return scales
        if wanted:
            raise SettingError(f"{self.name} takes pictures of one size only. Leave out --scales.")
        return (self.short_side_for_crops,)

    def read(self, source: Source, scales: Sequence[int], reading: Reading) -> list[np.ndarray]:
        """The picture at each scale, as uint8 (height, width, 3)."""
        if self.fixed_size:
            return [self.read_as_timm(source, reading)]
        options: dict[str, Any] = {"as_stored": reading.as_stored, "ranges": reading.ranges}
        return read_scaled(source, scales, self.config["interpolation"], draft=self._drafts(reading), **options)

    def read_as_timm(self, source: Source, reading: Reading) -> np.ndarray:
        """The crop that the model's own timm transform makes, as uint8 (height, width, 3)."""
        return self._own_transform(reading.image(source)).permute(1, 2, 0).numpy()

    def _drafts(self, reading: Reading) -> bool:
        """A benchmark's pictures are decoded in full."""
        return not (self._exact or reading.as_stored)

    @cached_property
    def _own_transform(self) -> Any:
        from timm.data import create_transform

        return create_transform(**self.data_config, normalize=False)


def _prepare(name: str, layer: str | None, device: str, precision: str) -> Prepared:
    on_cpu = device == "cpu" or (device == "auto" and not may_have_gpu())
    if on_cpu and kernel_precision(precision):
        from vggzoo.engine.cache import prepare_for_kernels  # loads Numba

        return prepare_for_kernels(name, layer, precision)
    return prepare(load_model(name), name, layer, device, precision)
