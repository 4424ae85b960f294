"""The engine as its callers see it: items in, a layer's outputs out, with the reading done on the side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, tee
from typing import Protocol, TypeVar

import numpy as np

from vggzoo.data.images import UnreadableImage
from vggzoo.engine.readers import Read, Views, read_ahead
from vggzoo.engine.streams import closed
from vggzoo.errors import SettingError, VggzooError
from vggzoo.machine import align_torch

T = TypeVar("T")


class Backend(Protocol):
    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[np.ndarray]:
        """For each view, its map and perhaps its mirror image's: (1 or 2, height, width, channels).

        `pooled` averages height and width away.
        """


@dataclass(frozen=True)
class Engine:
    """A net run densely up to one layer, on pictures of any size. Several threads may share one."""

    backend: Backend
    layer: str
    channels: int
    device: str
    precision: str
    least_side: int
    ceil_pooling: bool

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
        with closed(read_ahead(read, items, for_gpu=self.device == "cuda")) as readings:
            for_net, for_caller = tee(map(self._checked, readings))
            with closed(self.backend.run(chain.from_iterable(views for views, _ in for_net), flip, pooled)) as outputs:
                for _, count in for_caller:
                    yield count if isinstance(count, UnreadableImage) else list(islice(outputs, count))

    def _checked(self, views: Views) -> tuple[Iterator[np.ndarray], int | UnreadableImage]:
        """The views and their number. A spent iterator lets go of the pixels, which `tee` would otherwise keep."""
        if isinstance(views, UnreadableImage):
            return iter(()), views
        if isinstance(views, VggzooError):
            raise views
        for view in views:
            self.check_side(min(view.shape[:2]))
        return iter(views), len(views)

    def check_side(self, short_side: int) -> None:
        if short_side < self.least_side:
            raise SettingError(f"This net needs a short side of at least {self.least_side} pixels. Raise the scale.")


def kernel_precision(precision: str) -> str | None:
    """What the CPU's own kernels compute in when `precision` is asked for, or None if torch is to do the work.

    That is bf16 on a processor which lacks it, or which has Intel's matrix unit for it.
    """
    from vggzoo.engine.cpu.vectors import HAS_AMX, HAS_BF16  # loads Numba

    if precision == "fp32" or (precision == "auto" and not HAS_BF16):
        return "fp32"
    return "bf16" if precision in ("auto", "bf16") and HAS_BF16 and not HAS_AMX else None
