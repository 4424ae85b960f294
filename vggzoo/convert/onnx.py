"""A model as one ONNX file, for any batch size and image size."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

from vggzoo.engine.layers import Layers
from vggzoo.errors import SettingError
from vggzoo.files import replacing
from vggzoo.models.layers import input_statistics


def export_onnx(model: Any, file: Path, *, layers: list[str] | None = None, normalise: bool = False) -> None:
    """The graph maps `images` (n, 3, h, w) to `layers`, by default fc8: the logits averaged over positions.

    With `normalise` it takes RGB in 0–1, and otherwise what `model` takes. Its metadata says which.
    """
    if not find_spec("onnxscript"):
        raise SettingError('Writing ONNX needs more libraries: pip install "vggzoo[convert]".')
    if not file.parent.is_dir() or file.is_dir():
        raise SettingError(f"Cannot write {file}. Give --out a file's name in a folder that exists.")
    tapped = Layers(model, list(dict.fromkeys(layers or ["fc8"])), normalise=normalise, allow_untrained=True)
    free = {0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}
    example = torch.zeros(2, model.in_chans, 300, 340)
    program = torch.onnx.export(
        tapped, (example,), input_names=["images"], output_names=tapped.names, dynamic_shapes=(free,), verbose=False
    )
    assert program  # only the legacy exporter returns none
    config = model.pretrained_cfg
    mean, std = ((0,) * model.in_chans, (1,) * model.in_chans) if normalise else input_statistics(model)
    program.model.metadata_props.update(
        origin=config.get("description", "unknown"),
        licence=config.get("license", "unknown"),
        input="(RGB in 0-1 minus mean) / std",
        mean=json.dumps(mean),
        std=json.dumps(std),
        class_names=json.dumps(config.get("label_names")),
    )
    # The exporter notes on every node the files that it came from, and those paths name the user.
    for node in program.model.graph:
        node.metadata_props.clear()
    with replacing(file) as temporary:
        program.save(temporary, external_data=False)
