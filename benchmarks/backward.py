"""Times a training step on the CPU beside plain torch, in one run, and prints the table of docs/training.md.

python -m benchmarks.backward PHOTOS [--only WORD,...] [--rounds 3] [--save FILE.json]
"""

import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torchvision
from PIL import Image
from torch.nn.functional import cross_entropy

import vggzoo
from benchmarks.race import OURS, is_peer
from benchmarks.races import BF16, Bench
from benchmarks.speed import arguments, run_rows
from benchmarks.tables import training_table

ROWS = {
    "a": ("A", "vgg11", 32),
    "d": ("D", "vgg16", 32),
    "a-bn": ("A with batch norm", "vgg11_bn", 32),
    "d-bn": ("D with batch norm", "vgg16_bn", 32),
    "d-small": ("D", "vgg16", 2),
}
# By default glibc gives each large tensor back to the system, and torch waits for fresh pages at every layer.
KEPT_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=100000000000:glibc.malloc.hugetlb=1"


@dataclass(frozen=True)
class Setting:
    precision: str
    compiled: bool = False
    tunables: str = ""


def settings() -> dict[str, Setting]:
    found = {OURS: Setting("auto"), f"{OURS} in fp32": Setting("fp32")}
    for precision in ["fp32", *["bf16"] * BF16]:
        found[f"torch, {precision}"] = Setting(precision)
        found[f"torch, {precision}, tuned malloc"] = Setting(precision, tunables=KEPT_MEMORY)
        found[f"torch, {precision}, tuned malloc, compiled"] = Setting(precision, True, KEPT_MEMORY)
    return found


def steps(name: str, architecture: str, photos: list[Path], rounds: int) -> tuple[float, float]:
    """In a process of its own: the median step in ms, and the process's peak in MB."""
    setting, prepare = settings()[name], torchvision.models.VGG16_Weights.DEFAULT.transforms()
    x, labels = torch.stack([prepare(Image.open(file).convert("RGB")) for file in photos]), torch.arange(len(photos))
    torch.manual_seed(0)
    net = model = torchvision.models.get_model(architecture)
    if is_peer(name):
        model.features.to(memory_format=torch.channels_last)
        net, x = torch.compile(model, disable=not setting.compiled), x.contiguous(memory_format=torch.channels_last)
    else:
        net = vggzoo.accelerate(model, train=True, precision=setting.precision)
    optimiser, seconds = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True), []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=setting.precision == "bf16"):
            loss = cross_entropy(net(x), labels)
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return 1000 * statistics.median(seconds[1:]), peak


def main() -> None:
    options = arguments(__doc__, rounds=3).parse_args()

    def row(key: str, bench: Bench, _: object) -> dict[str, Any]:
        (title, architecture, batch), found = ROWS[key], {}
        for name, setting in settings().items():
            with (
                patch.dict(os.environ, GLIBC_TUNABLES=setting.tunables),
                ProcessPoolExecutor(1, get_context("spawn")) as elsewhere,
            ):
                found[name] = elsewhere.submit(steps, name, architecture, bench.some(batch), options.rounds).result()
        medians, peaks = (dict(zip(found, column, strict=True)) for column in zip(*found.values(), strict=True))
        return {"title": f"{title}, batch {batch}", "unit": "ms", "medians": medians, "megabytes": peaks}

    print(training_table(run_rows(ROWS, row, options, ("torch", "torchvision", "numba"))))


if __name__ == "__main__":
    main()
