"""Times what users call beside the peers, in one run, and prints the table of docs/speed.md.

python -m benchmarks.speed PHOTOS [--only WORD,...] [--rounds 5] [--device cuda] [--released DIR] [--save FILE.json]
"""

import argparse
import gc
import json
import os
import platform
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import processes, races
from benchmarks.instruction_sets import INSTRUCTION_SETS
from benchmarks.released import Released
from benchmarks.tables import released_tables, speed_table
from vggzoo.data.datasets import find_images

_THREE = (256, 384, 512)
_D_256 = partial(races.descriptors, letter="D", scales=(256,), released=True)
# Rows that use the same net stand together, since only the last net and its conversions are kept.
CPU_ROWS = {
    "d-256": partial(_D_256, count=16, everyone=True),
    "fp32": partial(_D_256, count=8, fp32=True, everyone=True),
    **{name: partial(_D_256, count=8, held_to=one) for name, one in INSTRUCTION_SETS.items() if one.available},
    "d-three": partial(races.descriptors, letter="D", scales=_THREE, count=4, released=True),
    "large-photos": partial(races.large_photos, count=16),
    "dense": partial(races.evaluation, views="dense", count=12),
    "multi-crop": partial(races.evaluation, views="multi-crop", count=1),
    "localisation": partial(races.localisation, count=8),
    "accelerate-32": partial(races.accelerated, batch=32, count=32),
    "accelerate-1": partial(races.accelerated, batch=1, count=16),
    "a-256": partial(races.descriptors, letter="A", scales=(256,), count=8),
    "a-three": partial(races.descriptors, letter="A", scales=_THREE, count=4),
    "e-256": partial(races.descriptors, letter="E", scales=(256,), count=16, released=True),
    "e-three": partial(races.descriptors, letter="E", scales=_THREE, count=4, released=True),
    "lrn": partial(races.descriptors, letter="A-LRN", scales=(256,), count=8),
    "5x5": partial(races.descriptors, letter="B-5x5", scales=(256,), count=8),
    "c-256": partial(races.descriptors, letter="C", scales=(256,), count=8),
    "predict": processes.predict,
    "predict-own": partial(processes.predict, own_model=True),
    "extract": partial(processes.extract, short_side=256, count=12),
    "help": processes.show_help,
    "memory-256": partial(processes.extract, short_side=256, count=8, memory=True),
    "memory-768": partial(processes.extract, short_side=768, count=2, memory=True),
}
GPU_ROWS = {"gpu-256": partial(races.gpu_descriptors, scales=(256,), count=9000)}
PACKAGES = ("torch", "timm", "numba", "openvino", "MNN", "ncnn", "onnxruntime")


def machine(device: str, packages: Sequence[str]) -> dict[str, object]:
    def installed(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    return {
        "date": date.today().isoformat(),
        "processor": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": {name: installed(name) for name in packages},
    }


def measure(name: str, bench: races.Bench, rounds: int) -> dict[str, object]:
    needed = INSTRUCTION_SETS[name].environment if name in INSTRUCTION_SETS else {}
    if not needed.items() <= os.environ.items():
        with patch.dict(os.environ, needed), ProcessPoolExecutor(1, get_context("spawn")) as elsewhere:
            return elsewhere.submit(measure, name, bench, rounds).result()
    return (CPU_ROWS | GPU_ROWS)[name](bench).run(rounds)


def arguments(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos of mixed sizes, without colour profiles")
    parser.add_argument("--only", default="", help="run the rows whose names hold one of these words")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--save", type=Path, help="a JSON file to put the rows into, beside those that it has")
    return parser


def run_rows(
    names: Iterable[str],
    row: Callable[[str, races.Bench, dict[str, Any]], dict[str, Any]],
    options: argparse.Namespace,
    packages: Sequence[str] = PACKAGES,
    released: Path | None = None,
) -> dict[str, Any]:
    """The saved results, and those of the rows that `--only` picks. `row` is given the results so far."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    results = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        earlier = released and Released(released.resolve(), Path(scratch, "released-cache"))
        bench = races.Bench(find_images([options.photos]), Path(scratch), earlier)
        os.environ["VGGZOO_CACHE"] = str(bench.scratch / "cache")  # so that the user's own stays as it is
        for name in names:
            if any(word in name for word in options.only.split(",")):
                gc.collect()  # the last row's contenders hold gigabytes
                results[name] = row(name, bench, results) | {"machine": machine(options.device, packages)}
                print(name, results[name]["medians"], flush=True)
                if options.save:
                    options.save.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> None:
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--released", type=Path, help="a checkout of an earlier vggzoo, to time beside this one")
    options = parser.parse_args()
    if options.released and not (options.released / "vggzoo" / "__init__.py").is_file():
        parser.error(f"{options.released} is no checkout of vggzoo")
    names = GPU_ROWS if options.device == "cuda" else CPU_ROWS
    results = run_rows(
        names, lambda name, bench, _: measure(name, bench, options.rounds), options, released=options.released
    )
    print(speed_table(results), *released_tables(results), sep="\n\n")


if __name__ == "__main__":
    main()
