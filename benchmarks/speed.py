"""Times what users call beside the peers, in one run, and prints the table of docs/speed.md.

python -m benchmarks.speed PHOTOS [--only WORD,...] [--rounds 3] [--device cuda] [--save FILE.json]
"""

import argparse
import json
import os
import platform
import tempfile
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks import processes, races
from benchmarks.tables import speed_table
from vggzoo.data.datasets import find_images


def machine(device: str) -> dict[str, object]:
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
        "versions": {name: installed(name) for name in ("torch", "timm", "numba", "openvino", "onnxruntime")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos of mixed sizes, without colour profiles")
    parser.add_argument("--only", default="", help="run the rows whose names hold one of these words")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--save", type=Path, help="a JSON file to put the rows into, beside those that it has")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    results = json.loads(options.save.read_text()) if options.save and options.save.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        bench = races.Bench(find_images([options.photos]), Path(scratch))
        rows = races.GPU_ROWS if options.device == "cuda" else races.CPU_ROWS | processes.ROWS
        for name, make in rows.items():
            if any(word in name for word in options.only.split(",")):
                results[name] = make(bench).run(options.rounds) | {"machine": machine(options.device)}
                print(name, results[name]["medians"], flush=True)
                if options.save:
                    options.save.write_text(json.dumps(results, indent=1) + "\n")
    print(speed_table(results))


if __name__ == "__main__":
    main()
