"""A model as a folder in timm's layout, which `--model`, timm's `local-dir:` and the Hub all take."""

import json
import math
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from vggzoo.errors import RunError, SettingError, WeightsError
from vggzoo.files import replacing

FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"

# What stays true of a model's `pretrained_cfg` when its weights change.
_INHERITED = (
    *("input_size", "fixed_input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std"),
    *("pool_size", "first_conv", "classifier"),
)


def short_side_of(model: Any) -> int:
    """The short side Q of a test image that suits a model's weights. timm holds it as the share that a crop covers."""
    return round(model.pretrained_cfg["input_size"][-1] / model.pretrained_cfg["crop_pct"])


def save_folder(
    model: nn.Module,
    folder: str | Path,
    *,
    origin: str,
    licence: str,
    class_names: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    interpolation: str | None = None,
    short_side: int | None = None,
    recipe: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
) -> None:
    """Write a model that timm made as `config.json` and `model.safetensors`, leaving the folder's other files alone.

    The net's input is (RGB in 0–1 minus `mean`) / `std`. Class names and preprocessing default to the model's own.
    """
    given = {
        "description": origin,
        "license": licence,
        "mean": None if mean is None else list(map(float, mean)),
        "std": None if std is None else list(map(float, std)),
        "interpolation": interpolation,
    }
    config = _timm_config(model, class_names, short_side, {key: value for key, value in given.items() if value})
    # Two files cannot be replaced in one step. This stamp, in both, shows a pair that a kill has split.
    stamp = sha256(json.dumps(config).encode()).hexdigest()[:16]
    config["vggzoo"] = {"format": FORMAT, "stamp": stamp, "recipe": dict(recipe or {}), "metrics": dict(metrics or {})}
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}

    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / CONFIG) as config_draft, replacing(folder / WEIGHTS) as weights_draft:
            config_draft.write_text(json.dumps(config, indent=2, default=str) + "\n", encoding="utf-8")
            save_file(tensors, weights_draft, metadata={"stamp": stamp})
            weights_draft.chmod(config_draft.stat().st_mode)  # safetensors would let only the owner read it
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write to {folder}: {error}. What was there is unchanged.") from error


def _timm_config(
    model: Any, class_names: Sequence[str] | None, short_side: int | None, changes: dict[str, Any]
) -> dict[str, Any]:
    own = model.pretrained_cfg
    settings = {key: own[key] for key in _INHERITED} | changes
    if short_side:
        crop = own["input_size"][-1]
        share = crop / short_side
        settings["crop_pct"] = share if crop / share >= short_side else math.nextafter(share, 0)  # timm rounds down
    config = {
        "architecture": own["architecture"],
        "num_classes": model.num_classes,
        "model_args": getattr(model, "model_args", None) or getattr(model, "pretrained_model_args", {}),
        "pretrained_cfg": settings,
    }
    if class_names is None and len(own.get("label_names", ())) == model.num_classes:
        class_names = own.get("label_names")
    if class_names is not None:
        if len(class_names) != model.num_classes:
            raise SettingError(f"The model has {model.num_classes} outputs, and {len(class_names)} class names.")
        config["label_names"] = list(class_names)
    return config


def read_config(folder: Path) -> dict[str, Any]:
    """A model folder's `config.json`, checked. Where we wrote it, "vggzoo" holds the recipe and metrics."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        architecture, ours = config["architecture"], config.get("vggzoo", {})
        newer = ours.get("format", FORMAT) > FORMAT
    except OSError as error:
        raise WeightsError(
            f"Cannot read {folder / CONFIG}: {error.strerror}. "
            "Give a folder that `vggzoo train` or `vggzoo weights import` wrote."
        ) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise WeightsError(
            f"{folder / CONFIG} does not describe a timm model ({error!r}). "
            "Give a folder that `vggzoo train` or `vggzoo weights import` wrote."
        ) from error
    if newer:
        raise WeightsError(f"A later vggzoo wrote {folder}, in format {ours['format']}. Upgrade vggzoo to read it.")
    if ours.get("stamp") and stored_stamp(folder / WEIGHTS) not in (None, ours["stamp"]):
        raise WeightsError(f"{folder / WEIGHTS} is not the {architecture} that {CONFIG} describes. Save both again.")
    return config


def stored_stamp(file: Path) -> str | None:
    """The stamp in a safetensors file, if it has one. Opening the file shows whether it is whole."""
    try:
        with safe_open(file, "pt") as opened:
            return (opened.metadata() or {}).get("stamp")
    except (OSError, SafetensorError) as error:
        raise WeightsError(
            f"{file} is missing, cut short or damaged ({error}). Delete it, and download or copy it again."
        ) from error
