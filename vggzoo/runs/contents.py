"""What a picture's file holds, and whether it still does."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vggzoo.data.formats import open_regular
from vggzoo.data.limits import Refusal
from vggzoo.engine.streams import batches, run_ahead, workers


class Content(NamedTuple):
    sha256: bytes
    """Equal for identical files. One that cannot be opened gets a hash of its own, and its error when it is read."""
    stamp: str
    """What the file system said of the file before it was hashed. Writing, replacing or moving it changes that."""


def stamp_of(file: Path) -> str:
    try:
        status = file.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def contents_of(files: Sequence[Path], known: Mapping[Path, Content] | None = None) -> list[Content]:
    """A file is not hashed again while it has the stamp that is `known` for it."""

    def content(file: Path) -> Content:
        stamp = stamp_of(file)
        if known and file in known and known[file].stamp == stamp:
            return known[file]
        try:
            with open_regular(str(file)) as stream:
                return Content(hashlib.file_digest(stream, "sha256").digest(), stamp)  # type: ignore[call-overload]
        except (OSError, Refusal):
            return Content(hashlib.sha256(b"unreadable " + os.fsencode(file)).digest(), stamp)

    with workers(4) as pool:
        hashed = run_ahead(pool, lambda batch: list(map(content, batch)), batches(files, lambda _: 1, 64), ahead=8)
        return list(chain.from_iterable(hashed))
