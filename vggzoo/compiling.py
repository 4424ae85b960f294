"""Numba, as this package uses it."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import register_jitable

_TARGET = cpu_target.target_context.codegen().magic_tuple()  # the platform, the processor's name and its features
CPU_FEATURES = frozenset(feature[1:] for feature in _TARGET[2].split(",") if feature.startswith("+"))
"""What Numba compiles for, after NUMBA_ENABLE_AVX, NUMBA_CPU_NAME and NUMBA_CPU_FEATURES have had their say."""


def compiled(function: Callable[..., Any]) -> Any:
    """Compile `function` to run without the interpreter's lock, and keep the result on disk where that is possible."""
    # Numba notices a change to the function's own file only. The cache's name makes it notice the files beside it,
    # and keeps apart the processors and versions of Numba that share a folder.
    function.__qualname__ += source_checksum(Path(function.__code__.co_filename).parent)
    function.__qualname__ += f"_{zlib.crc32(ascii((_TARGET, numba.__version__)).encode()):x}"
    # With Python's error model, a check for division by zero would stop vectorising.
    dispatcher: Any = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # neither the package nor the user's cache folder can be written to
        dispatcher._cache = _CheckedCache(function)
    return dispatcher


def subroutine(function: Callable[..., Any]) -> Any:
    """For a function that only `compiled` ones call. It compiles sooner, having no way in from Python."""
    return register_jitable(error_model="numpy")(function)


class _CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba's own first imports all that it could compile, SciPy included. Machine code needs only the runtime."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _CheckedFiles(IndexDataCacheFile):
    """Damaged files count as missing. Numba's own would raise, or run whatever machine code they hold."""

    def save(self, key: Any, data: Any) -> None:
        body = dumps((key, data))  # processes that compile at once may give two signatures one file
        with suppress(OSError):  # going without the cache costs only time
            super().save(key, (zlib.crc32(body), body))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling fails in too many ways to list
            checksum, body = super().load(key)
            if checksum == zlib.crc32(body):
                stored_key, data = pickle.loads(body)
                return data if stored_key == key else None
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            return dict(super()._load_index())
        return {}


@cache
def source_checksum(package: Path) -> str:
    return f"_{zlib.crc32(b''.join(map(Path.read_bytes, sorted(package.rglob('*.py'))))):x}"
