"""A .npy file with a row for each picture, which survives a kill and never computes a row twice.

A row is known by a key, the hash of the picture's content, and carries a seal, a checksum over the key, the row and
everything that the row depends on. New rows are appended to a journal. At the end, the file is put together from the
journal and from its own last version. A row whose seal does not fit is computed again, and that one rule covers
changed settings, torn writes and edited files.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vggzoo.errors import RunError
from vggzoo.files import replacing

_FORMAT = 1
_KEY, _SEAL = 16, 8
_LABEL = _KEY + _SEAL


def key_of(*identity: object) -> bytes:
    return hashlib.sha256(repr(identity).encode()).digest()[:_KEY]


class RowStore(ExitStack):
    """Rows of `width` float32 numbers, valid under the `terms` given, which must be JSON."""

    def __init__(self, path: Path, width: int, terms: object) -> None:
        super().__init__()
        self.path, self.width, self._size = path, width, 4 * width
        self._terms = hashlib.sha256(json.dumps([_FORMAT, width, terms], sort_keys=True).encode()).digest()
        self._labels = path.with_name(f".{path.stem}.labels")
        self._journal_path = path.with_name(f".{path.stem}.{self._terms.hex()[:12]}.journal")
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
        with replacing(self._labels) as labels_draft, replacing(self.path) as rows_draft:
            with rows_draft.open("wb") as rows, labels_draft.open("wb") as labels:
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
        """A stored row's key, if its seal fits."""
        key = label[:_KEY]
        if label != self._label(key, self._read(file, offset)):
            return None
        self._places[key] = file, offset
        return key

    def _label(self, key: bytes, data: bytes) -> bytes:
        return key + hashlib.sha256(self._terms + key + zlib.crc32(data).to_bytes(4)).digest()[:_SEAL]

    def _read(self, file: BinaryIO, offset: int) -> bytes:
        file.seek(offset)
        return file.read(self._size)

    def _finished_rows(self) -> Iterator[tuple[bytes, BinaryIO, int]]:
        if self.path.exists() and self._labels.exists():
            labels, file = self._labels.read_bytes(), self.enter_context(self.path.open("rb", buffering=0))
            count = len(labels) // _LABEL
            header = self._header(count)
            for row in range(count if file.read(len(header)) == header else 0):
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
