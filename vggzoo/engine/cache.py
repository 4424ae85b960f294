"""Keeps the zoo's nets on disk as the CPU kernels read them, so that a command starts without torch or timm.

An entry's name holds a hash of all that it was made from, so a stale one is never read. A damaged one is made again.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from vggzoo.compiling import source_checksum
from vggzoo.engine.cpu.backend import CpuBackend
from vggzoo.engine.cpu.maps import allocate
from vggzoo.engine.cpu.resampling import Resampling
from vggzoo.engine.cpu.sparse import Sparse
from vggzoo.engine.cpu.vectors import PANEL
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.engine import Engine, kernel_precision
from vggzoo.engine.prepared import Prepared, prepare
from vggzoo.errors import RunError
from vggzoo.files import exclusive, replacing
from vggzoo.machine import cache_folder
from vggzoo.registry import zoo
from vggzoo.weights.hub import fetch_weights

_CLASSES = {part.__name__: part for part in (Prepared, Engine, CpuBackend, Winograd, Sparse, Resampling)}


def prepare_for_kernels(name: str, layer: str | None, precision: str) -> Prepared:
    """`prepare`, for the CPU's own kernels. The two usual layers, relu7 and fc8, share one entry."""
    entry = _entry(name, kernel_precision(precision)) if layer in (None, "relu7", "fc8") else None
    if not entry:
        return prepare(name, layer, "cpu", precision)
    try:
        whole = _read(entry)
    except (OSError, ValueError, LookupError, EOFError, BadZipFile):
        whole = prepare(name, "fc8", "cpu", precision)
        with suppress(OSError, RunError):  # going without the cache costs only time
            _write(entry, whole)
    return whole if layer == "fc8" else replace(whole, engine=_without_fc8(whole))


def _entry(name: str, precision: str | None) -> Path | None:
    """For a plugin's weights only, which bounds the cache's size."""
    folder = cache_folder()
    weights = zoo().weights.get(name) or next(iter(zoo().weights_of(name)), None)
    if not (folder and weights) or Path(name).exists():
        return None
    spec = zoo().nets[weights.net]
    file = weights.source if isinstance(weights.source, Path) else fetch_weights(weights.source)
    if not file.is_file():
        return None
    code = [source_checksum(Path(__file__).parents[1] / part) for part in ("engine", "models", "weights")]
    made_from = spec, weights, file.resolve(), file.stat().st_size, file.stat().st_mtime_ns, PANEL, code
    digest = hashlib.sha256(ascii(made_from).encode()).hexdigest()[:16]
    return folder / f"{weights.name}.{precision}" / f"{digest}.npz"


def _write(entry: Path, prepared: Prepared) -> None:
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[key := str(len(arrays))] = value
            return {"array": key}
        if type(value) not in _CLASSES.values():
            raise RunError("A net with a step that goes through torch cannot start without it.")
        return {"class": type(value).__name__, **vars(value)}

    outline = json.dumps(prepared, default=encode)
    with exclusive(entry.parent):
        for stale in entry.parent.glob("*.npz"):
            stale.unlink()
        with replacing(entry) as draft:
            np.savez(draft, outline=np.frombuffer(outline.encode(), np.uint8), **arrays)


def _read(entry: Path) -> Prepared:
    def decode(value: dict[str, Any]) -> Any:
        if "array" in value:
            stored = arrays[value["array"]]
            aligned = allocate(stored.shape, stored.dtype)
            aligned[:] = stored
            return aligned
        return _CLASSES[value.pop("class")](**value) if "class" in value else value

    with np.load(entry) as arrays:  # a zip file, whose checksums are checked as it is read
        return json.loads(arrays["outline"].tobytes(), object_hook=decode)


def _without_fc8(whole: Prepared) -> Engine:
    backend, channels = whole.engine.backend, zoo().nets[whole.config["architecture"]].hidden
    assert isinstance(backend, CpuBackend)
    backend = replace(backend, kernels=backend.kernels[:-1], channels=channels)
    return replace(whole.engine, backend=backend, layer="relu7", channels=channels)
