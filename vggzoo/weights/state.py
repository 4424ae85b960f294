"""State dicts: reading them without running code, and telling whether they fit a net."""

from pathlib import Path

import torch
from timm.models import load_state_dict
from torch import Tensor, nn

from vggzoo.errors import WeightsError
from vggzoo.models.spec import WINDOW
from vggzoo.weights.hub import damaged
from vggzoo.weights.tensors import load_tensors

State = dict[str, Tensor]

_TORCHVISION = {"classifier.0": "pre_logits.fc1", "classifier.3": "pre_logits.fc2", "classifier.6": "head.fc"}
_COUNTER = "num_batches_tracked"  # older batch-norm checkpoints lack it, and no output depends on it


def read_state(file: Path) -> State:
    """The tensors in a safetensors file or a PyTorch checkpoint. A pickle may hold tensors and plain values only."""
    if not file.is_file():
        raise WeightsError(f"There is no file {file}. Check the path.")
    if file.suffix == ".safetensors":
        try:
            return load_tensors(file)[0]
        except OSError as error:
            raise damaged(file, error) from error
    try:
        state = load_state_dict(str(file), weights_only=True)
        return {key: tensor.detach() for key, tensor in state.items()}
    except Exception as error:  # unpickling fails in too many ways to list
        raise WeightsError(
            f"{file} is damaged, or holds more than a state dict, and no other object is ever unpickled. "
            "Download it again, or save it with torch.save(model.state_dict(), ...)."
        ) from error


def with_timm_names(state: State) -> State:
    """`state` as timm names and shapes it, if it is torchvision's, where fc6 and fc7 are matrices."""
    renamed = {}
    for key, tensor in state.items():
        layer, _, kind = key.rpartition(".")
        if layer in _TORCHVISION:
            key = f"{_TORCHVISION[layer]}.{kind}"
        side = {"pre_logits.fc1.weight": WINDOW, "pre_logits.fc2.weight": 1}.get(key)
        if side and tensor.ndim == 2 and tensor.shape[1] % side**2 == 0:
            tensor = tensor.unflatten(1, (-1, side, side))
        renamed[key] = tensor
        if kind == "running_mean":
            renamed.setdefault(f"{layer}.{_COUNTER}", torch.tensor(0))
    return renamed


def misfit(state: State, model: nn.Module) -> str | None:
    """The first way in which `state` fails to fill `model` exactly, if there is one."""
    needed = model.state_dict()
    for key, tensor in needed.items():
        if key not in state:
            return f"they lack {key}"
        if state[key].shape != tensor.shape:
            return f"their {key} has shape {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
    return next((f"it has no place for their {key}" for key in state if key not in needed), None)
