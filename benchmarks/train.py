"""Checks the training path against plain fp32, then times it beside timm's own loader and loop.

    python -m benchmarks.train JPEGS [--save FILE.json]

JPEGS is any folder of pictures. They are repeated and given arbitrary labels, and every use decodes one afresh.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, repeat
from pathlib import Path

import numpy as np
import timm
import torch
from timm.data import ImageDataset, create_loader
from timm.data.readers.reader import Reader
from timm.optim import create_optimizer_v2
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision import transforms

from vggzoo.data.datasets import Sample, find_images
from vggzoo.data.images import Reading, read_image, scaled_size
from vggzoo.paper import CROP
from vggzoo.training.init import starting_model
from vggzoo.training.loader import Batch, default_workers
from vggzoo.training.loop import Machine, Session, Silent, Stepper, opened
from vggzoo.training.pictures import Colours, Pictures, Survey, measure_colours
from vggzoo.training.recipe import Recipe, Stage

CLASSES = tuple(f"n{number:08}" for number in range(1000))
Steps = Iterator[object]
"""A contender, which does one batch's work each time that it is advanced."""


def repeated(folder: Path, count: int) -> Pictures:
    files = cycle(path.resolve().as_posix() for path in find_images([folder]))
    samples = tuple(Sample(path, label) for path, label in islice(zip(files, cycle(CLASSES)), count))
    return Pictures(folder, CLASSES, samples, (), held_out=False, survey=Survey(Reading(as_stored=True)))


def first_batch(session: Session, stepper: Stepper) -> Batch:
    [batch] = session.loader.batches(stepper.sampler.training(range(1)))
    return batch


def check(session: Session, stage: Stage, colours: Colours) -> dict[str, float]:
    """One step's crops beside Pillow's, and its loss and gradients beside those of the plain module in fp32."""
    stage = replace(stage, dropout=0.0)
    model = starting_model(stage, CLASSES, colours, None, 0)
    plain = deepcopy(model).to(session.device).eval()
    stepper = Stepper(session, stage, model, colours)
    [request], batch = stepper.sampler.training(range(1)), first_batch(session, stepper)
    exactly = partial(torch.backends.cudnn.flags, enabled=True, allow_tf32=False)
    with exactly() if session.dtype == torch.float32 else nullcontext():
        loss = stepper.step(iter([batch])).item()

    crops = []
    for sample, side, place in zip(request.samples, request.short_sides, request.places, strict=True):
        image = read_image(sample.path, as_stored=True)
        image = image.resize(scaled_size(image.size, int(side)), resample=2)
        left, top = (place * (np.array(image.size) - CROP + 1)).astype(int)
        crops.append(np.asarray(image)[top : top + CROP, left : left + CROP])
    pixel_error = np.abs(np.stack(crops).astype(int) - batch.pixels.cpu().numpy()).max()

    x = torch.stack([crop.flip(1) if flip else crop for crop, flip in zip(batch.pixels, request.flips, strict=True)])
    mean, deviation = (torch.tensor(values, device=x.device) for values in (colours.mean, colours.deviation))
    x = (((x + batch.shifts[:, None, None]) / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()

    def plain_step(autocast: bool) -> tuple[float, list[Tensor]]:
        with exactly():
            with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                loss = cross_entropy(plain(x), batch.labels)
            return loss.item(), list(torch.autograd.grad(loss, list(plain.parameters())))

    exact_loss, exact = plain_step(autocast=False)

    def worst(gradients: list[Tensor]) -> float:
        return max(((ours - true).norm() / true.norm()).item() for ours, true in zip(gradients, exact, strict=True))

    return {
        "pixel_error": int(pixel_error),
        "loss_error": abs(loss / exact_loss - 1),
        "gradient_error": worst([weights.grad for weights in model.parameters()]),
        "gradient_error_of_plain_amp": worst(plain_step(autocast=True)[1]),
    }


def require_right(session: Session, stage: Stage, colours: Colours) -> dict[str, dict[str, float]]:
    """bf16's rounding could hide a mistake, so the same compiled path must also pass in fp32."""
    in_fp32 = replace(session, machine=replace(session.machine, precision="fp32"), dtype=torch.float32)
    errors = {
        "fp32": check(in_fp32, replace(stage, batch=min(stage.batch, 32)), colours),
        "bf16": check(session, stage, colours),
    }
    gradient_bounds = {"fp32": 0.02, "bf16": 1.25 * errors["bf16"]["gradient_error_of_plain_amp"]}
    for precision, found in errors.items():
        print(precision, found, flush=True)
        bounds = {"pixel_error": 2, "loss_error": 0.005, "gradient_error": gradient_bounds[precision]}
        if not all(found[name] <= bound for name, bound in bounds.items()):
            sys.exit(f"The training path is wrong, so it is not timed. The bounds: {bounds}")
    return errors


def our_contenders(session: Session, stage: Stage, colours: Colours) -> dict[str, Callable[[], Steps]]:
    stepper = Stepper(session, stage, starting_model(stage, CLASSES, colours, None, 0), colours)
    batch = first_batch(session, stepper)
    synthetic = replace(batch, pixels=torch.randint_like(batch.pixels, 256))

    def load() -> Iterator[Batch]:
        return session.loader.batches(stepper.sampler.training(range(stepper.at.step, sys.maxsize)))

    def learn(batches: Iterator[Batch]) -> Steps:
        while True:
            loss = stepper.step(batches)
            yield loss if stepper.at.step % 20 else loss.item()  # as often as `vggzoo train` looks

    def from_files() -> Steps:
        with closing(load()) as batches:
            yield from learn(batches)

    return {"vggzoo": from_files, "vggzoo, synthetic": lambda: learn(repeat(synthetic)), "vggzoo, loader alone": load}


class Listed(Reader):
    def __init__(self, pictures: Pictures) -> None:
        self.samples = [(sample.path, int(sample.label[1:])) for sample in pictures.train]

    def __getitem__(self, index: int) -> tuple[object, int]:
        path, label = self.samples[index]
        return Path(path).open("rb"), label

    def __len__(self) -> int:
        return len(self.samples)


def timm_contenders(session: Session, stage: Stage, colours: Colours, name: str) -> dict[str, Callable[[], Steps]]:
    """The loop of timm's train.py with `--amp --amp-dtype bfloat16 --pin-mem`, and the paper's augmentation."""
    device, on_gpu = session.device, session.device.type == "cuda"
    dataset = ImageDataset(None, reader=Listed(session.pictures))
    loader = create_loader(
        dataset,
        (3, CROP, CROP),
        stage.batch,
        is_training=True,
        mean=colours.mean,
        std=colours.deviation,
        num_workers=session.machine.workers,
        pin_memory=on_gpu,
        device=device,
        persistent_workers=False,
    )
    as_bytes = dataset.transform.transforms[-1]
    geometry = [transforms.Resize(stage.test_side), transforms.RandomCrop(CROP), transforms.RandomHorizontalFlip()]
    dataset.transform = transforms.Compose([*geometry, as_bytes])
    axes = torch.tensor(np.divide(colours.axes, colours.deviation), dtype=torch.float32, device=device)

    def contender(tuned: bool) -> Callable[[Iterator[tuple[Tensor, Tensor]]], Steps]:
        layout = torch.channels_last if tuned else torch.contiguous_format
        model = timm.create_model(name, drop_rate=stage.dropout).to(device, memory_format=layout)
        options = {"fused": True} if tuned else {}
        optimiser = create_optimizer_v2(model, "momentum", stage.learning_rate, stage.weight_decay, **options)
        model = torch.compile(model, disable=not (tuned and on_gpu))

        def learn(batches: Iterator[tuple[Tensor, Tensor]]) -> Steps:
            for x, labels in batches:
                x += (stage.colour_shift * torch.randn(len(x), 3, device=device) @ axes)[:, :, None, None]
                optimiser.zero_grad()
                with torch.autocast(device.type, torch.bfloat16):
                    loss = cross_entropy(model(x.contiguous(memory_format=layout)), labels)
                loss.backward()
                yield optimiser.step()

        return learn

    plain, tuned = contender(tuned=False), contender(tuned=True)
    x = torch.randn(stage.batch, 3, CROP, CROP, device=device).contiguous(memory_format=torch.channels_last)
    synthetic = (x, torch.randint(len(CLASSES), (stage.batch,), device=device))
    return {
        "timm, AMP": lambda: plain(iter(loader)),
        "timm, AMP, channels-last, compile": lambda: tuned(iter(loader)),
        "timm, the same, synthetic": lambda: tuned(repeat(synthetic)),
        "timm, loader alone": lambda: iter(loader),
    }


def steps_per_second(steps: Steps, warm: int, timed: int, device: torch.device) -> float:
    with closing(steps):
        for count in (warm, timed):
            began = time.perf_counter()
            for _ in range(count):
                next(steps)
            if device.type == "cuda":
                torch.cuda.synchronize()
        return timed / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument("--model", default="vgg_d_repro")
    parser.add_argument("--peer", default="vgg16", help="the same net, as timm has it")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--short-side", type=int, default=256)
    parser.add_argument("--steps", type=int, default=64, help="timed in a round, after a third as many to settle")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="also write the figures here")
    given = parser.parse_args()

    # A low rate keeps the numbers alive on arbitrary labels: a net full of zeros or NaNs would run faster.
    stage = Stage("timed", given.model, init="kaiming", standardise=True, learning_rate=1e-4, batch=given.batch)
    stage = replace(stage, short_side=(given.short_side,))
    pictures = repeated(given.jpegs, 4 * given.steps * given.batch)
    colours = measure_colours(pictures, most=100)
    workers = default_workers(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    machine = Machine(precision="bf16", workers=workers, micro_batch=given.batch)
    with opened(Recipe("timed", (stage,)), pictures, 0, machine, Silent()) as session:
        device, errors = session.device, require_right(session, stage, colours)
        contenders = our_contenders(session, stage, colours) | timm_contenders(session, stage, colours, given.peer)
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(given.rounds):
            for name, contender in contenders.items():
                rates[name].append(given.batch * steps_per_second(contender(), given.steps // 3, given.steps, device))
                print(f"{name}: {rates[name][-1]:,.0f}", file=sys.stderr, flush=True)

    sizes = [path.stat().st_size for path in find_images([given.jpegs])]
    setting = (
        f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}, {workers} workers, torch "
        f"{torch.__version__}, timm {timm.__version__}, {len(sizes)} files of {statistics.mean(sizes) / 1000:.0f} kB"
    )
    print(f"\n{setting}\n\n| path | images a second | range | vggzoo's share or lead |\n|---|---|---|---|")
    for name, own in rates.items():
        median = statistics.median(own)
        ratio = statistics.median(rates["vggzoo"]) / median
        print(f"| {name} | {median:,.0f} | {min(own):,.0f}–{max(own):,.0f} | {ratio:.2f}× |")
    if given.save:
        given.save.write_text(json.dumps({"setting": setting, "errors": errors, "rates": rates}, indent=2) + "\n")


if __name__ == "__main__":
    main()
