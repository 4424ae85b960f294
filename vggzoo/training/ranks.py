"""The processes that `torchrun` starts, and how they agree. A lone process is one rank of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from vggzoo.engine.ranks import PATIENCE
from vggzoo.errors import VggzooError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None
    """For small values, which go by the CPU so that they need not wait for the device. None without `torchrun`."""

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.group:
            distributed.all_gather_object(values, value, self.group)
        return values

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0 alone. Every rank gets its result, or raises its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except VggzooError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, VggzooError):
            raise outcome
        return outcome


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """May be nested."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield Ranks()
        return
    with ExitStack() as stack:
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)
        group = distributed.new_group(backend="gloo", timeout=PATIENCE)
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
