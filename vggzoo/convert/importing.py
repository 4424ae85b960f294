"""Other frameworks' weights as one of our nets, which takes RGB and knows its preprocessing, origin and licence."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import nn
from torchvision.models import get_model_weights, list_models

from vggzoo.errors import SettingError, WeightsError
from vggzoo.models.factory import misfit, with_timm_names
from vggzoo.models.spec import Spec, Weights
from vggzoo.paper import OXFORD, crop_share
from vggzoo.weights.folder import read_config
from vggzoo.weights.hub import CONFIG, WEIGHTS
from vggzoo.weights.tensors import State, read_state

UNKNOWN, UNKNOWN_ORIGIN = "unknown", "Of unknown training"

_FORMATS = {".caffemodel": "Caffe", ".h5": "Keras", ".hdf5": "Keras"}
_FORMATS |= dict.fromkeys((".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt"), "PyTorch")

_DESCRIBING = ("description", "license", "mean", "std", "interpolation", "crop_pct", "test_crop_pct")
_TORCH_INPUT = {"mean": Weights.mean, "std": Weights.std}
# 0–255 minus the mean, in timm's terms. Oxford's nets were trained with scale jitter, for which the paper tests at 384.
_CAFFE_INPUT = {
    "mean": (123.68 / 255, 116.779 / 255, 103.939 / 255),
    "std": (1 / 255,) * 3,
    "test_crop_pct": crop_share(384),
}

_OXFORD = f"{OXFORD}: Oxford's release", "cc-by-4.0"
_TORCHVISION = "Trained on ImageNet-1k by the torchvision project; not the paper's weights", "bsd-3-clause"
_RELEASES = {  # by sha256 or, where nothing else is published, md5
    "a6196bc498e45ea4cb2637114ae8db9410cf1556fd60a55ae93272371beba197": _OXFORD,  # D, Caffe
    "b5c644beabd7cf06bdd9065cfd674c97": _OXFORD,  # E, Caffe
    "64373286793e3c8b2b4e3219cbf3544b": _OXFORD,  # D, Keras
    "cbe5617147190e668d6c5d5026f83318": _OXFORD,  # E, Keras
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8": _TORCHVISION,  # D, as timm saved it
}


def convert(file: Path, nets: Iterable[Spec], *, caffe_input: bool | None = None, round_up: bool | None = None) -> Any:
    """The first of `nets` that the weights in `file` fit, holding them. Its `pretrained_cfg` describes them.

    `caffe_input` says that they were trained on BGR in 0–255 minus ImageNet's mean, and `round_up` that pooled sizes
    round up. Each defaults to the habit of the file's framework.
    """
    if not file.is_file():
        raise WeightsError(f"There is no file {file}. Name a .caffemodel, .h5, .pth or .safetensors file.")
    if not (kind := _FORMATS.get(file.suffix.lower())):
        raise SettingError(f"Cannot tell the format of {file}. Its name must end in one of {', '.join(_FORMATS)}.")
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

    origin, licence = _identify(file, kind)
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
    layers = _read_layers(file, kind)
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


def _read_layers(file: Path, kind: str) -> list[tuple[np.ndarray, np.ndarray]]:
    try:
        if kind == "Caffe":
            from vggzoo.convert.caffe import read_caffe as read
        else:
            from vggzoo.convert.keras import read_keras as read
    except ImportError as error:
        raise SettingError(f'Reading {kind} files needs more libraries: pip install "vggzoo[convert]".') from error
    return read(file)


def _identify(file: Path, kind: str) -> tuple[str, str]:
    """Origin and licence. Only a checksum shows a file to be a known release: any name can be given to any file."""
    sha256, md5 = (_digest(file, algorithm) for algorithm in ("sha256", "md5"))
    known = _RELEASES.get(sha256) or _RELEASES.get(md5) or (_TORCHVISION if sha256[:8] in _torchvision_sums() else None)
    origin, licence = known or (UNKNOWN_ORIGIN, UNKNOWN)
    return f"{origin}. Converted from {file.name} ({kind}, sha256 {sha256[:16]})", licence


def _digest(file: Path, algorithm: str) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def _torchvision_sums() -> set[str]:
    """torchvision ends each file's name with the start of its sha256."""
    releases = (get_model_weights(name)["IMAGENET1K_V1"] for name in list_models(include="vgg*"))
    return {Path(release.url).stem[-8:] for release in releases}
