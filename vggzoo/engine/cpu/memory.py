"""Memory for the kernels. The system takes long to map and clear large fresh blocks, so they are used again."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from vggzoo.engine.cpu.simd import LINE

_HUGE_PAGE = 2**21

Allocator = Callable[[Sequence[int], DTypeLike], np.ndarray]


def allocate(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An empty array that starts on a cache line and has a spare one behind it, for vectors that overshoot."""
    return np.ndarray(shape, dtype, _block(_room(shape, dtype), LINE))


class Scratch:
    """Memory that is lent again and again, for as long as a `with` block."""

    def __init__(self, most_kept: int = 2**25) -> None:
        """A block is kept for each borrower at once, with up to that many bytes."""
        self._most_kept = most_kept
        self._idle: list[np.ndarray] = []

    @contextmanager
    def lend(self) -> Iterator[Allocator]:
        """In place of `allocate`, for arrays that last until the block ends."""
        used = 0
        try:
            block = self._idle.pop()  # the last to come back is this thread's own, and still in its cache
        except IndexError:
            block = np.empty(0, np.uint8)

        def take(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
            nonlocal used
            start, used = used, used + _room(shape, dtype)
            return np.ndarray(shape, dtype, block, start) if used <= len(block) else allocate(shape, dtype)

        yield take
        needed = min(used, self._most_kept)
        self._idle.append(block if needed <= len(block) else _block(needed, _HUGE_PAGE))


class Arena:
    """Memory for arrays that torch is given. Each one's place is free again when torch lets go of it.

    An array gets the first gap that is wide enough, so the steps of a training loop all use the same places. One that
    would end beyond the block is allocated apart, until `grow` is called.
    """

    def __init__(self) -> None:
        self._block, self._needed, self._lock = np.empty(0, np.uint8), 0, threading.Lock()
        self._taken: list[tuple[int, int, weakref.ref[np.ndarray]]] = []

    def grow(self) -> None:
        """Make room for all that has been needed at once. An earlier block lasts as long as any array in it."""
        with self._lock:
            if self._needed > len(self._block):
                self._block, self._taken = _block(self._needed, _HUGE_PAGE), []

    def __call__(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        room, start = _room(shape, dtype), 0
        with self._lock:
            self._taken = sorted((one for one in self._taken if one[2]() is not None), key=lambda one: one[0])
            for first, end, _ in self._taken:
                start = start if first - start >= room else end
            self._needed = max(self._needed, start + room)
            memory = self._block[start:] if start + room <= len(self._block) else _block(room, LINE)
            # Through a memoryview, so that every view of the array holds this one and not the block.
            owner = np.frombuffer(memory.data, np.uint8, room)
            self._taken.append((start, start + room, weakref.ref(owner)))
        return np.ndarray(shape, dtype, owner)


def _room(shape: Sequence[int], dtype: DTypeLike) -> int:
    return (math.prod(shape) * np.dtype(dtype).itemsize // LINE + 2) * LINE


def _block(size: int, unit: int) -> np.ndarray:
    memory = np.empty((size // unit + 2) * unit, np.uint8)
    return memory[-memory.ctypes.data % unit :]
