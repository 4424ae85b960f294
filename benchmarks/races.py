"""The rows that are timed inside one process, with every model loaded and every shape seen once before."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import vggzoo
from benchmarks import peers
from benchmarks.conversions import Converted, Dense
from benchmarks.instruction_sets import NATIVE, InstructionSet
from benchmarks.race import OURS, PLAIN, Race, unit
from benchmarks.released import Released, ReleasedExtractor
from vggzoo.errors import WeightsError
from vggzoo.evaluation.fusion import Fusion
from vggzoo.localisation.localiser import Localiser
from vggzoo.models.load import load_model
from vggzoo.models.outputs import output_names
from vggzoo.weights.folder import LocaliserFile, save_folder

_TIMM_NAMES = {"A": "vgg11", "D": "vgg16", "E": "vgg19"}
BF16 = "avx512bf16" in NATIVE


@dataclass(frozen=True, eq=False)
class Bench:
    photos: Sequence[Path]
    scratch: Path
    released: Released | None = None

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
    torch.manual_seed(0)  # so that random weights match the files that another process converted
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


def _converted(bench: Bench, letter: str, logits: bool) -> Converted:
    """Only the files of the last net are kept, since each net's take gigabytes."""
    folder = bench.scratch / "converted" / letter
    if not folder.exists():
        shutil.rmtree(folder.parent, ignore_errors=True)
    return Converted(Dense(net(bench, letter)[1], logits), folder / ("logits" if logits else "relu7"))


def cpu_peers(
    bench: Bench,
    letter: str,
    *,
    logits: bool = False,
    fp32: bool = False,
    latency: bool = False,
    everyone: bool = False,
    held_to: InstructionSet | None = None,
) -> dict[str, peers.Peer]:
    """The plain script, OpenVINO, MNN and ncnn. The rows with `everyone` show that no other peer is faster."""
    converted, bf16 = _converted(bench, letter, logits), BF16 and not fp32 and not held_to
    found = {
        PLAIN: peers.plain(converted.net),
        "OpenVINO": peers.openvino(converted, bf16, latency),
        "MNN": peers.mnn(converted, latency),
    }
    # Nothing keeps ncnn from AVX-512. In fp32 it has no use for the later additions to that.
    if not held_to or held_to.wide or "avx512f" not in NATIVE:
        found["ncnn"] = peers.ncnn(converted, bf16, latency)
    if everyone:
        dtype = torch.bfloat16 if bf16 else torch.float32
        found["ONNX Runtime"] = peers.onnx_runtime(converted)
        found["torch, channels-last"] = peers.channels_last(converted.net, dtype)
        if not fp32:
            found["torch.compile"] = peers.channels_last(converted.net, dtype, compiled=True)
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
    bench: Bench,
    letter: str,
    scales: tuple[int, ...],
    count: int,
    *,
    fp32: bool = False,
    everyone: bool = False,
    released: bool = False,
    held_to: InstructionSet | None = None,
) -> Race:
    """`held_to` is for a process that started with that set's environment."""
    title = f"descriptors, {letter}, Q={','.join(map(str, scales))}" + ", fp32" * fp32
    title += f", {held_to.title}" if held_to else ""
    others = cpu_peers(bench, letter, fp32=fp32, everyone=everyone, held_to=held_to)
    race = _descriptor_race(bench, title, letter, scales, bench.some(count), others, fp32, released)
    return replace(race, time_plain=everyone)


def mosaic(photos: Iterator[Path], size: tuple[int, int], across: int) -> Image.Image:
    """Of the next `across` × `across` photos, so that a large picture has real detail at every pixel."""
    whole, (width, height) = Image.new("RGB", size), (side // across for side in size)
    for row, column in np.ndindex(across, across):
        whole.paste(Image.open(next(photos)).resize((width, height)), (column * width, row * height))
    return whole


def large_photos(bench: Bench, count: int) -> Race:
    """Each is a mosaic of 64 photos, saved as a phone would."""
    files = [bench.scratch / f"large{index}.jpg" for index in range(count)]
    parts = iter(bench.some(64 * count))
    for file in files:
        mosaic(parts, (4032, 3024), 8).save(file, quality=90)
    return _descriptor_race(bench, "descriptors, D, 12-megapixel photos", "D", (256,), files, cpu_peers(bench, "D"))


def _descriptor_race(
    bench: Bench,
    title: str,
    letter: str,
    scales: tuple[int, ...],
    files: list[Path],
    others: dict[str, peers.Peer],
    fp32: bool = False,
    released: bool = False,
) -> Race:
    (name, _, remark), prepare = net(bench, letter), partial(with_flips, scales)
    contenders = {peer: partial(_descriptors, run, prepare, files) for peer, run in others.items()}
    options = {"scales": scales, "device": "cpu", "precision": "fp32" if fp32 else "auto"}
    if released and bench.released:
        contenders[bench.released.name] = partial(ReleasedExtractor(bench.released, name, **options).transform, files)
    return Race(title + remark, contenders | {OURS: partial(vggzoo.Extractor(name, **options).transform, files)})


def evaluation(bench: Bench, views: str, count: int) -> Race:
    (name, _, remark), files = net(bench, "D"), bench.some(count)
    prepare = partial(with_flips, [256]) if views == "dense" else fifty_crops
    others = cpu_peers(bench, "D", logits=True)
    contenders = {peer: partial(_probabilities, run, prepare, files) for peer, run in others.items()}
    ours = Fusion([name], views, device="cpu")
    return Race(f"{views} evaluation, D, Q=256{remark}", contenders | {OURS: lambda: np.stack(list(ours(files)))})


def localisation(bench: Bench, count: int) -> Race:
    """D stands in for both of a run's nets. The peers only run them; our time includes merging the boxes."""
    (name, _, remark), files, run = net(bench, "D"), bench.some(count), bench.scratch / "localiser"
    classes, about = [str(index) for index in range(1000)], {"origin": "D", "licence": "bsd-3-clause"}
    save_folder(load_model(name), run / "classifier", class_names=classes, **about)
    save_folder(load_model(name, num_classes=4), run, class_names=output_names(classes, per_class=False), **about)
    LocaliserFile("classifier", {}).save(run)
    ours = Localiser([run], device="cpu")

    def three_passes(file: Path) -> list[np.ndarray]:
        [both] = with_flips([256], file)
        return [both, both[:1]]

    others = cpu_peers(bench, "D", logits=True)
    contenders = {peer: partial(one, three_passes, files) for peer, one in others.items() if peer != PLAIN}
    return Race(f"dense localisation, D, Q=256{remark}", contenders | {OURS: lambda: list(ours(files))})


def accelerated(bench: Bench, batch: int, count: int) -> Race:
    _, model, remark = net(bench, "D")
    crops = np.stack([with_flips([256], file)[0][0, :224, :224] for file in bench.some(count)])
    batches = list(crops.reshape(-1, batch, *crops.shape[1:]))
    dense, fast = Dense(model, logits=True), vggzoo.accelerate(model, device="cpu")
    inputs = [((torch.from_numpy(one) - dense.mean) / dense.std).permute(0, 3, 1, 2).contiguous() for one in batches]
    others = cpu_peers(bench, "D", logits=True, latency=batch == 1)  # each call has to end before the next begins

    def theirs(peer: peers.Peer) -> np.ndarray:
        parts = min(batch, torch.get_num_threads())  # one for each of a peer's streams
        return np.concatenate([part for one in batches for part in peer(partial(np.array_split, one), [parts])])

    contenders = {peer: partial(theirs, run) for peer, run in others.items()}
    contenders[OURS] = lambda: torch.cat([fast(x) for x in inputs]).numpy()
    return Race(f"`accelerate`, D, batch {batch}{remark}", contenders)


def gpu_descriptors(bench: Bench, scales: tuple[int, ...], count: int) -> Race:
    (name, model, remark), files = net(bench, "D"), bench.some(count)
    dense, prepare = Dense(model), partial(with_flips, scales)
    contenders = {
        PLAIN: partial(_descriptors, peers.data_loader(dense, autocast=False), prepare, files),
        "timm, DataLoader and autocast": partial(_descriptors, peers.data_loader(dense), prepare, files),
        OURS: partial(vggzoo.Extractor(name, scales=scales, device="cuda").transform, files),
    }
    return Race(f"GPU: descriptors, D, Q={','.join(map(str, scales))}{remark}", contenders)
