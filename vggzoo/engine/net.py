"""A named model, ready to run: its engine, the way it wants its pictures, and where its weights come from."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vggzoo.data.drafts import DRAFT_RULES
from vggzoo.data.images import DECODING_RULES, Source, check_scales, read_scaled
from vggzoo.data.reading import Reading
from vggzoo.engine.engine import kernel_precision
from vggzoo.engine.prepared import Prepared, prepare
from vggzoo.errors import SettingError
from vggzoo.machine import may_have_gpu
from vggzoo.registry import load_model


class Net:
    def __init__(self, name: str, layer: str | None, device: str, precision: str) -> None:
        prepared = _prepare(name, layer, device, precision)
        self.engine, self.name, self.sha256 = prepared.engine, prepared.name, prepared.sha256
        self.config, self._data_config = prepared.config, prepared.data_config
        self.short_side = prepared.short_side
        self._exact = precision == "fp32"

    @property
    def fixed_size(self) -> bool:
        """Whether the model takes one size only, as a ViT does. It then sees what its own timm transform makes."""
        return bool(self.config.get("fixed_input_size"))

    def as_trained(self, reading: Reading) -> Reading:
        """`reading`, with the ranges of the pictures that this model was trained on, if it records them."""
        training = self.config.get("reading")
        return reading.with_ranges_of(Reading.from_record(training)) if training else reading

    def record(self, reading: Reading) -> dict[str, Any]:
        """Everything about this net that its outputs depend on, and its weights' origin."""
        return {
            "name": self.name,
            "origin": self.config.get("description") or self.config.get("hf_hub_id"),
            "licence": self.config.get("license"),
            "sha256": self.sha256,
            "layer": self.engine.layer,
            "precision": self.engine.precision,
            "device": self.engine.device,
            "decoding": {"rules": DECODING_RULES, **reading.record(), "draft": self._drafts(reading) and DRAFT_RULES},
            "ceil_pooling": self.engine.ceil_pooling,
            "preprocessing": {key: self._data_config[key] for key in ("mean", "std", "interpolation")},
            "fixed_transform": self._data_config if self.fixed_size else None,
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
        return (self.short_side,)

    def read(self, source: Source, scales: Sequence[int], reading: Reading) -> list[np.ndarray]:
        """The picture at each scale, as uint8 (height, width, 3)."""
        if self.fixed_size:
            return [self._own_transform(reading.image(source)).permute(1, 2, 0).numpy()]
        options: dict[str, Any] = {"as_stored": reading.as_stored, "ranges": reading.ranges}
        return read_scaled(source, scales, self.config["interpolation"], draft=self._drafts(reading), **options)

    def _drafts(self, reading: Reading) -> bool:
        """A benchmark's pictures are decoded in full."""
        return not (self._exact or reading.as_stored)

    @cached_property
    def _own_transform(self) -> Any:
        from timm.data import create_transform

        return create_transform(**self._data_config, normalize=False)


def _prepare(name: str, layer: str | None, device: str, precision: str) -> Prepared:
    on_cpu = device == "cpu" or (device == "auto" and not may_have_gpu())
    if on_cpu and kernel_precision(precision):
        from vggzoo.engine.cache import prepare_for_kernels  # loads Numba

        return prepare_for_kernels(name, layer, precision)
    return prepare(load_model(name), name, layer, device, precision)
