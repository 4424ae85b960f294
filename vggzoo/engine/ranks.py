"""Under `torchrun`, rank 0 runs the command and alone touches its folder. The other ranks only compute for it."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from vggzoo.engine.streams import closed
from vggzoo.errors import RunError

T = TypeVar("T")
R = TypeVar("R")

_ROUND = 32  # results that a rank hands in at a time
PATIENCE = timedelta(days=1)  # rank 0 may hash a million files before it has work to give


def is_leader() -> bool:
    return is_alone() or os.environ["RANK"] == "0"


def is_alone() -> bool:
    return "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1"


@contextmanager
def joined() -> Iterator[None]:
    """Connect the ranks, if there are several."""
    if is_alone():
        yield
        return
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=PATIENCE)
    yield  # after an error the process ends, and torchrun ends the others
    dist.destroy_process_group()


def share_out(work: Callable[[Sequence[T]], Iterator[R]], items: Sequence[T], terms: object) -> Iterator[R]:
    """`work(items)`, with every rank doing a share. All ranks call this, and must give equal `terms`.

    Rank 0's items count, and rank 0 gets all the results, in order. The others get none.
    """
    if is_alone():
        yield from work(items)
        return
    import torch.distributed as dist

    order: list[Any] = [items, json.dumps(terms, sort_keys=True)]
    _together(dist.broadcast_object_list, order)
    items, rank, ranks = order[0], dist.get_rank(), dist.get_world_size()
    if json.dumps(terms, sort_keys=True) != order[1]:
        raise RunError(
            f"Rank {rank} has other weights, settings, device or precision than rank 0. "
            "Give all the same command, and name --device and --precision if their machines differ."
        )
    with closed(work(items[rank::ranks])) as results:
        for start in range(0, len(items), _ROUND * ranks):
            shares: list[Any] = [None] * ranks
            _together(dist.gather_object, list(islice(results, _ROUND)), shares if rank == 0 else None)
            if rank == 0:
                yield from islice(chain.from_iterable(zip_longest(*shares)), len(items) - start)


def _together(collective: Callable[..., object], *arguments: object) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise RunError(
            "Another rank has stopped. Put right what it reported, and run the same command again."
        ) from error
