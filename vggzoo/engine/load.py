"""From a model's name to its engine. Nets for the CPU's kernels are cached, so that a command starts without torch.

An entry's name holds a hash of all that it was made from, so a stale one is never read. A damaged one is made again.
Each kind of processor and each environment has a folder of its own for a net, since they may share a home.
"""

import hashlib
import json
import os
import sys
import zlib
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.compiling import source_checksum
from vggzoo.engine.cpu.backend import CpuBackend
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.cpu.ops import LRN, AdaptivePooling
from vggzoo.engine.cpu.pooling import Pool
from vggzoo.engine.cpu.simd import LINE
from vggzoo.engine.cpu.sparse import Sparse
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.engine import Engine, MaxHead
from vggzoo.errors import RunError
from vggzoo.files import cache_folder, exclusive, replacing
from vggzoo.models.load import ModelSource, in_trunk, load_model, load_trunk, resolve
from vggzoo.models.registry import zoo
from vggzoo.weights.hub import in_cache

MOST_BYTES = 4 * 10**9
"""Beyond this, the entries that have gone unused the longest are deleted."""
_SUFFIX = ".vggzoo"
_ARRAY, _CLASS = "vggzoo array", "vggzoo class"  # an outline also holds a user's config, with keys of its own
_CLASSES = {kind.__name__: kind for kind in (Engine, MaxHead, CpuBackend, Winograd, Sparse, Pool, LRN, AdaptivePooling)}


def load_engine(name: str, layer: str | None = None, device: str = "auto", precision: str = "auto") -> Engine:
    """`build_engine` for the model that `--model` names. The two usual layers, relu7 and fc8, share a cache entry.

    For a layer before fc6 only the convolutions are loaded, and the engine's `sha256` is of them alone.
    """
    source, stored_layer = resolve(name), "fc8" if layer in (None, "relu7") else str(layer)
    numbers = this_processor().formats.get(precision)
    on_cpu = device == "cpu" or (device == "auto" and not may_have_gpu())
    entry = _entry(source, stored_layer, numbers.name) if on_cpu and numbers else None
    if not (entry and (engine := _read(entry))):
        from vggzoo.engine.build import build_engine

        model = load_trunk(name) if in_trunk(stored_layer) else load_model(name)
        entry = entry if entry and _can_store(model, stored_layer) else None
        engine = build_engine(model, *((stored_layer, "cpu") if entry else (layer, device)), precision)
        del model  # writing takes a copy of the packed weights
        with suppress(OSError, RunError, TypeError, ValueError):  # going without the cache costs only time
            if entry:
                _write(entry, engine)
    engine = _without_fc8(engine) if entry and layer != stored_layer else engine
    if not (source.folder or source.repo) and engine.config.get("tag"):  # timm's default weights may change
        source = ModelSource("{architecture}.{tag}".format(**engine.config))
    return replace(engine, name=source.name, title=source.title, exact=precision == "fp32")


def whole_sha256(engine: Engine) -> str:
    """Of all the model's tensors, which for an engine that ends before fc6 means loading the rest."""
    return (load_engine(engine.name, device=engine.device) if in_trunk(engine.layer) else engine).sha256


def may_have_gpu() -> bool:
    """False only on Linux with no driver for NVIDIA, AMD or WSL. Otherwise torch has to be asked."""
    return sys.platform != "linux" or any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))


def _without_fc8(whole: Engine) -> Engine:
    backend: Any = whole.backend
    if isinstance(backend, CpuBackend):
        kernels = backend.kernels[:-1]
        backend = replace(backend, kernels=kernels, units=backend.units[:-1], outputs=[len(kernels) - 1])
    else:
        backend = backend.relu7
    return replace(whole, backend=backend, layer="relu7", channels=len(backend.units[-1]))


def _entry(source: ModelSource, layer: str, precision: str) -> Path | None:
    """None for the models that only timm or the Hub can tell us about."""
    if not ((cache := cache_folder()) and layer.isidentifier() and (files := source.files(in_trunk(layer)))):
        return None
    code = [source_checksum(Path(__file__).parents[1] / part) for part in ("engine", "models", "weights")]
    made_by = this_processor().name, code, version("timm"), zoo().nets, source.weights, [*map(Path.absolute, files)]
    net = source.weights.name if source.weights else "folder"
    return cache / f"{net}.{precision}.{_digest(made_by)}" / f"{layer}.{_digest([*map(_state, files)])}{_SUFFIX}"


def _state(file: Path) -> object:
    """Changes whenever the file does. The Hub's are named for their content. A copy may keep its source's mtime."""
    with suppress(OSError, ValueError):  # the second for a name that no file can have
        status, real = file.stat(), file.resolve()
        from_hub = in_cache(file) and real.parent.name == "blobs"
        return real, status.st_size, from_hub or (status.st_mtime_ns, status.st_ctime_ns)
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _can_store(model: Any, layer: str) -> bool:
    """Not a folder that is named like a model, since only timm can tell which of the two a user means."""
    import timm

    from vggzoo.engine.lower import has_steps_through

    config = model.pretrained_cfg
    ambiguous = config.get("source") == "local-dir" and timm.is_model(Path(config["file"]).name)
    is_plain = isinstance(model, timm.models.VGG) and (
        in_trunk(layer) or (bool(model.num_classes) and has_steps_through(model, "fc8"))
    )
    return is_plain and not ambiguous


def _write(entry: Path, engine: Engine) -> None:
    record = _as_record(engine)
    entry.parent.mkdir(0o700, parents=True, exist_ok=True)  # the weights may be private
    with exclusive(entry.parent):
        for other in entry.parent.glob("[!.]*"):
            if other.suffixes != entry.suffixes:  # made from earlier weights
                other.unlink()
        with replacing(entry) as temporary, temporary.open("wb") as file:
            np.save(file, record)
    # One level further down lies what a kill has left.
    stored = [file for depth in ("*", "*/.*") for file in entry.parents[1].glob(f"{depth}/*{_SUFFIX}")]
    latest = sorted(stored, key=os.path.getmtime, reverse=True)
    for other, total in zip(latest, list(accumulate(map(os.path.getsize, latest))), strict=True):
        if total > MOST_BYTES:
            other.unlink()


def _as_record(engine: Engine) -> np.ndarray:
    """For a .npy file: a field for each array, from the start of a cache line, a JSON outline, and a checksum."""
    fields: dict[str, np.ndarray] = {}

    def encode(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            fields[name := str(len(fields))] = part
            return {_ARRAY: name}
        if type(part) not in _CLASSES.values():
            raise TypeError(f"a {type(part).__name__} cannot be stored")
        return {_CLASS: type(part).__name__, **vars(part)}

    outline = np.array(json.dumps(engine, default=encode).encode())
    fields |= {"outline": outline, "crc32": np.array(0, np.uint32)}
    offsets = [0, *accumulate(array.nbytes + -array.nbytes % LINE for array in fields.values())][:-1]
    layout: Any = {
        "names": [*fields],
        "formats": [(one.dtype, one.shape) for one in fields.values()],
        "offsets": offsets,
    }
    record = np.zeros(1, layout)
    for name, array in fields.items():
        record[name] = array
    record["crc32"] = _checksum(record)
    return record


def _read(entry: Path) -> Engine | None:
    def decode(part: dict[str, Any]) -> Any:
        if _ARRAY in part:
            return record[part[_ARRAY]][0]
        return _CLASSES[part.pop(_CLASS)](**part) if _CLASS in part else part

    with suppress(OSError):
        os.utime(entry)
    with suppress(Exception):  # a damaged header fails in too many ways to list
        # Mapped for copying on write only because Numba would compile its kernels again for read-only arrays.
        record = np.asarray(np.load(entry, mmap_mode="c"))
        if record["crc32"] == _checksum(record):
            return json.loads(record["outline"][0], object_hook=decode)
    return None


def _checksum(record: np.ndarray) -> int:
    return zlib.crc32(record.view(np.uint8)[:-4].data)
