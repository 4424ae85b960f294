"""The rows that are timed inside one process, with every model loaded and every shape seen once before."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import vggzoo
from benchmarks import peers
from benchmarks.race import OURS, PLAIN, Race, unit
from vggzoo.errors import WeightsError
from vggzoo.evaluation.fusion import Fusion
from vggzoo.localisation.localiser import Localiser
from vggzoo.models.load import load_model
from vggzoo.models.outputs import output_names
from vggzoo.weights.folder import LocaliserFile, save_folder

_TIMM_NAMES = {"A": "vgg11", "D": "vgg16", "E": "vgg19"}
BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass(frozen=True, eq=False)
class Bench:
    photos: Sequence[Path]
    scratch: Path

    def some(self, count: int) -> list[Path]:
        """Spread over the folder, and repeated if it has too few."""
        return [self.photos[index * max(1, len(self.photos) // count) % len(self.photos)] for index in range(count)]


@lru_cache(1)
def net(bench: Bench, letter: str) -> tuple[str, Any, str]:
    """Our name for a net, a plain model with the same weights, and a remark if those are not the real ones.

    The plain model is timm's own, where timm has the net. Random weights leave fewer zeros for us to skip, and make no
    difference to the peers.
    """
    name, remark = f"vgg_{letter.lower().replace('-', '_')}_repro", ""
    theirs = timm.create_model(_TIMM_NAMES.get(letter, name)).eval()
    try:
        theirs.load_state_dict(load_model(name).state_dict())
    except WeightsError:
        ours = load_model(name, pretrained=False)
        for weight in (parameter for parameter in theirs.parameters() if parameter.ndim > 1):
            torch.nn.init.kaiming_normal_(weight)
        ours.load_state_dict(theirs.state_dict())
        name, remark = str(bench.scratch / letter), ", random weights"
        save_folder(ours, name, origin="random", licence="mit")
    return name, theirs, remark


@lru_cache(1)  # each holds gigabytes
def cpu_peers(model: Any, fp32: bool = False, everyone: bool = False, **output: bool) -> dict[str, peers.Peer]:
    """The plain script and OpenVINO. The rows with `everyone` show that no other peer is clearly faster."""
    dense = peers.Dense(model, **output)
    dtype = torch.bfloat16 if BF16 and not fp32 else torch.float32
    found = {PLAIN: peers.plain(dense), "OpenVINO": peers.openvino(dense, "f32" if dtype == torch.float32 else "bf16")}
    if everyone:
        found["torch, channels-last"] = peers.channels_last(dense, dtype)
        if fp32:
            found["ONNX Runtime"] = peers.onnx_runtime(dense)
        else:
            found["torch.compile"] = peers.channels_last(dense, dtype, compiled=True)
    return found


def rescaled(image: Image.Image, short_side: int) -> np.ndarray:
    size = [round(side * short_side / min(image.size)) for side in image.size]
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def with_flips(scales: Sequence[int], file: Path) -> list[np.ndarray]:
    image = Image.open(file).convert("RGB")
    return [np.stack([pixels, pixels[:, ::-1]]) for pixels in (rescaled(image, scale) for scale in scales)]


def fifty_crops(file: Path) -> list[np.ndarray]:
    pixels = rescaled(Image.open(file).convert("RGB"), 256)
    tops, lefts = (np.linspace(0, side - 224, 5).round().astype(int) for side in pixels.shape[:2])
    rows = [np.stack([pixels[top : top + 224, left : left + 224] for left in lefts]) for top in tops]
    return [*rows, *(row[:, :, ::-1].copy() for row in rows)]


def _descriptors(peer: peers.Peer, prepare: peers.Prepare, files: Sequence[Path]) -> np.ndarray:
    return unit(np.mean(peer(prepare, files), axis=1)).reshape(len(files), -1)


def _probabilities(peer: peers.Peer, prepare: peers.Prepare, files: Sequence[Path]) -> np.ndarray:
    logits = torch.from_numpy(np.stack(peer(prepare, files)))
    return logits.softmax(-1).reshape(len(files), -1, logits.shape[-1]).mean(1).numpy()


def descriptors(
    bench: Bench, letter: str, scales: tuple[int, ...], count: int, fp32: bool = False, everyone: bool = False
) -> Race:
    title = f"descriptors, {letter}, Q={','.join(map(str, scales))}" + ", fp32" * fp32
    return _descriptor_race(bench, title, 1.5 if fp32 else 2, letter, scales, bench.some(count), fp32, everyone)


def large_photos(bench: Bench, count: int) -> Race:
    """Each is a mosaic of 64 photos, so that it has real detail at every pixel, saved as a phone would."""
    files = [bench.scratch / f"large{index}.jpg" for index in range(count)]
    parts = iter(bench.some(64 * count))
    for file in files:
        mosaic = Image.new("RGB", (4032, 3024))
        for place in range(64):
            mosaic.paste(Image.open(next(parts)).resize((504, 378)), (place % 8 * 504, place // 8 * 378))
        mosaic.save(file, quality=90)
    return _descriptor_race(bench, "descriptors, D, 12-megapixel photos", 3, "D", (256,), files)


def _descriptor_race(
    bench: Bench,
    title: str,
    target: float,
    letter: str,
    scales: tuple[int, ...],
    files: list[Path],
    fp32: bool = False,
    everyone: bool = False,
) -> Race:
    name, model, remark = net(bench, letter)
    others, prepare = cpu_peers(model, fp32, everyone), partial(with_flips, scales)
    contenders = {peer: partial(_descriptors, run, prepare, files) for peer, run in others.items()}
    ours = vggzoo.Extractor(name, scales=scales, device="cpu", precision="fp32" if fp32 else "auto")
    return Race(title + remark, target, contenders | {OURS: partial(ours.transform, files)}, time_plain=everyone)


def evaluation(bench: Bench, views: str, count: int) -> Race:
    (name, model, remark), files = net(bench, "D"), bench.some(count)
    prepare = partial(with_flips, [256]) if views == "dense" else fifty_crops
    others = cpu_peers(model, logits=True)
    contenders = {peer: partial(_probabilities, run, prepare, files) for peer, run in others.items()}
    ours = Fusion([name], views, device="cpu")
    return Race(f"{views} evaluation, D, Q=256{remark}", 2, contenders | {OURS: lambda: np.stack(list(ours(files)))})


def localisation(bench: Bench, count: int) -> Race:
    """D stands in for both of a run's nets. The peers only run them; our time includes merging the boxes."""
    (name, model, remark), files, run = net(bench, "D"), bench.some(count), bench.scratch / "localiser"
    classes, about = [str(index) for index in range(1000)], {"origin": "D", "licence": "bsd-3-clause"}
    save_folder(load_model(name), run / "classifier", class_names=classes, **about)
    save_folder(load_model(name, num_classes=4), run, class_names=output_names(classes, per_class=False), **about)
    LocaliserFile("classifier", {}).save(run)
    ours = Localiser([run], device="cpu")

    def three_passes(file: Path) -> list[np.ndarray]:
        [both] = with_flips([256], file)
        return [both, both[:1]]

    others = cpu_peers(model, logits=True)
    contenders = {peer: partial(one, three_passes, files) for peer, one in others.items() if peer != PLAIN}
    return Race(f"dense localisation, D, Q=256{remark}", 2, contenders | {OURS: lambda: list(ours(files))})


def accelerated(bench: Bench, batch: int, count: int) -> Race:
    _, model, remark = net(bench, "D")
    crops = np.stack([with_flips([256], file)[0][0, :224, :224] for file in bench.some(count)])
    batches = list(crops.reshape(-1, batch, *crops.shape[1:]))
    dense, fast = peers.Dense(model, logits=True), vggzoo.accelerate(model, device="cpu")
    inputs = [((torch.from_numpy(one) - dense.mean) / dense.std).permute(0, 3, 1, 2).contiguous() for one in batches]
    others = dict(cpu_peers(model, logits=True))
    if batch == 1:  # each call has to end before the next begins
        others["OpenVINO"] = peers.openvino(dense, "bf16" if BF16 else "f32", hint="LATENCY")

    def theirs(peer: peers.Peer) -> np.ndarray:
        parts = min(batch, torch.get_num_threads())  # one for each of OpenVINO's streams
        return np.concatenate([part for one in batches for part in peer(partial(np.array_split, one), [parts])])

    contenders = {peer: partial(theirs, run) for peer, run in others.items()}
    contenders[OURS] = lambda: torch.cat([fast(x) for x in inputs]).numpy()
    return Race(f"`accelerate`, D, batch {batch}{remark}", 2 if batch > 1 else 1, contenders)


def limit(bench: Bench, count: int) -> Race:
    """Beside one large matrix product with as many operations as Winograd needs for the convolutions alone."""
    (name, model, _), files = net(bench, "D"), bench.some(count)
    operations, pixels = 0.0, sum(with_flips([256], file)[0].size // 3 for file in files)
    for layer in model.features:
        pixels /= 4 if isinstance(layer, torch.nn.MaxPool2d) else 1
        operations += 2 * layer.weight.numel() * pixels / 4 if isinstance(layer, torch.nn.Conv2d) else 0
    square = torch.randn(2048, 2048).to(torch.bfloat16 if BF16 else torch.float32)
    products = range(round(operations / (2 * len(square) ** 3)))
    ours = partial(vggzoo.Extractor(name, device="cpu").transform, files)
    return Race(
        "the limit: descriptors, D, Q=256",
        0,
        {"`torch.mm`": lambda: [len(square @ square) for _ in products], OURS: ours},
    )


def older_processor(bench: Bench, count: int) -> Race:
    """For a process in which AVX-512 and bf16 are switched off. ONNX Runtime has no such switch."""
    (name, model, remark), files = net(bench, "D"), bench.some(count)
    dense, prepare = peers.Dense(model), partial(with_flips, [256])
    others = cpu_peers(model, fp32=True) | {"torch, channels-last": peers.channels_last(dense, torch.float32)}
    contenders = {peer: partial(_descriptors, run, prepare, files) for peer, run in others.items()}
    ours = partial(vggzoo.Extractor(name, device="cpu").transform, files)
    return Race(f"descriptors, D, Q=256, AVX2 only{remark}", 1, contenders | {OURS: ours})


def gpu_descriptors(bench: Bench, scales: tuple[int, ...], count: int) -> Race:
    (name, model, remark), files = net(bench, "D"), bench.some(count)
    dense, prepare = peers.Dense(model), partial(with_flips, scales)
    contenders = {
        PLAIN: partial(_descriptors, peers.data_loader(dense, autocast=False), prepare, files),
        "timm, DataLoader and autocast": partial(_descriptors, peers.data_loader(dense), prepare, files),
        OURS: partial(vggzoo.Extractor(name, scales=scales, device="cuda").transform, files),
    }
    return Race(f"GPU: descriptors, D, Q={','.join(map(str, scales))}{remark}", 2, contenders)
