"""Computes the rows that a store lacks, and keeps track of the pictures that cannot be read."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vggzoo.data.datasets import Box
from vggzoo.data.images import UnreadableImage
from vggzoo.engine.ranks import is_alone, share_out
from vggzoo.engine.streams import batches, run_ahead, workers
from vggzoo.errors import DataError, RunError
from vggzoo.runs.rows import RowStore, key_of


class Item(NamedTuple):
    """What one row is about: a picture, and perhaps a box in it."""

    file: Path
    box: Box | None = None


Work = Callable[[Sequence[Item]], Iterator[np.ndarray | UnreadableImage]]
Progress = Callable[[int, int], None]
"""Told how many rows have been computed, and of how many."""


@dataclass(frozen=True)
class Filled:
    kept: list[int]
    """The items that have a row, in the rows' order."""
    contents: list[bytes]
    """The hash of each row's file, which is equal for identical files."""
    skipped: dict[int, str]
    """The other items, each with the reason."""
    computed: int


def fill(
    path: Path,
    width: int,
    terms: object,
    work: Work,
    items: Sequence[Item],
    strict: bool,
    progress: Progress,
    contents: Sequence[bytes] | None = None,
    dependents: Sequence[Path] = (),
) -> Filled:
    """Write a row for each item to `path`. With `strict`, an unreadable picture is an error. See also `assist`.

    `contents`, from an earlier `Filled`, spares hashing the same files again. `dependents` are files that describe
    the rows: if those change, they are removed.
    """
    failures: dict[bytes, UnreadableImage] = {}
    contents = contents or list(_contents(items))
    keys = [key_of(content, item.box) for content, item in zip(contents, items, strict=True)]
    with RowStore(path, width, terms) as store:
        missing = {key: item for key, item in zip(keys, items, strict=True) if key not in store}
        progress(0, len(missing))
        results = share_out(work, [Item(file.absolute(), box) for file, box in missing.values()], terms)
        for done, (key, result) in enumerate(zip(missing, results, strict=True), start=1):
            if not isinstance(result, UnreadableImage):
                store.add(key, result)
            elif not is_alone() and not isinstance(next(work([missing[key]])), UnreadableImage):
                raise RunError(f"Only rank 0 can read {result.name}. Put the data at the same path on every machine.")
            elif strict:
                raise result
            else:
                failures[key] = result
            progress(done, len(missing))

        kept = [index for index, key in enumerate(keys) if key not in failures]
        if not kept:
            raise DataError(f"None of the pictures can be read. {next(iter(failures.values()))}")
        store.finish([keys[index] for index in kept], dependents)
    skipped = {index: failures[key].reason for index, key in enumerate(keys) if key in failures}
    return Filled(kept, [contents[index] for index in kept], skipped, sum(keys[index] in missing for index in kept))


def assist(terms: object, work: Work) -> None:
    """What the other ranks call while rank 0 calls `fill`."""
    for _ in share_out(work, [], terms):
        pass


def _contents(items: Sequence[Item]) -> Iterator[bytes]:
    def hashes(batch: list[Item]) -> list[bytes]:
        return [_content_of(item.file) for item in batch]

    with workers(4) as pool:
        yield from chain.from_iterable(run_ahead(pool, hashes, batches(items, lambda _: 1, 64), ahead=8))


def _content_of(file: Path) -> bytes:
    """A file that cannot be opened gets a hash of its own, and its error when it is read."""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError:
        return os.urandom(32)
