"""A model made ready to run, with what is known of it. Importing torch and timm happens here, and only when needed."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vggzoo.engine.engine import Engine
from vggzoo.engine.streams import workers


@dataclass(frozen=True)
class Prepared:
    engine: Engine
    name: str
    """Means the same weights from any folder, and after a net's default weights have changed."""
    sha256: str
    """Of the bytes of the model's tensors, in the order of its state dict."""
    short_side: int
    config: dict[str, Any]
    """timm's `pretrained_cfg`."""
    data_config: dict[str, Any]
    """timm's settings for its own transform."""


def prepare(model: Any, name: str, layer: str | None, device: str, precision: str) -> Prepared:
    from timm.data import resolve_model_data_config

    from vggzoo.engine.building import build_engine
    from vggzoo.weights.folder import short_side_of

    config = model.pretrained_cfg
    with workers(1) as aside:
        digest = aside.submit(_digest, model.state_dict())
        engine = build_engine(model, layer, device, precision)
        sha256 = digest.result()
    data_config = resolve_model_data_config(model)
    return Prepared(engine, _lasting_name(name, config), sha256, short_side_of(model), config, data_config)


def _lasting_name(name: str, config: Mapping[str, Any]) -> str:
    if name.startswith("hf-hub:"):
        return name
    if config.get("source") == "local-dir":
        return str(Path(config["file"]).resolve())
    return f"{config['architecture']}.{config['tag']}" if config.get("tag") else name


def _digest(state: Mapping[str, Any]) -> str:
    import torch

    digest = hashlib.sha256()
    for tensor in state.values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
