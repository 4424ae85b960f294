"""A net's kernels in one file, which is mapped into memory and not copied.

The file holds the arrays, each from the start of a cache line; a JSON outline of the objects; and a trailer.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.engine.cpu.vectors import LINE

_ARRAY, _CLASS = "vggzoo array", "vggzoo class"  # the outline also holds a user's config, with keys of its own
_TRAILER = struct.Struct("<QI")  # where the outline starts, and the checksum of everything before the trailer


def write(file: Path, value: Any, classes: Iterable[type]) -> None:
    """`value` is made of dataclasses of these `classes`, arrays and what JSON holds. Anything else is a TypeError."""
    pieces: list[Any] = []

    def encode(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            start = sum(map(len, pieces))
            pieces.extend([part.ravel().view(np.uint8), bytes(-part.nbytes % LINE)])
            return {_ARRAY: [part.shape, part.dtype.name, start]}
        if type(part) not in classes:
            raise TypeError(f"a {type(part).__name__} cannot be stored")
        return {_CLASS: type(part).__name__, **vars(part)}

    outline, checksum = json.dumps(value, default=encode).encode(), 0
    with file.open("wb") as stream:
        for piece in (*pieces, outline):
            stream.write(piece)
            checksum = zlib.crc32(piece, checksum)
        stream.write(_TRAILER.pack(sum(map(len, pieces)), checksum))


def read(file: Path, classes: Iterable[type]) -> Any:
    """A damaged file is a ValueError."""
    # Mapped for copying on write only because Numba would compile its kernels again for read-only arrays.
    body, trailer = np.split(np.asarray(np.memmap(file, np.uint8, "c")), [-_TRAILER.size])
    outline, checksum = _TRAILER.unpack(trailer.tobytes().ljust(_TRAILER.size))
    if zlib.crc32(body.data) != checksum:
        raise ValueError(f"{file} is damaged")
    by_name = {known.__name__: known for known in classes}

    def decode(part: dict[str, Any]) -> Any:
        if _ARRAY in part:
            shape, dtype, start = part[_ARRAY]
            return np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape)
        return by_name[part.pop(_CLASS)](**part) if _CLASS in part else part

    return json.loads(body[outline:].tobytes(), object_hook=decode)
