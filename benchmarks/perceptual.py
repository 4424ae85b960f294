"""Times the perceptual distances beside their peers, in one run, and prints the tables of docs/perceptual.md.

python -m benchmarks.perceptual PHOTOS [--only WORD,...] [--rounds 3] [--device cuda] [--save FILE.json]
"""

import gc
import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from benchmarks import distances, peers
from benchmarks.conversions import Converted, Dense
from benchmarks.processes import megabytes
from benchmarks.race import OURS, Heats, least_cosine
from benchmarks.races import BF16, Bench, mosaic, net
from benchmarks.speed import PACKAGES, arguments, run_rows
from benchmarks.tables import fastest, perceptual_tables

MOST_ERROR, LEAST_COSINE = 2e-4, 0.995
"""A setting counts if it keeps to these: in a row about the value alone, to the first."""
_LOSS_SCALE = 2.0**14
"""Without one, fp16's gradients underflow."""
_GPU_CALLS = 20
"""In a round. A GPU is waited for only after the last, as in a training loop."""


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    batch: int = 1
    across: int = 1
    """How many photos lie side by side in a picture."""

    def __str__(self) -> str:
        return f"{self.width}×{self.height}" + f", batch {self.batch}" * (self.batch > 1)


SIZES = {"256": Size(256, 256, batch=8), "512": Size(512, 512, across=2), "1080": Size(1920, 1080, across=4)}


def blurred(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def compressed(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def noisy(image: Image.Image, deviation: float) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).normal(image, deviation).round().clip(0, 255).astype(np.uint8))


_DISTORTIONS = (
    *((compressed, 30), (blurred, 1), (noisy, 10)),
    *((compressed, 75), (blurred, 3), (noisy, 25)),
    *((compressed, 10), (noisy, 3)),
)


def pairs(bench: Bench, size: Size) -> np.ndarray:
    """The distorted copies and the photos, as uint8 of shape (2, batch, height, width, 3)."""
    files = iter(bench.some(size.batch * size.across**2))
    photos = [mosaic(files, (size.width, size.height), size.across) for _ in range(size.batch)]
    copies = [distort(photo, amount) for photo, (distort, amount) in zip(photos, _DISTORTIONS, strict=False)]
    return np.stack([np.stack(copies), np.stack(photos)])


def tensors(pixels: np.ndarray, device: str) -> Tensor:
    return torch.from_numpy(pixels).to(device).movedim(-1, -3).contiguous() / 255


def compute(distance: distances.Distance, x: Tensor, y: Tensor, gradient: bool) -> tuple[Tensor, Tensor | None]:
    """The values, and their gradient for `x` if that is asked for."""
    for _ in range(_GPU_CALLS if x.is_cuda else 1):
        x = x.detach().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient):
            values = distance(x, y).float()
            if gradient:
                (_LOSS_SCALE * values.sum()).backward()
    return values.detach().cpu(), x.grad  # copying the values waits for all that a GPU has been given


def _title(work: str, size: Size, gradient: bool, device: str) -> str:
    return "GPU: " * (device == "cuda") + f"{work}, {size}" + ", with gradient" * gradient


@dataclass(frozen=True)
class Rows:
    bench: Bench
    device: str
    rounds: int
    results: dict[str, Any]

    def race(
        self, work: str, makers: distances.Makers, size: Size, gradient: bool, inexact: list[str] | None = None
    ) -> dict[str, Any]:
        """Times are for one pair. Unless `inexact` says which settings do not count, this row's pairs decide it."""
        torch.compiler.reset()  # past eight graphs for one function, torch would fall back to eager
        x, y = tensors(pairs(self.bench, size), self.device)
        heats = Heats({name: partial(compute, make(self.device), x, y, gradient) for name, make in makers.items()})
        true_values, true_gradients = next(iter(heats.answers.values()))
        errors, cosines = {}, {}
        for name, (values, gradients) in heats.answers.items():
            errors[name] = (values - true_values).abs().max().item()
            if gradient:
                cosines[name] = least_cosine(*(one.flatten(1).cpu().numpy() for one in (gradients, true_gradients)))
        if inexact is None:
            inexact = [one for one in makers if not (errors[one] <= MOST_ERROR and cosines.get(one, 1) >= LEAST_COSINE)]
        times = heats.run(self.rounds, size.batch * (_GPU_CALLS if x.is_cuda else 1), inexact=inexact)
        title = _title(work, size, gradient, self.device)
        return {"title": title, **times, "errors": errors, "cosines": cosines, "inexact": inexact}

    def lpips(self, size: Size, gradient: bool, heat: str) -> dict[str, Any]:
        """Every setting runs in the row called `heat`, at the smallest size. On a CPU, only its winners go on."""
        makers = distances.lpips(self.device)
        if size == SIZES["256"]:
            return self.race("LPIPS", makers, size, gradient)
        first = self.results.get(heat) or self.lpips(SIZES["256"], gradient, heat)
        if self.device == "cpu":
            makers = {name: makers[name] for name in ("lpips", fastest(first, exact=True), fastest(first), OURS)}
        return self.race("LPIPS", makers, size, gradient, first["inexact"])

    def trunk(self, size: Size) -> dict[str, Any]:
        """We compute LPIPS. The peers take each picture from uint8 to relu5_3, and give its mean over positions."""
        converted = Converted(Dense(net(self.bench, "D")[1], fc=False), self.bench.scratch / "trunk")
        pixels = pairs(self.bench, size)
        pictures = list(pixels.reshape(-1, 1, *pixels.shape[2:]))
        latency = len(pictures) < torch.get_num_threads()
        others = {
            "OpenVINO": peers.openvino(converted, BF16, latency),
            "MNN": peers.mnn(converted, latency),
            "ncnn": peers.ncnn(converted, BF16, latency),
        }
        contenders = {name: partial(peer, lambda picture: [picture], pictures) for name, peer in others.items()}
        contenders[OURS] = partial(compute, distances.lpips("cpu")[OURS]("cpu"), *tensors(pixels, "cpu"), False)
        return {"title": f"LPIPS against its trunk alone, {size}", **Heats(contenders).run(self.rounds, size.batch)}

    def memory(self, size: Size, gradient: bool) -> dict[str, Any]:
        """The peak above the imports, so with the weights and the pictures."""
        np.save(file := self.bench.scratch / "pairs.npy", pairs(self.bench, size))
        if self.device == "cuda":
            names, peak = ["lpips, fp16", "lpips, bf16"], _peak_on_the_gpu
        else:
            names, peak = ["lpips"], _peak_of_a_process
        peak(OURS, str(file), gradient)  # fills our caches
        peaks = {name: peak(name, str(file), gradient) for name in [*names, OURS]}
        return {"title": _title("peak memory of LPIPS", size, gradient, self.device), "unit": "MB", "medians": peaks}


def lpips_once(name: str, file: str, gradient: bool, device: str = "cpu") -> None:
    compute(distances.lpips(device)[name](device), *tensors(np.load(file), device), gradient)


def _peak_of_a_process(*call: object) -> float:
    python = [sys.executable, "-c"]
    imports = "import lpips; from vggzoo import LPIPS; from benchmarks.perceptual import lpips_once"
    idle, working = (megabytes([*python, code], dict(os.environ)) for code in (imports, f"{imports}; lpips_once{call}"))
    return working - idle


def _peak_on_the_gpu(name: str, file: str, gradient: bool) -> float:
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    lpips_once(name, file, gradient, "cuda")
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def rows(device: str) -> dict[str, Callable[[Rows], dict[str, Any]]]:
    gpu, works, found = "gpu-" * (device == "cuda"), {"value": False, "gradient": True}.items(), {}
    for (work, gradient), (side, size) in product(works, SIZES.items()):
        name = f"{gpu}lpips-{work}"
        found[f"{name}-{side}"] = partial(Rows.lpips, size=size, gradient=gradient, heat=f"{name}-256")
    if device == "cpu":
        smaller = {"dists": ("DISTS", distances.DISTS), "loss": ("`PerceptualLoss`", distances.LOSS)}
        smaller["layers"] = "the same loss over `Layers`, fp32", distances.LAYERS
        for (name, (title, makers)), (work, gradient) in product(smaller.items(), works):
            found[f"{name}-{work}"] = partial(
                Rows.race, work=title, makers=makers, size=SIZES["256"], gradient=gradient
            )
        found |= {f"trunk-{side}": partial(Rows.trunk, size=size) for side, size in SIZES.items()}
    for work, gradient in works:
        found[f"{gpu}memory-{work}"] = partial(Rows.memory, size=SIZES["1080"], gradient=gradient)
    return found


def main() -> None:
    options = arguments(__doc__, rounds=3).parse_args()
    torch.backends.cudnn.allow_tf32 = False  # or the reference on a GPU would not be fp32
    found = rows(options.device)

    def row(name: str, bench: Bench, results: dict[str, Any]) -> dict[str, Any]:
        return found[name](Rows(bench, options.device, options.rounds, results))

    results = run_rows(found, row, options, (*PACKAGES, "lpips", "torchmetrics", "DISTS_pytorch"))
    print(*perceptual_tables(results), sep="\n\n")


if __name__ == "__main__":
    main()
