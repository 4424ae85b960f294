"""Other frameworks' weights as one of our nets, which takes RGB and knows its preprocessing, origin and licence."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import nn

from vggzoo.errors import SettingError, WeightsError
from vggzoo.models.spec import Spec
from vggzoo.weights.folder import read_config
from vggzoo.weights.hub import CONFIG, WEIGHTS
from vggzoo.weights.record import Weights, crop_share
from vggzoo.weights.releases import identify
from vggzoo.weights.state import State, misfit, read_state, with_timm_names

FORMATS = {".caffemodel": "Caffe", ".h5": "Keras", ".hdf5": "Keras"}
FORMATS |= dict.fromkeys((".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt"), "PyTorch")

_DESCRIBING = ("description", "license", "mean", "std", "interpolation", "crop_pct", "test_crop_pct")
_TORCH_INPUT = {"mean": Weights.mean, "std": Weights.std}
# 0–255 minus the mean, in timm's terms. Oxford's nets were trained with scale jitter, for which the paper tests at 384.
_CAFFE_INPUT = {
    "mean": (123.68 / 255, 116.779 / 255, 103.939 / 255),
    "std": (1 / 255,) * 3,
    "test_crop_pct": crop_share(384),
}


def convert(file: Path, nets: Iterable[Spec], *, caffe_input: bool | None = None, round_up: bool | None = None) -> Any:
    """The first of `nets` that the weights in `file` fit, holding them. Its `pretrained_cfg` describes them.

    `caffe_input` says that they were trained on BGR in 0–255 minus ImageNet's mean, and `round_up` that pooled sizes
    round up. Each defaults to the habit of the file's framework.
    """
    if not file.is_file():
        raise WeightsError(f"There is no file {file}. Name a .caffemodel, .h5, .pth or .safetensors file.")
    if not (kind := FORMATS.get(file.suffix.lower())):
        raise SettingError(f"Cannot tell the format of {file}. Its name must end in one of {', '.join(FORMATS)}.")
    # timm's weights can come with a config, which knows better than any habit.
    beside = read_config(file.parent) if file.name == WEIGHTS and (file.parent / CONFIG).is_file() else {}
    if round_up is None:
        round_up = beside.get("model_args", {}).get("ceil_pooling", kind == "Caffe")
    stated = {key: value for key, value in beside.get("pretrained_cfg", {}).items() if key in _DESCRIBING}
    if caffe_input is None:
        caffe_input = kind != "PyTorch"
    else:
        stated = {key: value for key, value in stated.items() if key not in ("mean", "std")}

    if kind == "PyTorch":
        model, state = _match_names(file, nets, round_up)
    else:
        model, state = _match_order(file, kind, nets, round_up)
    if unsound := next((key for key, tensor in state.items() if not tensor.isfinite().all()), None):
        raise WeightsError(f"In {file}, {unsound} holds NaN or infinity. Take a file with every layer trained.")
    if caffe_input:
        state["features.0.weight"] = state["features.0.weight"].flip(1)  # so that the net takes RGB
    model.load_state_dict(state, assign=True)

    origin, licence = identify(file, kind)
    settings = {"description": origin, "license": licence, "interpolation": "bilinear", "crop_pct": crop_share(256)}
    settings |= _CAFFE_INPUT if caffe_input else _TORCH_INPUT
    model.pretrained_cfg |= settings | stated | {"label_names": beside.get("label_names", ())}
    return model.float().eval()


def _match_names(file: Path, nets: Iterable[Spec], round_up: bool) -> tuple[Any, State]:
    state = with_timm_names(read_state(file))
    classes = len(state.get("head.fc.bias", ()))
    if found := _first_fit(nets, classes, round_up, lambda _: state):
        return found
    raise WeightsError(
        f"{file} is not a whole VGG under torchvision's or timm's names, or fits no net that `vggzoo models` lists. "
        "Take a file with the convolutions, fc6 and fc7, or add its net as a plugin."
    )


def _match_order(file: Path, kind: str, nets: Iterable[Spec], round_up: bool) -> tuple[Any, State]:
    layers = _reader(kind)(file)
    plain = (spec for spec in nets if not spec.lrn)
    classes = layers[-1][1].size if layers else 0
    if found := _first_fit(plain, classes, round_up, lambda model: _in_order(layers, model)):
        return found
    raise WeightsError(
        f"The {len(layers)} weighted layers in {file} fit no net that `vggzoo models` lists. "
        'Take a whole VGG with its three fc layers, which a "notop" or "normalised" file lacks.'
    )


def _first_fit(
    nets: Iterable[Spec], classes: int, round_up: bool, state_for: Callable[[Any], State]
) -> tuple[Any, State] | None:
    for spec in nets:
        model = timm.create_model(spec.name, num_classes=classes, ceil_pooling=round_up, device="meta")
        if not misfit(state := state_for(model), model):
            return model, state
    return None


def _in_order(layers: list[tuple[np.ndarray, np.ndarray]], model: nn.Module) -> State:
    """Name kernels and biases after the weighted layers of `model`, if they are as many."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    if len(names) != len(layers):
        return {}
    state = {}
    for name, (kernel, bias) in zip(names, layers, strict=True):
        state[f"{name}.weight"], state[f"{name}.bias"] = torch.from_numpy(kernel), torch.from_numpy(bias)
    return with_timm_names(state)


def _reader(kind: str) -> Callable[[Path], list[tuple[np.ndarray, np.ndarray]]]:
    try:
        if kind == "Caffe":
            from vggzoo.weights.caffe import read_caffe as read
        else:
            from vggzoo.weights.keras import read_keras as read
    except ImportError as error:
        raise SettingError(f'Reading {kind} files needs more libraries: pip install "vggzoo[convert]".') from error
    return read
