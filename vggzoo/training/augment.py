"""What a loader's worker does: decode a picture, and cut out the patch that its crop is made from.

Workers import this file and not torch, so they start in a moment and stay small.
"""

import math
import multiprocessing
import os
import signal
import threading
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, NamedTuple

from PIL import Image

from vggzoo.data.images import Reading, UnreadableImage, scaled_size
from vggzoo.paper import CROP

MOST_SHRINKING = 2
"""A patch that needs more is resized by the worker, being slower to send than to resize."""
PATCH_BYTES = 3 * (MOST_SHRINKING * (CROP + 2) + 2) ** 2

_shared: memoryview


class Order(NamedTuple):
    path: str
    short_side: int
    across: float
    down: float
    centre: tuple[float, float] | None = None
    """A point of the picture that the crop must contain."""


class Frame(NamedTuple):
    """Where a crop lies in its picture."""

    size: tuple[int, int]
    corner: tuple[float, float]
    steps: tuple[float, float]
    """The picture's pixels to one of the crop's, across and down."""


class Patch(NamedTuple):
    """A patch's size, and where the crop lies in it: the corner, and the patch's pixels to one of the crop's."""

    width: int = CROP
    height: int = CROP
    left: float = 0.0
    top: float = 0.0
    x_step: float = 1.0
    y_step: float = 1.0


def frame_of(size: tuple[int, int], order: Order) -> Frame:
    """The crop lies on whole pixels of the rescaled picture, at any of the places open to it with equal chance."""

    def along(axis: int, length: int, place: float) -> tuple[float, float]:
        step, first, last = size[axis] / length, 0, length - CROP
        if order.centre:
            pixel = min(max(int(order.centre[axis] / step), 0), length - 1)
            first, last = max(first, pixel - CROP + 1), min(last, pixel)
        return (first + int(place * (last - first + 1))) * step, step

    width, height = scaled_size(size, order.short_side)
    (left, x_step), (top, y_step) = along(0, width, order.across), along(1, height, order.down)
    return Frame(size, (left, top), (x_step, y_step))


def cut(image: Image.Image, order: Order, *, finish: bool) -> tuple[Image.Image, Patch]:
    """The pixels behind one crop of the rescaled picture. With `finish` they are always resized to the crop itself."""
    _, (left, top), (x_step, y_step) = frame_of(image.size, order)
    right, bottom = min(left + CROP * x_step, image.width), min(top + CROP * y_step, image.height)
    reach = max(x_step, y_step, 1)  # of the antialiasing filter
    if finish or reach > MOST_SHRINKING:
        return image.resize((CROP, CROP), Image.Resampling.BILINEAR, (left, top, right, bottom)), Patch()
    x0, y0 = max(0, math.floor(left - reach)), max(0, math.floor(top - reach))
    x1, y1 = min(image.width, math.ceil(right + reach)), min(image.height, math.ceil(bottom + reach))
    return image.crop((x0, y0, x1, y1)), Patch(x1 - x0, y1 - y0, left - x0, top - y0, x_step, y_step)


def fill(offset: int, orders: list[Order], reading: Reading, finish: bool) -> tuple[list[Patch], list[Frame | str]]:
    """Write the patches end to end into the shared memory. An unreadable picture is black, and gives its reason."""
    patches: list[Patch] = []
    frames: list[Frame | str] = []
    for order in orders:
        try:
            image = reading.image(order.path)
            pixels, patch = cut(image, order, finish=finish)
            frames.append(frame_of(image.size, order))
        except UnreadableImage as error:
            pixels, patch = Image.new("RGB", (CROP, CROP)), Patch()
            frames.append(error.reason)
        packed = pixels.tobytes()
        _shared[offset : offset + len(packed)] = packed
        offset += len(packed)
        patches.append(patch)
    return patches, frames


class _Worker(SpawnProcess):
    def terminate(self) -> None:
        """A pool ends the others in this way when one has died, and ours ignore SIGTERM."""
        self.kill()


class WorkerContext(SpawnContext):
    """Spawned, since a fork would inherit CUDA's state and the run's lock."""

    Process = _Worker


def start_worker(shared: Any) -> None:
    global _shared
    _shared = memoryview(shared).cast("B")
    Image.core.set_blocks_max(8)  # Pillow then reuses its memory, and does not fault in fresh pages for each picture
    if hasattr(os, "nice"):
        os.nice(5)  # the process that feeds the device comes first
    # A signal to the whole group is for the trainer, which needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
