"""Computes the rows that a store lacks, and keeps track of the pictures that cannot be read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vggzoo.data.datasets import Box
from vggzoo.data.images import UnreadableImage
from vggzoo.engine.ranks import is_alone, share_out
from vggzoo.engine.streams import closed
from vggzoo.errors import DataError, RunError
from vggzoo.runs.contents import Content, contents_of, stamp_of
from vggzoo.runs.rows import RowStore, key_of

_ATTEMPTS = 4  # at a file that changes while it is read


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
    contents: list[Content]
    """Of each row's file."""
    skipped: dict[int, str]
    """The other items, each with the reason."""
    computed: int


def fill(
    path: Path,
    width: int,
    terms: object,
    work: Work,
    items: Sequence[Item],
    contents: Sequence[Content],
    strict: bool,
    progress: Progress,
    dependents: Sequence[Path] = (),
) -> Filled:
    """Write a row for each item to `path`. With `strict`, an unreadable picture is an error. See also `assist`.

    `contents` are those of the items' files. `dependents` are files that describe the rows: if those change, they are
    removed.
    """
    failures: dict[bytes, UnreadableImage] = {}
    contents, computed = list(contents), set()
    with RowStore(path, width, terms) as store:
        for attempt in count():
            keys = [key_of(content.sha256, item.box) for content, item in zip(contents, items, strict=True)]
            missing = {key: index for index, key in enumerate(keys) if key not in store and key not in failures}
            if attempt and not missing:
                break
            todo = [Item(items[index].file.absolute(), items[index].box) for index in missing.values()]
            if attempt == _ATTEMPTS:
                raise DataError(f"{todo[0].file} keeps changing. Run the same command again when it is written.")
            progress(0, len(missing))
            with closed(work(todo) if attempt else share_out(work, todo, terms)) as results:
                for done, (key, item, result) in enumerate(zip(missing, todo, results, strict=True), start=1):
                    progress(done, len(missing))
                    if stamp_of(item.file) != contents[missing[key]].stamp:
                        continue  # what was decoded may not be what was hashed
                    if not isinstance(result, UnreadableImage):
                        store.add(key, result)
                        computed.add(key)
                    else:
                        failures[key] = _unreadable(result, strict, partial(work, [item]))
            files = [item.file for item in items]
            contents = contents_of(files, known=dict(zip(files, contents, strict=True)))

        kept = [index for index, key in enumerate(keys) if key not in failures]
        if not kept:
            raise DataError(f"None of the pictures can be read. {next(iter(failures.values()))}")
        store.finish([keys[index] for index in kept], dependents)
    skipped = {index: failures[key].reason for index, key in enumerate(keys) if key in failures}
    return Filled(kept, [contents[index] for index in kept], skipped, sum(keys[index] in computed for index in kept))


def _unreadable(error: UnreadableImage, strict: bool, retry: Callable[[], Iterable[object]]) -> UnreadableImage:
    if not is_alone() and not any(isinstance(result, UnreadableImage) for result in list(retry())):
        raise RunError(f"Only rank 0 can read {error.name}. Put the data at the same path on every machine.")
    if strict:
        raise error
    return error


def assist(terms: object, work: Work) -> None:
    """What the other ranks call while rank 0 calls `fill`."""
    for _ in share_out(work, [], terms):
        pass
