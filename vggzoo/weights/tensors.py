"""Safetensors files that are written in one step and checked against a checksum: models and checkpoints."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from timm.models import load_state_dict
from torch import Tensor

from vggzoo.errors import WeightsError
from vggzoo.files import replacing
from vggzoo.weights.hub import TRUNK_SUFFIX, damaged, in_cache

TRUNK = "features."
"""Begins the names of the convolutional part's tensors, in timm and torchvision alike."""
_CHECKSUM, _TRUNK_CHECKSUM = "vggzoo_crc32", "vggzoo_trunk_crc32"  # the second, so that the trunk can be read alone

State = dict[str, Tensor]


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Raises RunError, and leaves what was there, if the file cannot be written."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if trunk := trunk_of(dense):
        metadata = {**metadata, _TRUNK_CHECKSUM: _checksum(trunk, metadata)}
    with replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(dense, temporary, {**metadata, _CHECKSUM: _checksum(dense, metadata)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        if temporary.stat().st_mode != usual_mode:  # safetensors lets only the owner read it
            temporary.chmod(usual_mode)


def save_trunk(path: Path, content: bytes, metadata: Mapping[str, str]) -> None:
    """`content` is a safetensors file of the trunk alone, cut from one with this metadata. OSError if it is damaged."""
    save_tensors(path, *_checked(load(content), metadata, _TRUNK_CHECKSUM))


def load_tensors(path: Path, trunk: bool = False) -> tuple[State, dict[str, str]]:
    """The tensors and the metadata. Raises OSError for a damaged file. One without a checksum is taken as it is.

    With `trunk`, the other tensors are left unread unless they are needed to check it.
    """
    try:
        # Mapping costs neither time nor memory, but a file overwritten in place would change the running model.
        # The Hub's cache never does that.
        with safe_open(path, "pt", backend="mmap" if in_cache(path) else "pread") as file:
            metadata = file.metadata() or {}
            if trunk and is_divisible(metadata):
                names = [name for name in file.offset_keys() if name.startswith(TRUNK)]
                return _checked({name: file.get_tensor(name) for name in names}, metadata, _TRUNK_CHECKSUM)
            return _checked(file.get_tensors(), metadata, _CHECKSUM)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def trunk_of(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if name.startswith(TRUNK)}


def is_divisible(metadata: Mapping[str, str]) -> bool:
    """Whether a file's trunk can be checked as well alone as with the rest. Not so in those that 0.1.0 wrote."""
    return _TRUNK_CHECKSUM in metadata or _CHECKSUM not in metadata


def _checked(tensors: State, metadata: Mapping[str, str], key: str) -> tuple[State, dict[str, str]]:
    """The metadata comes back without checksums. The whole file's checksum covers the trunk's."""
    covered = {name: value for name, value in metadata.items() if name not in (key, _CHECKSUM)}
    if (stored := metadata.get(key)) and stored != _checksum(tensors, covered):
        raise OSError("its checksum does not match")
    covered.pop(_TRUNK_CHECKSUM, None)
    return tensors, covered


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    crc = zlib.crc32(json.dumps([layout, dict(metadata)], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].as_strided([tensors[name].numel()], [1]).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def read_state(file: Path, trunk: bool = False) -> State:
    """The tensors in a safetensors file or a PyTorch checkpoint. A pickle may hold tensors and plain values only.

    With `trunk`, all but the convolutions may be left out.
    """
    if not file.is_file():
        raise WeightsError(f"There is no file {file}. Check the path.")
    if file.suffix in (".safetensors", TRUNK_SUFFIX):
        try:
            return load_tensors(file, trunk)[0]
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
