"""Keeps nets on disk as the CPU kernels read them, so that a command starts without torch or timm.

An entry's name holds a hash of all that it was made from, so a stale one is never read. A damaged one is made again.
Each kind of processor and each environment has a folder of its own for a net, since they may share a home.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

from vggzoo.compiling import source_checksum
from vggzoo.engine.cpu import storing
from vggzoo.engine.cpu.backend import CpuBackend
from vggzoo.engine.cpu.normalising import Normalising
from vggzoo.engine.cpu.pooling import MaxPooling, Resampling
from vggzoo.engine.cpu.sparse import Sparse
from vggzoo.engine.cpu.vectors import HAS_AVX512, HAS_BF16
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.engine import Engine, kernel_precision
from vggzoo.engine.prepared import Prepared, prepare
from vggzoo.errors import RunError
from vggzoo.files import exclusive, replacing
from vggzoo.machine import cache_folder
from vggzoo.registry import load_model, zoo
from vggzoo.weights.hub import CONFIG, WEIGHT_FILES, fetch_weights, in_cache, local_folder

MOST_BYTES = 4 * 10**9
"""Beyond this, the entries that have gone unused the longest are deleted."""
_SUFFIX = ".vggzoo"
_CLASSES = Prepared, Engine, CpuBackend, Winograd, Sparse, MaxPooling, Normalising, Resampling


def prepare_for_kernels(name: str, layer: str | None, precision: str) -> Prepared:
    """`prepare`, for the CPU's own kernels. The two usual layers, relu7 and fc8, share one entry."""
    stored_layer = "fc8" if layer in (None, "relu7") else str(layer)
    entry = _entry(name, stored_layer, kernel_precision(precision))
    stored = _read(entry) if entry else None
    if not stored:
        model = load_model(name)
        if not (entry and _can_store(model)):
            return prepare(model, name, layer, "cpu", precision)
        stored = prepare(model, name, stored_layer, "cpu", precision)
        with suppress(OSError, RunError, TypeError):  # going without the cache costs only time
            _write(entry, stored)
    return stored if layer == stored_layer else replace(stored, engine=_without_fc8(stored.engine))


def _entry(name: str, layer: str, precision: str | None) -> Path | None:
    """None for the models that only timm or the Hub can tell us about."""
    cache = cache_folder()
    if not (cache and layer.isidentifier()):
        return None
    if folder := local_folder(name):
        source, weights = f"folder-{_digest(folder.absolute())}", None
        files = [folder / file for file in (CONFIG, *WEIGHT_FILES)]
    elif weights := zoo().weights.get(name) or next(iter(zoo().weights_of(name)), None):
        source = weights.name
        files = [weights.source if isinstance(weights.source, Path) else fetch_weights(weights.source)]
    else:
        return None
    code = [source_checksum(Path(__file__).parents[1] / part) for part in ("engine", "models", "weights")]
    environment = _digest(
        (HAS_AVX512, HAS_BF16, code, version("timm"), zoo().nets, weights, [*map(Path.absolute, files)])
    )
    return cache / f"{source}.{precision}.{environment}" / f"{layer}.{_digest([*map(_state, files)])}{_SUFFIX}"


def _state(file: Path) -> object:
    """Changes whenever the file does. The Hub's are named for their content. A copy may keep its source's mtime."""
    with suppress(OSError, ValueError):  # the second for a name that no file can have
        status, real = file.stat(), file.resolve()
        from_hub = in_cache(file) and real.parent.name == "blobs"
        return real, status.st_size, from_hub or (status.st_mtime_ns, status.st_ctime_ns)
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _can_store(model: Any) -> bool:
    """Not a folder that is named like a model, since only timm can tell which of the two a user means."""
    import timm

    from vggzoo.engine.lower import has_steps_through

    config = model.pretrained_cfg
    ambiguous = config.get("source") == "local-dir" and timm.is_model(Path(config["file"]).name)
    is_plain = isinstance(model, timm.models.VGG) and bool(model.num_classes) and has_steps_through(model, "fc8")
    return is_plain and not ambiguous


def _read(entry: Path) -> Prepared | None:
    with suppress(OSError):
        os.utime(entry)
    with suppress(OSError, ValueError, LookupError, TypeError):
        return storing.read(entry, _CLASSES)
    return None


def _write(entry: Path, prepared: Prepared) -> None:
    entry.parent.mkdir(0o700, parents=True, exist_ok=True)  # the weights may be private
    with exclusive(entry.parent):
        for other in entry.parent.glob("[!.]*"):
            if other.suffixes != entry.suffixes:  # made from earlier weights
                other.unlink()
        with replacing(entry) as draft:
            storing.write(draft, prepared, _CLASSES)
    # One level further down lies what a kill has left.
    stored = [file for depth in ("*", "*/.*") for file in entry.parents[1].glob(f"{depth}/*{_SUFFIX}")]
    latest = sorted(stored, key=os.path.getmtime, reverse=True)
    for other, total in zip(latest, list(accumulate(map(os.path.getsize, latest))), strict=True):
        if total > MOST_BYTES:
            other.unlink()


def _without_fc8(whole: Engine) -> Engine:
    assert isinstance(whole.backend, CpuBackend)
    backend = replace(whole.backend, kernels=whole.backend.kernels[:-1], widths=whole.backend.widths[:-1])
    return replace(whole, backend=backend, layer="relu7", channels=backend.widths[-1])
