"""Numba, as this package uses it."""

import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

_compile = partial(numba.njit, nogil=True, error_model="numpy")  # a check for division by zero would stop vectorising


def compiled(function: Callable[..., Any]) -> Any:
    """Compile `function` to run without the interpreter's lock, and keep the result on disk where that is possible."""
    # Numba notices a change to the function's own file only. The cache's name makes it notice the files beside it.
    function.__qualname__ += source_checksum(Path(function.__code__.co_filename).parent)
    try:
        return _compile(function, cache=True)
    except RuntimeError:  # neither the package nor the user's cache folder can be written to
        return _compile(function)


@cache
def source_checksum(package: Path) -> str:
    return f"_{zlib.crc32(b''.join(map(Path.read_bytes, sorted(package.rglob('*.py'))))):x}"
