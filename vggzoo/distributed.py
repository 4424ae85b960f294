"""The processes that `torchrun` starts, and how they agree. A lone process is one rank of one, and needs no torch.

Rank 0 alone touches a run's folder.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from vggzoo.errors import RunError, VggzooError
from vggzoo.parallel import closed

T = TypeVar("T")
R = TypeVar("R")

_ROUND = 32  # results that a rank hands in at a time
_PATIENCE = timedelta(days=1)  # rank 0 may hash a million files before it has work to give


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None
    """For Python's values, which go by the CPU so that they need not wait for a device. None without `torchrun`."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        self._together("all_gather_object", values, value)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Every rank gets its result, or raises its error."""
        outcome: list[Any] = [None]
        try:
            outcome[0] = None if self.rank else work()
        except VggzooError as error:
            outcome[0] = error
        self._together("broadcast_object_list", outcome, 0)
        if isinstance(outcome[0], VggzooError):
            raise outcome[0]
        return outcome[0]

    def share_out(
        self, work: Callable[[Sequence[T]], Iterator[R]], items: Sequence[T], settings: object
    ) -> Iterator[R]:
        """`work(items)`, with every rank doing a share. All ranks call this, and must give equal `settings`.

        Rank 0's items count, and rank 0 gets all the results, in order. The others get none.
        """
        if self.size == 1:
            yield from work(items)
            return
        own = json.dumps(settings, sort_keys=True)
        items, firsts = self.on_first(lambda: (items, own))
        if own != firsts:
            raise RunError(
                f"Rank {self.rank} has other weights, settings, device or precision than rank 0. "
                "Give all the same command, and name --device and --precision if their machines differ."
            )
        with closed(work(items[self.rank :: self.size])) as results:
            for start in range(0, len(items), _ROUND * self.size):
                shares: list[Any] = [None] * self.size
                self._together("gather_object", list(islice(results, _ROUND)), None if self.rank else shares)
                if not self.rank:
                    yield from islice(chain.from_iterable(zip_longest(*shares)), len(items) - start)

    def _together(self, collective: str, *arguments: object) -> None:
        if self.group:
            from torch import distributed

            try:
                getattr(distributed, collective)(*arguments, group=self.group)
            except RuntimeError as error:
                raise RunError(
                    "Another rank has stopped. Put right what it reported, and run the same command again."
                ) from error


@contextmanager
def joined(device: Any = None) -> Iterator[Ranks]:
    """Connect the ranks, if there are any. Training gives the torch `device` of its gradients. May be nested."""
    if on_cuda := device is not None and device.type == "cuda":
        import torch

        torch.cuda.set_device(device)
    has_others = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if not (has_others or (device and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys())):
        yield Ranks()
        return
    from torch import distributed

    if is_outermost := not distributed.is_initialized():
        distributed.init_process_group("nccl" if on_cuda else "gloo", timeout=None if on_cuda else _PATIENCE)
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    if is_outermost:  # after an error the process ends, and torchrun ends the others
        distributed.destroy_process_group()
