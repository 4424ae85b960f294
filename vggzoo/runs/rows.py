"""A .npy file with a row for each picture, and `fill`, which survives a kill and never computes a row twice.

A row is known by a key, the hash of the picture's content, and carries a checksum over the key, the row and
everything that the row depends on. New rows are appended to a journal. At the end, the file is put together from the
journal and from its own last version. A row whose checksum does not fit is computed again, and that one rule covers
changed settings, torn writes and edited files.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from vggzoo.boxes import Box
from vggzoo.data.files import Content, contents_of, stamp_of
from vggzoo.data.images import UnreadableImage
from vggzoo.distributed import Ranks
from vggzoo.errors import DataError, RunError
from vggzoo.files import replacing
from vggzoo.parallel import closed

_FORMAT = 1
_KEY, _CHECKSUM = 16, 8
_LABEL = _KEY + _CHECKSUM

_ATTEMPTS = 4  # at a file that changes while it is read


def key_of(*identity: object) -> bytes:
    return hashlib.sha256(repr(identity).encode()).digest()[:_KEY]


class RowStore(ExitStack):
    """Rows of `width` float32 numbers, valid under the `settings` given, which must be JSON."""

    def __init__(self, path: Path, width: int, settings: object) -> None:
        super().__init__()
        self.path, self.width, self._size = path, width, 4 * width
        self._settings = hashlib.sha256(json.dumps([_FORMAT, width, settings], sort_keys=True).encode()).digest()
        self._labels = path.with_name(f".{path.stem}.labels")
        self._journal_path = path.with_name(f".{path.stem}.{self._settings.hex()[:12]}.journal")
        self._places: dict[bytes, tuple[BinaryIO, int]] = {}

    def __enter__(self) -> "RowStore":
        try:
            self._journal = self.enter_context(self._journal_path.open("a+b", buffering=0))
            self._finished_keys = [self._adopt(*row) for row in self._finished_rows()]
            for row in self._journal_rows():
                self._adopt(*row)
        except OSError as error:
            self.close()
            raise self._failure(error) from error
        return self

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def add(self, key: bytes, row: np.ndarray) -> None:
        data = row.astype("<f4").tobytes()
        record = self._label(key, data) + data
        try:
            offset = self._journal.seek(0, os.SEEK_END)
            while record:
                record = record[self._journal.write(record) :]
        except OSError as error:
            raise self._failure(error) from error
        self._places[key] = self._journal, offset + _LABEL

    def finish(self, keys: Sequence[bytes], dependents: Sequence[Path] = ()) -> None:
        """Make the file hold these rows in this order, and close the store. If it changes, `dependents` go first."""
        if list(keys) != self._finished_keys:
            self._rewrite(keys, dependents)
        self.close()
        self._journal_path.unlink()

    def _rewrite(self, keys: Sequence[bytes], dependents: Sequence[Path]) -> None:
        with replacing(self._labels) as new_labels, replacing(self.path) as new_rows:
            with new_rows.open("wb") as rows, new_labels.open("wb") as labels:
                rows.write(self._header(len(keys)))
                for key in keys:
                    data = self._read(*self._places[key])
                    rows.write(data)
                    labels.write(self._label(key, data))
            self.close()  # Windows replaces no open file
            for dependent in dependents:
                dependent.unlink(missing_ok=True)

    def _header(self, rows: int) -> bytes:
        layout = {"descr": "<f4", "fortran_order": False, "shape": (rows, self.width)}
        np.lib.format.write_array_header_1_0(header := BytesIO(), layout)
        return header.getvalue()

    def _adopt(self, label: bytes, file: BinaryIO, offset: int) -> bytes | None:
        """A stored row's key, if its checksum fits."""
        key = label[:_KEY]
        if label != self._label(key, self._read(file, offset)):
            return None
        self._places[key] = file, offset
        return key

    def _label(self, key: bytes, data: bytes) -> bytes:
        return key + hashlib.sha256(self._settings + key + zlib.crc32(data).to_bytes(4)).digest()[:_CHECKSUM]

    def _read(self, file: BinaryIO, offset: int) -> bytes:
        file.seek(offset)
        return file.read(self._size)

    def _finished_rows(self) -> Iterator[tuple[bytes, BinaryIO, int]]:
        if self.path.exists() and self._labels.exists():
            labels, file = self._labels.read_bytes(), self.enter_context(self.path.open("rb", buffering=0))
            header = self._header(rows := len(labels) // _LABEL)
            for row in range(rows if file.read(len(header)) == header else 0):
                yield labels[row * _LABEL : (row + 1) * _LABEL], file, len(header) + row * self._size

    def _journal_rows(self) -> Iterator[tuple[bytes, BinaryIO, int]]:
        record = _LABEL + self._size
        whole = self._journal.seek(0, os.SEEK_END) // record * record
        self._journal.truncate(whole)  # a kill may have left half a record
        for offset in range(0, whole, record):
            self._journal.seek(offset)
            yield self._journal.read(_LABEL), self._journal, offset + _LABEL

    def _failure(self, error: OSError) -> RunError:
        return RunError(
            f"Cannot write to {self.path.parent}: {error.strerror}. "
            "The rows computed so far are kept: put that right, and run the same command again."
        )


class Item(NamedTuple):
    """What one row is about: a picture, and perhaps a box in it or a picture to compare it with."""

    file: Path
    box: Box | None = None
    against: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [self.file, self.against] if self.against else [self.file]

    def absolute(self) -> "Item":
        return Item(self.file.absolute(), self.box, self.against and self.against.absolute())

    def sha256(self, contents: Mapping[Path, Content]) -> bytes:
        """A pair's two hashes lie end to end."""
        return b"".join(contents[file].sha256 for file in self.files)


def contents_by_file(items: Sequence[Item], known: Mapping[Path, Content] | None = None) -> dict[Path, Content]:
    files = list(dict.fromkeys(file for item in items for file in item.files))
    return dict(zip(files, contents_of(files, known), strict=True))


Compute = Callable[[Sequence[Item]], Iterator[np.ndarray | UnreadableImage]]
Progress = Callable[[int, int], None]
"""Told how many rows have been computed, and of how many."""


def on_files(compute: Callable[[Sequence[Path]], Iterator[np.ndarray | UnreadableImage]]) -> Compute:
    return lambda items: compute([item.file for item in items])


@dataclass(frozen=True)
class RowFile:
    """A file of rows, and how to compute them."""

    path: Path
    width: int
    settings: object
    """Everything that a row depends on, apart from its picture, as JSON."""
    compute: Compute
    dependents: Sequence[Path]
    """Files that describe the rows. If those change, these are removed."""


@dataclass(frozen=True)
class Filled:
    kept: list[int]
    """The items that have a row, in the rows' order."""
    contents: Mapping[Path, Content]
    """Of the items' files."""
    skipped: dict[int, str]
    """The other items, each with the reason."""
    computed: int


def fill(
    file: RowFile, items: Sequence[Item], known: Mapping[Path, Content], ranks: Ranks, strict: bool, progress: Progress
) -> Filled:
    """Compute the rows that the file lacks. With `strict`, an unreadable picture is an error.

    `known` are the contents of the items' files. Meanwhile the other ranks call `share_out`.
    """
    failures: dict[bytes, UnreadableImage] = {}
    computed, contents = set(), known
    with RowStore(file.path, file.width, file.settings) as store:
        for attempt in count():
            keys = [key_of(item.sha256(contents), item.box) for item in items]
            missing = {key: index for index, key in enumerate(keys) if key not in store and key not in failures}
            if attempt and not missing:
                break
            todo = [items[index].absolute() for index in missing.values()]
            if attempt == _ATTEMPTS:
                names = " or ".join(map(str, todo[0].files))
                raise DataError(f"{names} keeps changing. Run the same command again when it is written.")
            progress(0, len(missing))
            with closed((Ranks() if attempt else ranks).share_out(file.compute, todo, file.settings)) as results:
                for done, (key, item, result) in enumerate(zip(missing, todo, results, strict=True), start=1):
                    progress(done, len(missing))
                    if any(stamp_of(one) != contents[one].stamp for one in items[missing[key]].files):
                        continue  # what was decoded may not be what was hashed
                    if not isinstance(result, UnreadableImage):
                        store.add(key, result)
                        computed.add(key)
                    elif ranks.size > 1 and not isinstance(list(file.compute([item])).pop(), UnreadableImage):
                        raise RunError(
                            f"Only rank 0 can read {result.name}. Put the data at one path on every machine."
                        )
                    elif strict:
                        raise result
                    else:
                        failures[key] = result
            contents = contents_by_file(items, contents)

        kept = [index for index, key in enumerate(keys) if key not in failures]
        if not kept:
            fault = "None of the pairs can be compared" if items[0].against else "None of the pictures can be read"
            raise DataError(f"{fault}. {next(iter(failures.values()))}")
        store.finish([keys[index] for index in kept], file.dependents)
    skipped = {index: failures[key].reason for index, key in enumerate(keys) if key in failures}
    return Filled(kept, contents, skipped, sum(keys[index] in computed for index in kept))
