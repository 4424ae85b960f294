"""From a step's number to its batch on the device.

Which picture comes when, and how it is altered, follows from the seed, the stage, the epoch and the index alone. Epochs
follow one another without a gap, so every batch is full and the step is the position in the data.

Worker processes write into a ring of shared memory that lasts the whole run. PyTorch's own loader maps fresh memory for
each batch and copies it twice, and at 5,000 pictures a second the cores have no time for that. Resizing is a third of a
worker's time, so a GPU does that too, with Pillow's antialiased bilinear filter.
"""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from vggzoo.boxes import clipped, encode, mirrored
from vggzoo.data.samples import Sample
from vggzoo.distributed import Ranks
from vggzoo.errors import RunError
from vggzoo.paper import CROP
from vggzoo.parallel import core_share, shares
from vggzoo.training.augment import MOST_SHRINKING, PATCH_BYTES, Frame, Order, Patch, WorkerContext, fill, start_worker
from vggzoo.training.forward import compiled
from vggzoo.training.pictures import Colours, Pictures
from vggzoo.training.recipe import Stage

_ORDER, _MIXUP, _DROPOUT = range(3)

_TASK = 16  # pictures that a worker takes at a time
_TASKS_AHEAD = 4  # for each worker

_Done = tuple[int, list[Patch], list[Frame | str]]

_TAPS = 2 * MOST_SHRINKING


@dataclass(frozen=True)
class Request:
    """The n crops that go through the net together."""

    samples: list[Sample]
    short_sides: np.ndarray
    """(n,): the S to which each picture is rescaled."""
    places: np.ndarray
    """(n, 2): where the crop lies across and down the rescaled picture, each in [0, 1)."""
    flips: np.ndarray
    """(n,), bool."""
    shifts: np.ndarray
    """(n, 3): what is added to R, G and B, in 0–255."""
    on_boxes: bool = False
    """Whether `places` ranges over only those crops that contain the centre of the sample's box, if it has one."""


class Sampler:
    """One rank's part of a stage's batches, in pieces of at most `micro_batch` pictures."""

    def __init__(
        self, stage: Stage, pictures: Pictures, colours: Colours, seed: int, ranks: Ranks, micro_batch: int
    ) -> None:
        self._stage, self._pictures, self._axes, self._ranks = stage, pictures, np.array(colours.axes), ranks
        self._seed = (seed, crc32(stage.name.encode()))
        self._epoch = lru_cache(2)(self._draw_epoch)
        self._unit = 2 if stage.mixup else 1  # a pair that mixup blends stays together
        units = range(stage.batch // self._unit)
        units = units[shares(len(units), ranks.size)[ranks.rank]]
        self._pieces = [units[part] for part in shares(len(units), -(-len(units) // max(1, micro_batch // self._unit)))]
        self.pieces = len(self._pieces)
        """How many requests make one step."""
        self._micro_batch = micro_batch

    def training(self, steps: range) -> Iterator[Request]:
        for step in steps:
            for piece in self._pieces:
                places = np.arange(piece.start * self._unit, piece.stop * self._unit)
                if self._stage.mixup:  # it blends the first with the last, and so on inwards
                    places = np.concatenate([places[::2], places[::-2]])
                yield self._request(step * self._stage.batch + places)

    def validation(self, pictures: Sequence[Sample]) -> Iterator[Request]:
        """Central crops. Between them the ranks see each picture once, with no padding."""
        own = pictures[self._ranks.rank :: self._ranks.size]
        for start in range(0, len(own), self._micro_batch):
            samples = list(own[start : start + self._micro_batch])
            n = len(samples)
            sides = np.full(n, self._stage.test_side)
            yield Request(samples, sides, np.full((n, 2), 0.5), np.zeros(n, bool), np.zeros((n, 3)))

    def blend(self, step: int) -> float:
        """Mixup's weight, the same on every rank."""
        alpha = self._stage.mixup
        return float(self._random(_MIXUP, step).beta(alpha, alpha)) if alpha else 1.0

    def dropout_seed(self, step: int) -> int:
        return int(self._random(_DROPOUT, step).integers(2**31)) + self._ranks.rank

    def _random(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, purpose, number])

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The pictures' order, and for each index four uniform numbers and three normal ones."""
        random, count = self._random(_ORDER, epoch), len(self._pictures.train)
        return random.permutation(count), np.hstack([random.random((count, 4)), random.standard_normal((count, 3))])

    def _request(self, positions: np.ndarray) -> Request:
        stage, train = self._stage, self._pictures.train
        epochs, places = np.divmod(positions, len(train))
        indices, draws = np.empty(len(positions), int), np.empty((len(positions), 7))
        for epoch in np.unique(epochs):
            order, drawn = self._epoch(int(epoch))
            inside = epochs == epoch
            indices[inside] = order[places[inside]]
            draws[inside] = drawn[indices[inside]]
        least, most = stage.short_side[0], stage.short_side[-1]
        return Request(
            samples=[train[index] for index in indices],
            short_sides=least + (draws[:, 0] * (most - least + 1)).astype(int),
            places=draws[:, 1:3],
            flips=(draws[:, 3] < 0.5) & stage.flip,
            shifts=255 * stage.colour_shift * draws[:, 4:] @ self._axes,
            on_boxes=True,
        )


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    """uint8 (n, 224, 224, 3), not yet flipped or shifted."""
    flips: Tensor
    shifts: Tensor
    labels: Tensor
    readable: Tensor
    """(n,), bool. A picture that cannot be read keeps its place, so that no other's turn depends on it."""
    skipped: dict[str, str]
    """The path of each such picture, and the reason."""
    samples: list[Sample]
    frames: list[Frame | None]
    targets: Tensor
    """(n, 4): what a regressor should give for each sample's box, once the crop is flipped. Zeros without boxes."""


def default_workers(device: torch.device) -> int:
    """A rank's share of the cores, or an eighth of it where the cores also run the net."""
    share = core_share()
    return max(1, min(24, share if device.type == "cuda" else share // 8))


class Loader(AbstractContextManager["Loader"]):
    """Serves one stream of batches at a time. `resize_on_device` is the default on a GPU."""

    def __init__(
        self, pictures: Pictures, device: torch.device, workers: int, resize_on_device: bool | None = None
    ) -> None:
        self._root, self._reading, self._device = str(pictures.root), pictures.reading, device
        self._numbers = {name: number for number, name in enumerate(pictures.classes)}
        self._finish = not (device.type == "cuda" if resize_on_device is None else resize_on_device)
        self._picture_bytes = 3 * CROP**2 if self._finish else PATCH_BYTES
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._resample = compiled(resample, device)

        slot = _TASK * self._picture_bytes
        self._slots = range(0, workers * _TASKS_AHEAD * slot, slot)
        context = WorkerContext()
        shared = context.RawArray("B", self._slots.stop)
        self._ring = torch.frombuffer(shared, dtype=torch.uint8)
        self._pool = ProcessPoolExecutor(workers, context, start_worker, (shared,))

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def batches(self, requests: Iterable[Request]) -> Generator[Batch, None, None]:
        """A batch for each request. Close the stream, if it is not run to its end, before asking for another."""
        waiting: deque[Request] = deque()
        tasks = self._submit(requests, waiting)
        running: deque[tuple[int, Future]] = deque()

        def results() -> Iterator[_Done]:
            while running:
                slot, future = running[0]
                patches, failures = future.result()
                yield slot, patches, failures
                running.popleft()  # its slot has been copied, and may be filled again
                running.extend(islice(tasks, 1))

        try:
            running.extend(islice(tasks, len(self._slots)))
            done = results()
            while waiting:
                yield self._assemble(waiting.popleft(), done)
        except BrokenProcessPool as error:
            raise RunError("A loader's process died, perhaps for lack of memory. Try fewer --workers.") from error
        finally:
            wait([future for _, future in running if not future.cancel()])

    def _submit(self, requests: Iterable[Request], waiting: deque[Request]) -> Iterator[tuple[int, Future]]:
        slots = cycle(self._slots)
        for request in requests:
            waiting.append(request)
            rows = zip(request.samples, request.short_sides.tolist(), request.places.tolist(), strict=True)
            orders = [
                # pathlib would take a tenth of a core here
                Order(os.path.join(self._root, s.path), side, x, y, _centre(s) if request.on_boxes else None)  # noqa: PTH118
                for s, side, (x, y) in rows
            ]
            for start in range(0, len(orders), _TASK):
                slot, task = next(slots), orders[start : start + _TASK]
                yield slot, self._pool.submit(fill, slot, task, self._reading, self._finish)

    def _assemble(self, request: Request, done: Iterator[_Done]) -> Batch:
        count, filled = len(request.samples), 0
        patches: list[Patch] = []
        outcomes: list[Frame | str] = []
        # The copies wait for their own stream alone, so they overlap the steps that the device is still working on.
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            packed = torch.empty(count * self._picture_bytes, dtype=torch.uint8, device=self._device)
            for slot, written, placed in islice(done, -(-count // _TASK)):
                size = sum(3 * patch.width * patch.height for patch in written)
                packed[filled : filled + size].copy_(self._ring[slot : slot + size])
                outcomes += placed
                patches += written
                filled += size
            sizes = np.array([3 * patch.width * patch.height for patch in patches])
            frames = [None if isinstance(outcome, str) else outcome for outcome in outcomes]
            columns = (
                sizes.cumsum() - sizes,
                np.array(patches, np.float32),
                request.flips,
                request.shifts.astype(np.float32),
                np.array([self._numbers[str(sample.label)] for sample in request.samples]),
                np.array([frame is not None for frame in frames]),
                _targets(request, frames),
            )
            sent = [torch.from_numpy(column).to(self._device) for column in columns]
        if self._stream:
            for tensor in (packed, *sent):
                tensor.record_stream(torch.cuda.current_stream(self._device))
        starts, geometry, flips, shifts, labels, readable, targets = sent
        pixels = packed.view(-1, CROP, CROP, 3) if self._finish else self._resample(packed, starts, *filters(geometry))
        skipped = {s.path: why for s, why in zip(request.samples, outcomes, strict=True) if isinstance(why, str)}
        return Batch(pixels, flips, shifts, labels, readable, skipped, request.samples, frames, targets)


def _centre(sample: Sample) -> tuple[float, float] | None:
    box = sample.box
    return ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) if box else None


def _targets(request: Request, frames: list[Frame | None]) -> np.ndarray:
    """Each box is carried through the rescaling, the crop and the flip. It is not cut to the crop."""
    targets = np.zeros((len(frames), 4), np.float32)
    for row, (sample, frame) in enumerate(zip(request.samples, frames, strict=True)):
        if sample.box and frame:
            box = (clipped(np.array(sample.box), frame.size) - frame.corner * 2) / (frame.steps * 2)
            targets[row] = encode(mirrored(box, CROP) if request.flips[row] else box)
    return targets


def filters(patches: Tensor) -> tuple[Tensor, Tensor]:
    """For `Patch` rows (n, 6): the bytes that each column and row of a crop reads, and with which weights.

    Both are (n, 2, taps, 224), columns first. The bytes count from the patch's start.
    """
    size, corner, step = (patches[:, at : at + 2, None, None] for at in (0, 2, 4))
    reach = step.clamp(min=1)
    centres = corner + step * torch.arange(0.5, CROP, device=patches.device)
    taps = (centres - reach + 0.5).floor() + torch.arange(_TAPS, device=patches.device)[:, None]
    weights = (1 - (taps + 0.5 - centres).abs() / reach).clamp(min=0) * ((taps >= 0) & (taps < size))
    places = 3 * taps.clamp(min=0).minimum(size - 1)
    places[:, 1] *= size[:, 0]
    return places.int(), weights / weights.sum(2, keepdim=True)


def resample(packed: Tensor, starts: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """The crops, uint8 (n, 224, 224, 3), of RGB patches that begin at `starts` in `packed`."""
    channels = starts[:, None, None, None] + torch.arange(3, device=packed.device, dtype=starts.dtype)
    total = packed.new_zeros((), dtype=torch.float32)
    for row in range(_TAPS):
        lines = channels + places[:, 1, row, :, None, None]
        line = sum(
            packed[lines + places[:, 0, column, None, :, None]] * weights[:, 0, column, None, :, None]
            for column in range(_TAPS)
        )
        total = total + line * weights[:, 1, row, :, None, None]
    return (total + 0.5).to(torch.uint8)
