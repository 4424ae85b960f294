"""Pictures as files: all those under a folder, and the hash of what each holds."""

import hashlib
import os
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vggzoo.data.decoding import is_picture, open_regular
from vggzoo.data.header import Refusal
from vggzoo.data.samples import composed
from vggzoo.data.table import is_table
from vggzoo.errors import DataError
from vggzoo.parallel import batches, run_ahead, workers

Folder = tuple[str, ...]
"""The names that lead from the root to a folder."""
Pictures = dict[Folder, list[str]]
"""The names of the pictures in each folder that has any."""

_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class Content(NamedTuple):
    sha256: bytes
    """Equal for identical files. One that cannot be opened gets a hash of its own, and its error when it is read."""
    stamp: str
    """What the file system said of the file before it was hashed. Writing, replacing or moving it changes that."""


def pictures_by_folder(root: Path, deep: bool = True) -> Pictures:
    return require_pictures(root, pictures_and_tables(root, deep)[0])


def require_pictures(root: Path, pictures: Pictures) -> Pictures:
    if not pictures:
        raise DataError(
            f"There are no pictures in {root}. Give a folder of pictures or of class folders, or a CSV list."
        )
    return pictures


def paths_of(pictures: Pictures) -> list[str]:
    return ["/".join((*folder, name)) for folder, names in pictures.items() for name in names]


def pictures_and_tables(root: Path, deep: bool = True) -> tuple[Pictures, list[Path]]:
    """The pictures and the tables, in an order that the file system does not affect.

    A folder is listed once, however many links lead to it, and under its own name if that lies within the root.
    Unless `deep`, only the root is.
    """
    found, tables = {}, []
    seen = set(root.resolve().parents)
    waiting: deque[Folder] = deque([()])
    while waiting:
        folder = waiting.popleft()
        path = root.joinpath(*folder)
        if (real := path.resolve()) in seen or (folder and _is_a_run(path)):
            continue
        seen.add(real)
        names = []
        for entry in visible_entries(path):
            if not is_folder(entry):
                if is_picture(entry.path):
                    names.append(entry.name)
                elif is_table(entry.name) and os.path.isfile(entry):  # noqa: PTH113
                    tables.append(path / entry.name)
            elif not deep:
                continue
            elif entry.is_symlink():
                waiting.append((*folder, entry.name))
            else:
                waiting.appendleft((*folder, entry.name))
        if names:
            found[folder] = names
    folders = sorted(found, key=lambda names: [_in_order(name) for name in names])
    return {folder: found[folder] for folder in folders}, sorted(tables)


def visible_entries(path: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            visible = [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise DataError(f"Cannot list {path}: {error.strerror}. Make it readable, or move it out.") from error
    return sorted(visible, key=lambda entry: _in_order(entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # links that lead to one another
        return False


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


def _is_a_run(path: Path) -> bool:
    """A run's folder may lie among the data, and hold pictures of its own."""
    return any(os.path.exists(path / f".vggzoo-{command}") for command in ("extract", "localise"))  # noqa: PTH110


def _in_order(name: str) -> tuple[str, str]:
    return composed(name), name
