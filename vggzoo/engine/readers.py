"""Reads pictures ahead of the net: in threads, or in processes where a GPU would outrun those."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from multiprocessing import current_process
from typing import Any, TypeVar

import numpy as np

from vggzoo.engine.streams import run_ahead, workers
from vggzoo.errors import VggzooError
from vggzoo.machine import thread_count

T = TypeVar("T")
Read = Callable[[T], Sequence[np.ndarray]]
Views = Sequence[np.ndarray] | VggzooError

_MOST_THREADS = 6  # more only queue for the interpreter's lock
_MOST_PROCESSES = 12
_ITEMS_A_PARCEL = 8
_ITEMS_WORTH_PROCESSES = 1000
_SHARED_MEMORY_NEEDED = 4 * 2**30  # a container's default is far less, and running out is fatal


def read_ahead(read: Read[T], items: Iterable[T], for_gpu: bool) -> Iterator[Views]:
    """Each item's views in order, or the error that reading it raised."""
    if for_gpu and isinstance(items, Sequence) and len(items) >= _ITEMS_WORTH_PROCESSES and _can_fork():
        return in_processes(read, items)
    return in_threads(read, items)


def in_threads(read: Read[T], items: Iterable[T]) -> Iterator[Views]:
    count = min(thread_count(), _MOST_THREADS)
    with workers(count) as pool:
        yield from run_ahead(pool, partial(_attempt, read), items, ahead=4 * count)


def in_processes(read: Read[T], items: Sequence[T]) -> Iterator[Views]:
    """Forked, so that `read` and the items need no pickling. A parcel of pixels comes back in shared memory."""
    import torch

    def parcel(some: list[T]) -> tuple[torch.Tensor, list[Any]]:
        results = [_attempt(read, item) for item in some]
        views = [view.ravel() for result in results if not isinstance(result, VggzooError) for view in result]
        shapes = [result if isinstance(result, VggzooError) else [view.shape for view in result] for result in results]
        return torch.from_numpy(np.concatenate([*views, np.zeros(1, np.uint8)])), shapes

    listed: Any = items
    options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    count = min(max(1, thread_count() - 2), _MOST_PROCESSES)
    for pixels, shapes in torch.utils.data.DataLoader(
        listed, _ITEMS_A_PARCEL, num_workers=count, collate_fn=parcel, **options
    ):
        ends = np.cumsum(
            [np.prod(shape) for one in shapes if not isinstance(one, VggzooError) for shape in one], dtype=int
        )
        flat = iter(np.split(pixels.numpy(), ends))
        for one in shapes:
            yield one if isinstance(one, VggzooError) else list(map(np.reshape, islice(flat, len(one)), one))


def _attempt(read: Read[T], item: T) -> Views:
    try:
        return read(item)
    except VggzooError as error:
        error.__cause__ = error.__context__ = None  # their frames would keep the picture in memory
        return error.with_traceback(None)


def _can_fork() -> bool:
    free_to = sys.platform == "linux" and not current_process().daemon
    return free_to and shutil.disk_usage("/dev/shm").free >= _SHARED_MEMORY_NEEDED
