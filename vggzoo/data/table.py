"""The cells of a list: CSV as spreadsheets save it, or JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vggzoo.data.samples import composed, first_few
from vggzoo.errors import DataError

Row = tuple[int, list[str]]

_SUFFIXES = (".csv", ".tsv", ".jsonl")
_TINY_IMAGENET = "val_annotations.txt"
_DELIMITERS = ",;\t|"
_INVISIBLE = " \0\u200b\ufeff"  # at the end of a label, one of these would make a second class
_TITLE_LINES = 50


class UnreadableTable(DataError):
    """A file cannot be parted into cells."""


@dataclass(frozen=True, eq=False)
class Column:
    heading: str
    cells: Sequence[str]

    @property
    def name(self) -> str:
        return plain(self.heading)

    @property
    def values(self) -> set[str]:
        return set(self.cells) - {""}


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Sequence[Column]
    numbers: Sequence[int]
    """Of each row, as a spreadsheet shows it. Blank rows are left out."""

    def find(self, *names: str) -> Column | None:
        """The column with the first of these headings that there is."""
        for name in names:
            if found := [column for column in self.columns if column.name == plain(name)]:
                if len(found) > 1:
                    raise DataError(f"{self.path} has two {name} columns. Remove or rename one.")
                return found[0]
        return None

    def error(self, row: int, problem: object) -> DataError:
        return DataError(f"{self.path}, row {self.numbers[row]}: {problem}")

    def question(self, problem: str, fix: str) -> DataError:
        headings = first_few([column.heading for column in self.columns], 20)
        return DataError(f"{self.path} {problem}. {f'Its columns are {headings}. ' if headings else ''}{fix}")


def plain(heading: str) -> str:
    """In lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", composed(heading)).casefold()


def is_table(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) or name == _TINY_IMAGENET


def read_table(path: Path, worth: Callable[[set[str]], int]) -> Table:
    """The header is the line, with the delimiter, whose plain headings have the most `worth`."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    if path.suffix.lower() == ".jsonl":
        header, rows = _json_rows(path, lines)
    elif path.name == _TINY_IMAGENET:
        header, rows = ["path", "label"], [(number, line.split("\t")[:2]) for number, line in enumerate(lines, 1)]
    else:
        start, delimiter, header = _find_header(lines, worth)
        rows = list(_csv_rows(path, lines, start + 1, delimiter, len(header)))
    rows = [(number, [*map(trimmed, cells), *[""] * (len(header) - len(cells))]) for number, cells in rows]
    rows = [row for row in rows if any(row[1])]
    headings = enumerate(map(trimmed, header))
    columns = [Column(heading, [cells[at] for _, cells in rows]) for at, heading in headings if heading]
    return Table(path, columns, [number for number, _ in rows])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableTable(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except OSError as error:
        raise UnreadableTable(f"Cannot read {path}: {error.strerror}.") from error


def trimmed(cell: str) -> str:
    return cell.strip(_INVISIBLE).strip()


def _find_header(lines: list[str], worth: Callable[[set[str]], int]) -> tuple[int, str, list[str]]:
    def rank(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        index, _, header = candidate
        names = set(map(plain, header)) - {""}
        return worth(names), len(names) > 1, bool(names), -index, len(header)

    candidates = (
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for index, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in _DELIMITERS
        if len(line) < csv.field_size_limit()
    )
    return max(candidates, key=rank, default=(0, ",", []))


def _csv_rows(path: Path, lines: list[str], number: int, delimiter: str, width: int) -> Iterator[Row]:
    try:
        for cells in csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True, strict=True):
            number += 1
            if any(map(trimmed, cells[width:])):
                raise UnreadableTable(
                    f"{path}, row {number}: it has more cells than the header. Quote a name that holds {delimiter!r}."
                )
            yield number, cells
    except csv.Error as error:
        raise UnreadableTable(f"{path}, row {number + 1}: {error}. Check its quotation marks.") from error


def _json_rows(path: Path, lines: list[str]) -> tuple[list[str], list[Row]]:
    records = {}
    for number, line in enumerate(lines, start=1):
        try:
            records[number] = {**json.loads(trimmed(line) or "{}")}
        except (ValueError, TypeError, RecursionError):
            raise UnreadableTable(f'{path}, row {number}: it is no JSON object, such as {{"path": "a.jpg"}}.') from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return header, [(number, [_text(record.get(key)) for key in header]) for number, record in records.items()]


def _text(value: object) -> str:
    if value is None or value != value:  # Python writes a missing number as NaN
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
