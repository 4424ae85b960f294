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
    """timm's `pretrained_cfg`, and under "reading" how its training pictures were read."""
    data_config: dict[str, Any]
    """timm's settings for its own transform."""
    is_vgg: bool
    """Whether the engine runs it densely. Any other model is run whole."""
    fixed_size: bool
    max_head: dict[str, Any] | None
    """For fc8 of a VGG whose head takes maxima, the fields of its `MaxHead` but the first."""


def prepare(model: Any, name: str, layer: str | None, device: str, precision: str) -> Prepared:
    from timm.data import resolve_model_data_config

    from vggzoo.engine.backbones import BackboneBackend
    from vggzoo.engine.building import build_engine
    from vggzoo.engine.lower import takes_maxima
    from vggzoo.weights.folder import short_side_of

    config = model.pretrained_cfg | {"reading": getattr(model, "reading", None)}
    with workers(1) as aside:
        digest = aside.submit(_digest, model.state_dict())
        engine = build_engine(model, layer, device, precision)
        sha256 = digest.result()
    whole = engine.backend if isinstance(engine.backend, BackboneBackend) else None
    return Prepared(
        engine,
        _lasting_name(name, config),
        sha256,
        short_side_of(model),
        config,
        resolve_model_data_config(model),
        is_vgg=not whole,
        fixed_size=whole.takes_one_size() if whole else bool(config.get("fixed_input_size")),
        max_head=_head_of(model) if not whole and engine.layer == "fc8" and takes_maxima(model) else None,
    )


def _head_of(model: Any) -> dict[str, Any]:
    tensors = {name: tensor.float().cpu().numpy() for name, tensor in model.head.fc.state_dict().items()}
    return {"pooling": model.head.global_pool.pool_type.lower(), **tensors}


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
