"""The engine as its callers see it: items in, a layer's outputs out, with the reading done on the side."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, tee
from multiprocessing import current_process
from typing import Any, Protocol, TypeVar

import numpy as np

from vggzoo.data.images import DECODING_RULES, DRAFT_RULES, Reading, Source, UnreadableImage, check_scales, read_scaled
from vggzoo.errors import SettingError, VggzooError
from vggzoo.parallel import align_torch, closed, run_ahead, thread_count, workers

T = TypeVar("T")

Read = Callable[[T], Sequence[np.ndarray]]
Views = Sequence[np.ndarray] | VggzooError

_MOST_THREADS = 6  # more only queue for the interpreter's lock
_MOST_PROCESSES = 12
_ITEMS_A_BATCH = 8
_ITEMS_WORTH_PROCESSES = 1000
_SHARED_MEMORY_NEEDED = 4 * 2**30  # a container's default is far less, and running out is fatal


class Backend(Protocol):
    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[list[np.ndarray]]:
        """For each view and each of the plan's outputs, its map and perhaps its mirror image's.

        That is (1 or 2, height, width, channels). `pooled` averages height and width away.
        """


@dataclass(frozen=True, eq=False)
class Engine:
    """A net run densely up to one layer, on pictures of any size. Several threads may share one."""

    backend: Backend
    layer: str
    channels: int
    device: str
    precision: str
    stride: int
    """The pixels from one position of the output to the next, which is also the least side that it takes."""
    ceil_pooling: bool
    sha256: str
    """Of the bytes of the model's tensors, in the order of its state dict. Only the convolutions', if it ends there."""
    short_side: int
    config: dict[str, Any]
    """timm's `pretrained_cfg`, and under "reading" how its training pictures were read."""
    data_config: dict[str, Any]
    """timm's settings for its own transform."""
    is_vgg: bool
    """Any other model is run whole, and not densely."""
    fixed_size: bool
    """Whether the model takes one size only, as a ViT does. It then sees what its own timm transform makes."""
    name: str = ""
    title: str = ""
    """As `ModelSource` has them."""
    exact: bool = False
    """Whether fp32 was asked for by name, which also rules out reduced decodes."""

    def run(
        self, items: Iterable[T], read: Read[T], *, flip: bool, pooled: bool = True
    ) -> Iterator[list[np.ndarray] | UnreadableImage]:
        """For each item in order, the layer's output on each of its views, or the reason why it could not be read.

        `read` gives an item's views as uint8 RGB of shape (height, width, 3), and may run in another process.
        An output is float32 of shape (2, channels) with `flip`, the mirror image second, and (1, channels) without.
        Unless `pooled`, it keeps its positions: (1 or 2, height, width, channels).
        """
        if self.device == "cpu":
            align_torch()
        read_ahead: Any = in_processes if self.device == "cuda" and _worth_processes(items) else in_threads
        with closed(read_ahead(read, items)) as readings:
            for_net, for_caller = tee(map(self._checked, readings))
            with closed(self.backend.run(chain.from_iterable(views for views, _ in for_net), flip, pooled)) as outputs:
                for _, count in for_caller:
                    yield count if isinstance(count, UnreadableImage) else [one for [one] in islice(outputs, count)]

    @property
    def crop(self) -> tuple[int, int]:
        """The height and width of the crops that it was trained on."""
        _, height, width = self.data_config["input_size"]
        return height, width

    @property
    def short_side_for_crops(self) -> int:
        """timm gives many models a second, larger test size. `short_side` is that one's, and too large for `crop`."""
        return self.short_side if self.is_vgg else int(min(self.crop) / self.data_config["crop_pct"])

    def as_trained(self, reading: Reading) -> Reading:
        """`reading`, with the ranges of the pictures that this model was trained on, if it records them."""
        training = self.config.get("reading")
        return reading.with_ranges_of(Reading.from_record(training)) if training else reading

    def record(self, reading: Reading) -> dict[str, Any]:
        """Everything about this net that its outputs depend on, and its weights' origin."""
        reduced = self._may_reduce(reading) and DRAFT_RULES
        return {
            "name": self.title,
            "origin": self.config.get("description") or self.config.get("hf_hub_id"),
            "licence": self.config.get("license"),
            "sha256": self.sha256,
            "layer": self.layer,
            "precision": self.precision,
            "device": self.device,
            "decoding": {"rules": DECODING_RULES, **reading.record(), "draft": reduced},
            "ceil_pooling": self.ceil_pooling,
            "global_pooling": getattr(self.backend, "pooling", "avg"),
            "preprocessing": {key: self.data_config[key] for key in ("mean", "std", "interpolation")},
            "fixed_transform": self.data_config if self.fixed_size else None,
        }

    def scales(self, wanted: Sequence[int] | None, usual: Sequence[int]) -> tuple[int, ...]:
        """The short sides to run at: those `wanted`, or else the `usual` ones. A fixed-size model has only its own."""
        if not self.fixed_size:
            scales = tuple(wanted or usual)
            check_scales(scales, self.config["interpolation"])
            self._check_side(min(scales))
            return scales
        if wanted:
            raise SettingError(f"{self.title} takes pictures of one size only. Leave out --scales.")
        return (self.short_side_for_crops,)

    def read(self, source: Source, scales: Sequence[int], reading: Reading) -> list[np.ndarray]:
        """The picture at each scale, as uint8 (height, width, 3)."""
        if self.fixed_size:
            return [self.read_as_timm(source, reading)]
        options: Any = {"as_stored": reading.as_stored, "ranges": reading.ranges, "draft": self._may_reduce(reading)}
        return read_scaled(source, scales, self.config["interpolation"], **options)

    def read_as_timm(self, source: Source, reading: Reading) -> np.ndarray:
        """The crop that the model's own timm transform makes, as uint8 (height, width, 3)."""
        return self._own_transform(reading.image(source)).permute(1, 2, 0).numpy()

    def _may_reduce(self, reading: Reading) -> bool:
        """A benchmark's pictures are decoded in full."""
        return not (self.exact or reading.as_stored)

    @cached_property
    def _own_transform(self) -> Any:
        from timm.data import create_transform

        return create_transform(**self.data_config, normalize=False)

    def _checked(self, views: Views) -> tuple[Iterator[np.ndarray], int | UnreadableImage]:
        """The views and their number. A spent iterator lets go of the pixels, which `tee` would otherwise keep."""
        if isinstance(views, UnreadableImage):
            return iter(()), views
        if isinstance(views, VggzooError):
            raise views
        for view in views:
            self._check_side(min(view.shape[:2]))
        return iter(views), len(views)

    def _check_side(self, short_side: int) -> None:
        if short_side < self.stride:
            raise SettingError(f"This net needs a short side of at least {self.stride} pixels. Raise the scale.")


@dataclass(frozen=True)
class MaxHead:
    """A backend for a head that takes maxima: it pools relu7's map as timm does, and only then applies fc8."""

    relu7: Backend
    pooling: str
    """timm's `global_pool`: it ends in max, avgmax or catavgmax."""
    weight: np.ndarray
    bias: np.ndarray | float = 0.0

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[list[np.ndarray]]:
        """Unless `pooled`, each position has the logits that its window would have alone."""
        for [maps] in self.relu7.run(views, flip, pooled=False):
            mean, most = (maps.mean(axis=(1, 2)), maps.max(axis=(1, 2))) if pooled else (maps, maps)
            if self.pooling.endswith("catavgmax"):
                features = np.concatenate([mean, most], axis=-1)
            else:
                features = (mean + most) / 2 if self.pooling.endswith("avgmax") else most
            yield [features @ self.weight.T + self.bias]


def in_threads(read: Read[T], items: Iterable[T]) -> Iterator[Views]:
    """Each item's views in order, or the error that reading it raised."""
    count = min(thread_count(), _MOST_THREADS)
    with workers(count) as pool:
        yield from run_ahead(pool, partial(_attempt, read), items, ahead=4 * count)


def in_processes(read: Read[T], items: Sequence[T]) -> Iterator[Views]:
    """Forked, so that `read` and the items need no pickling. A batch of pixels comes back in shared memory."""
    import torch

    def batch(some: list[T]) -> tuple[torch.Tensor, list[Any]]:
        results = [_attempt(read, item) for item in some]
        views = [view.ravel() for result in results if not isinstance(result, VggzooError) for view in result]
        shapes = [result if isinstance(result, VggzooError) else [view.shape for view in result] for result in results]
        return torch.from_numpy(np.concatenate([*views, np.zeros(1, np.uint8)])), shapes

    listed: Any = items
    options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    count = min(max(1, thread_count() - 2), _MOST_PROCESSES)
    loader = torch.utils.data.DataLoader(listed, _ITEMS_A_BATCH, num_workers=count, collate_fn=batch, **options)
    for pixels, shapes in loader:
        sizes = [np.prod(shape) for one in shapes if not isinstance(one, VggzooError) for shape in one]
        flat = iter(np.split(pixels.numpy(), np.cumsum(sizes, dtype=int)))
        for one in shapes:
            yield one if isinstance(one, VggzooError) else list(map(np.reshape, islice(flat, len(one)), one))


def _attempt(read: Read[T], item: T) -> Views:
    try:
        return read(item)
    except VggzooError as error:
        error.__cause__ = error.__context__ = None  # their frames would keep the picture in memory
        return error.with_traceback(None)


def _worth_processes(items: Iterable[Any]) -> bool:
    """A GPU outruns reading threads."""
    can_fork = sys.platform == "linux" and not current_process().daemon
    are_many = isinstance(items, Sequence) and len(items) >= _ITEMS_WORTH_PROCESSES
    return are_many and can_fork and shutil.disk_usage("/dev/shm").free >= _SHARED_MEMORY_NEEDED
