"""A model as a folder in timm's layout, which `--model`, timm's `local-dir:` and the Hub all take.

Commands that start without torch come here too, so torch and timm are imported only where they are needed.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from vggzoo.data.images import UNRECORDED
from vggzoo.errors import RunError, SettingError, WeightsError
from vggzoo.files import replacing, write_text
from vggzoo.paper import crop_share
from vggzoo.weights.hub import CONFIG, TRUNK_SUFFIX, WEIGHT_FILES, WEIGHTS, damaged

FORMAT = 1
LOCALISER_FORMAT = 1
"""Of localisation.json, and of the way in which `boxes.encode` turns a box into the regressor's outputs."""

_LOCALISER = "localisation.json"
# What stays true of a model's `pretrained_cfg` when its weights change.
_INHERITED = (
    *("input_size", "fixed_input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std"),
    *("test_input_size", "test_crop_pct", "pool_size", "first_conv", "classifier"),
)


def short_side_of(model: Any) -> int:
    """The short side Q of a test image that suits a model's weights. timm holds it as the share that a crop covers."""
    config = model.pretrained_cfg
    return round(
        config.get("test_input_size", config["input_size"])[-1] / config.get("test_crop_pct", config["crop_pct"])
    )


def save_folder(
    model: Any,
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
    reading: Mapping[str, Any] | None = None,
) -> None:
    """Write a model that timm made as `config.json` and `model.safetensors`, leaving the folder's other files alone.

    Class names, preprocessing and `reading` default to the model's own.

    Args:
        model: The net, whose input is (RGB in 0–1 minus `mean`) / `std`.
        folder: Where to write. It is made if need be.
        origin: How the weights were made, in a sentence.
        licence: That of the weights, such as "cc-by-4.0".
        class_names: One for each output.
        mean: One for each channel.
        std: One for each channel.
        interpolation: The filter to resize with, such as "bilinear".
        short_side: The short side Q of a test image.
        recipe: The settings of the training, for the record.
        metrics: What was measured, for the record.
        reading: How the training pictures were read from their files, as `Reading.record()` gives it.

    Example:
        >>> save_folder(model, "models/pets", origin="Fine-tuned on my pets", licence="mit", class_names=["cat", "dog"])
    """
    from vggzoo.weights.tensors import save_tensors

    given = {
        "description": origin,
        "license": licence,
        "mean": None if mean is None else list(map(float, mean)),
        "std": None if std is None else list(map(float, std)),
        "interpolation": interpolation,
    }
    config = _timm_config(model, class_names, short_side, {key: value for key, value in given.items() if value})
    reading = getattr(model, "reading", None) if reading is None else reading
    config["vggzoo"] = {"format": FORMAT} | ({"reading": dict(reading)} if reading else {})
    # Two files cannot be replaced in one step. This stamp, in both, shows a pair that a kill has split.
    stamp = sha256(json.dumps(config).encode()).hexdigest()[:16]
    config["vggzoo"] |= {"stamp": stamp, "recipe": dict(recipe or {}), "metrics": dict(metrics or {})}

    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    with replacing(folder / CONFIG) as temporary:
        temporary.write_text(json.dumps(config, indent=2, default=str) + "\n", encoding="utf-8")
        save_tensors(folder / WEIGHTS, model.state_dict(), {"stamp": stamp})


def read_config(folder: Path) -> dict[str, Any]:
    """A model folder's `config.json`, checked. Where we wrote it, "vggzoo" holds the recipe and metrics."""
    from timm.models import is_model

    fix = "Name a model that timm, `vggzoo train` or `vggzoo weights` saved."
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        architecture, ours = str(config["architecture"]), config.get("vggzoo", {})
        newer = ours.get("format", FORMAT) > FORMAT
    except OSError as error:
        raise WeightsError(f"Cannot read {folder / CONFIG}: {error.strerror}. {fix}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise WeightsError(f"{folder / CONFIG} is damaged, or does not describe a timm model. {fix}") from error
    if newer:
        raise WeightsError(f"A later vggzoo wrote {folder}, in format {ours['format']}. Upgrade vggzoo to read it.")
    if not is_model(architecture):
        raise WeightsError(f'{folder} holds the unknown net "{architecture}". Install the plugin that defines it.')
    return config


def reading_in(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """How the pictures were read that `vggzoo train` made this model from."""
    ours = config.get("vggzoo", {})
    return ours.get("reading", UNRECORDED.record() if "stages" in ours.get("recipe", {}) else None)


def weights_in(folder: Path, trunk: bool = False) -> Path:
    """The weights file of a model folder, once it has proved whole and the partner of the folder's config.

    With `trunk`, the convolutions that `fetch_trunk` left in a snapshot will do.
    """
    names = (*WEIGHT_FILES, WEIGHTS + TRUNK_SUFFIX) if trunk else WEIGHT_FILES
    file = next((folder / name for name in names if (folder / name).is_file()), None)
    if not file:
        raise WeightsError(f"{folder} has no {WEIGHTS}. Copy it there, beside {CONFIG}.")
    if file.name.startswith(WEIGHTS):
        try:
            with safe_open(file, "pt") as opened:
                stamps = {(opened.metadata() or {}).get("stamp"), read_config(folder).get("vggzoo", {}).get("stamp")}
        except (OSError, SafetensorError) as error:
            raise damaged(file, error) from error
        if len(stamps - {None}) > 1:
            raise WeightsError(f"{file} belongs to another model than the {CONFIG} beside it. Save or copy both again.")
    return file


@dataclass(frozen=True)
class LocaliserFile:
    """What a run of the `localise` recipe leaves beside its regressor."""

    classifier: str
    """Its model folder, relative to the run's."""
    mean_boxes: dict[str, list[float]]
    """The baseline: each class's mean training box, in fractions of the picture."""

    def save(self, run: Path) -> None:
        write_text(run / _LOCALISER, json.dumps({"format": LOCALISER_FORMAT, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, run: Path) -> "LocaliserFile":
        if not (run / _LOCALISER).is_file():
            raise RunError(f"{run} is no finished run of `vggzoo train localise`: it has no {_LOCALISER}.")
        try:
            stored = json.loads((run / _LOCALISER).read_bytes())
            if stored["format"] != LOCALISER_FORMAT:
                raise RunError(f"Another version of vggzoo wrote {run}. Use that one, or train again.")
            means = {name: np.reshape(box, 4).astype(float).tolist() for name, box in stored["mean_boxes"].items()}
            trained = cls(str(stored["classifier"]), means)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"Cannot read {run / _LOCALISER} ({error!r}). Repeat the run's `vggzoo train`.") from error
        if not (run / trained.classifier).is_dir():
            raise RunError(f"The localiser needs its classifier, {run / trained.classifier}. Put that folder back.")
        return trained


def _timm_config(
    model: Any, class_names: Sequence[str] | None, short_side: int | None, changes: dict[str, Any]
) -> dict[str, Any]:
    from timm.models import get_model_args

    own = model.pretrained_cfg
    settings = {key: own[key] for key in _INHERITED if key in own} | changes
    if short_side and short_side != short_side_of(model):
        settings = {key: value for key, value in settings.items() if not key.startswith("test_")}
        settings["crop_pct"] = crop_share(short_side, own["input_size"][-1])
    config = {
        "architecture": own["architecture"],
        "num_classes": model.num_classes,
        # transformers passes its own number of classes along with these
        "model_args": {key: value for key, value in get_model_args(model).items() if key != "num_classes"},
        "pretrained_cfg": settings,
    }
    if class_names is None and len(own.get("label_names", ())) == model.num_classes:
        class_names = own.get("label_names")
    if class_names is not None:
        if len(class_names) != model.num_classes:
            raise SettingError(f"The model has {model.num_classes} outputs, and {len(class_names)} class names.")
        config["label_names"] = list(class_names)
    return config
