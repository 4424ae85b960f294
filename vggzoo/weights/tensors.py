"""Safetensors files that are written in one step and checked against a checksum: models and checkpoints."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from timm.models import load_state_dict
from torch import Tensor

from vggzoo.errors import WeightsError
from vggzoo.files import replacing
from vggzoo.weights.hub import damaged, in_cache

_CHECKSUM = "vggzoo_crc32"

State = dict[str, Tensor]


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Raises RunError, and leaves what was there, if the file cannot be written."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(dense, temporary, {**metadata, _CHECKSUM: _checksum(dense, metadata)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        if temporary.stat().st_mode != usual_mode:  # safetensors lets only the owner read it
            temporary.chmod(usual_mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata. Raises OSError for a damaged file. One without a checksum is taken as it is."""
    try:
        # Mapping costs neither time nor memory, but a file overwritten in place would change the running model.
        # The Hub's cache never does that.
        with safe_open(path, "pt", backend="mmap" if in_cache(path) else "pread") as file:
            tensors, metadata = file.get_tensors(), file.metadata() or {}
    except SafetensorError as error:
        raise OSError(str(error)) from error
    if (stored := metadata.pop(_CHECKSUM, None)) and stored != _checksum(tensors, metadata):
        raise OSError("its checksum does not match")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    crc = zlib.crc32(json.dumps([layout, dict(metadata)], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].as_strided([tensors[name].numel()], [1]).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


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
