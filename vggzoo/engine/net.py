"""A named model, ready to run: its engine, the way it wants its pictures, and where its weights come from."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import create_transform, resolve_model_data_config

from vggzoo.data.images import DECODING_RULES, Source, read_image, read_scaled
from vggzoo.engine.engine import Engine
from vggzoo.engine.streams import workers
from vggzoo.errors import SettingError
from vggzoo.registry import load_model
from vggzoo.weights.folder import short_side_of


class Net:
    """`as_stored` is for benchmarks: their pictures are decoded in full, ignoring rotation and colour profiles."""

    def __init__(self, name: str, layer: str | None, device: str, precision: str, as_stored: bool = False) -> None:
        model: Any = load_model(name)
        self.config: dict[str, Any] = model.pretrained_cfg
        self.name = _lasting_name(name, self.config)
        self.short_side = short_side_of(model)
        self._data_config = resolve_model_data_config(model)
        self.as_stored, self._draft = as_stored, not (as_stored or precision == "fp32")
        with workers(1) as aside:
            digest = aside.submit(_digest, model.state_dict())
            self.engine = Engine(model, layer, device, precision)
            self.sha256 = digest.result()

    @property
    def fixed_size(self) -> bool:
        """Whether the model takes one size only, as a ViT does. It then sees what its own timm transform makes."""
        return bool(self.config.get("fixed_input_size"))

    def record(self) -> dict[str, Any]:
        """Everything about this net that its outputs depend on, and its weights' origin."""
        return {
            "name": self.name,
            "origin": self.config.get("description") or self.config.get("hf_hub_id"),
            "licence": self.config.get("license"),
            "sha256": self.sha256,
            "layer": self.engine.layer,
            "precision": self.engine.precision,
            "device": self.engine.device.type,
            "decoding": {"rules": DECODING_RULES, "as_stored": self.as_stored, "draft": self._draft},
            "ceil_pooling": self.engine.ceil_pooling,
            "preprocessing": {key: self._data_config[key] for key in ("mean", "std", "interpolation")},
            "fixed_transform": self._data_config if self.fixed_size else None,
        }

    def scales(self, wanted: Sequence[int] | None, usual: Sequence[int]) -> tuple[int, ...]:
        """The short sides to run at: those `wanted`, or else the `usual` ones. A fixed-size model has only its own."""
        if not self.fixed_size:
            return tuple(wanted or usual)
        if wanted:
            raise SettingError(f"{self.name} takes pictures of one size only. Leave out --scales.")
        return (self.short_side,)

    def read(self, source: Source, scales: Sequence[int]) -> list[np.ndarray]:
        """The picture at each scale, as uint8 (height, width, 3)."""
        if self.fixed_size:
            return [self._own_transform(read_image(source, as_stored=self.as_stored)).permute(1, 2, 0).numpy()]
        return read_scaled(source, scales, self.config["interpolation"], as_stored=self.as_stored, draft=self._draft)

    @cached_property
    def _own_transform(self) -> Any:
        return create_transform(**self._data_config, normalize=False)


def _lasting_name(name: str, config: dict[str, Any]) -> str:
    """A name that means the same weights from any folder, and after a net's default weights have changed."""
    if config.get("source") == "local-dir":
        return str(Path(config["file"]).resolve())
    return name if config.get("source") or not config.get("tag") else f"{config['architecture']}.{config['tag']}"


def _digest(state: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in state.values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
