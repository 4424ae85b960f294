"""How many threads a process may use, and stages of work that overlap while their results keep their order.

Nothing here imports torch, which takes seconds.
"""

import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, islice, product
from multiprocessing import parent_process
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_BLAS_LOCK = threading.Lock()  # its number of threads is the whole process's
_SETTINGS_LOCK, _settings_found = threading.Lock(), defaultdict[str, list[Any]](list)
_blas = cache(ThreadpoolController)


def _after_fork() -> None:
    """Another thread may have held it."""
    global _BLAS_LOCK
    _BLAS_LOCK = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def core_share() -> int:
    """The cores that CPU affinity and a container's quota allow, divided among `torchrun`'s ranks on this machine."""
    return max(1, _cores() // _local_ranks())


def thread_count() -> int:
    """As `torch.set_num_threads` or OMP_NUM_THREADS says, within the cores that the process may use."""
    if "torch" in sys.modules:
        wanted = sys.modules["torch"].get_num_threads()
    else:
        wanted = int(text) if (text := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0
    return core_share() if not wanted or (wanted == 1 and limited_by_torchrun()) else min(wanted, _cores())


def align_torch() -> None:
    """Give torch, if it is loaded, the same count. It knows nothing of a container's quota or of a rank's share."""
    if (torch := sys.modules.get("torch")) and (count := thread_count()) != torch.get_num_threads():
        torch.set_num_threads(count)


def limited_by_torchrun() -> bool:
    """Whether OMP_NUM_THREADS is the 1 that `torchrun` fills in. A rank's own workers do keep to one thread."""
    return _local_ranks() > 1 and os.environ.get("OMP_NUM_THREADS") == "1" and not parent_process()


def _cores() -> int:
    import joblib

    return joblib.cpu_count()


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


@dataclass(frozen=True)
class Team:
    """The threads that share one piece of work."""

    pool: Executor | None
    size: int

    def run(self, work: Callable[..., None], jobs: Iterable[tuple[Any, ...]]) -> None:
        """`work(*job)` for each job, until all are done. This thread does the first, which saves waking one."""
        jobs = iter(jobs)
        own = list(islice(jobs, 1))
        others = (self.pool.map if self.pool else map)(lambda job: work(*job), jobs)
        for job in own:
            work(*job)
        list(others)

    def divide(self, rows: int, least_rows: int, panels: int) -> Iterator[tuple[slice, slice]]:
        """A part of a matrix product for each thread: of its rows or, where those are too few, of its weights too."""
        parts = shares(rows, min(self.size, rows // least_rows))
        return product(parts, shares(panels, self.size // len(parts)))

    def share_out(self, work: Callable[..., R], jobs: Iterable[T], is_huge: Callable[[T], bool]) -> Iterator[R]:
        """`work(job, team)` for each job, in order.

        A thread takes a job while there are jobs for all. The whole team does each one left over, and each huge one.
        """

        def full_rounds(group: Iterable[T], left_over: list[T]) -> Iterator[T]:
            for job in group:
                left_over.append(job)
                if len(left_over) == self.size:
                    yield from left_over
                    left_over.clear()

        assert self.pool
        for huge, group in groupby(jobs, is_huge):
            left_over: list[T] = []
            if not huge:
                yield from run_ahead(self.pool, partial(work, team=ALONE), full_rounds(group, left_over), 2 * self.size)
            for job in group if huge else left_over:
                yield self.pool.submit(work, job, self).result()  # so that only the pool's threads compute


ALONE = Team(None, 1)


def shares(count: int, parts: int) -> list[slice]:
    """`range(count)` cut evenly into that many parts, or into fewer so that none is empty."""
    parts = max(1, min(parts, count))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@contextmanager
def workers(count: int) -> Iterator[Executor]:
    """Threads that drop their waiting work when the caller leaves early, and have ended when the block has.

    If the block is in a generator that the garbage collector finds, they are only told to end. The collector runs in
    any thread, under any lock, so waiting for them there could be waiting for ever.
    """
    pool = ThreadPoolExecutor(count, thread_name_prefix="vggzoo")
    witness: set[None] = set()  # the collector calls its finalizer before it closes the generator (PEP 442)
    abandoned = weakref.finalize(witness, pool.shutdown, wait=False, cancel_futures=True)
    try:
        yield pool
    finally:
        if abandoned.detach():
            pool.shutdown(cancel_futures=True)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For many small matrix products, which BLAS's own threads would spend waiting for one another."""
    with _BLAS_LOCK, _blas().limit(limits=1, user_api="blas"):
        yield


@contextmanager
def workers_for_numpy(count: int) -> Iterator[Executor]:
    with one_blas_thread(), workers(count) as pool:
        yield pool


@contextmanager
def overriding(owner: object, name: str, change: Callable[[Any], Any]) -> Iterator[None]:
    """Change a setting of the whole process. It is put back when the last thread leaves, to what the first found."""
    with _SETTINGS_LOCK:
        _settings_found[name].append(found := getattr(owner, name))
        setattr(owner, name, change(found))
    try:
        yield
    finally:
        with _SETTINGS_LOCK:
            setattr(owner, name, _settings_found[name].pop())


@contextmanager
def closed(stream: Iterator[T]) -> Iterator[Iterator[T]]:
    """Ends `stream`, and so its threads, with the block. An error's traceback would otherwise keep them alive."""
    try:
        yield stream
    finally:
        if isinstance(stream, Generator):
            stream.close()


def in_step(streams: Iterable[Iterator[T]]) -> Iterator[tuple[T, ...]]:
    """`zip`, which ends all the streams when one fails or the caller leaves."""
    with ExitStack() as stack:
        yield from zip(*[stack.enter_context(closed(stream)) for stream in streams], strict=True)


def run_ahead(pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """`map(work, items)` in the pool, at most `ahead` items in front of the caller."""
    running: deque[Future[R]] = deque()
    for item in items:
        running.append(pool.submit(work, item))
        if len(running) > ahead or running[0].done():
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def batches(items: Iterable[T], size: Callable[[T], float], budget: float) -> Iterator[list[T]]:
    """Runs of consecutive items whose sizes add up to at most `budget`. A larger item goes alone."""
    batch: list[T] = []
    total = 0.0
    for item in items:
        if batch and total + size(item) > budget:
            yield batch
            batch, total = [], 0.0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
