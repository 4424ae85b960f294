"""The cells of a list, in CSV as spreadsheets save it or in JSON Lines, and the labels that people write in them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vggzoo.data.samples import composed, first_few, without_zero_fraction
from vggzoo.errors import DataError

Parts = dict[str, tuple[str, ...]]
"""Each distinct cell, and what it would be parted into."""

_Row = tuple[int, list[str]]

_SUFFIXES = (".csv", ".tsv", ".jsonl")
_TINY_IMAGENET = "val_annotations.txt"
_DELIMITERS = ",;\t|"
_INVISIBLE = " \0\u200b\ufeff"  # at the end of a label, one of these would make a second class
_TITLE_LINES = 50

_SEPARATORS = (r"\|", "[;,]", r"\s")
_QUOTED_LIST = re.compile(r"""\[\s*['"].*['"]\s*]""", re.DOTALL)
_QUOTED = re.compile(r"""(['"])(.*?)\1""")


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
    rows = [(number, [*map(_trimmed, cells), *[""] * (len(header) - len(cells))]) for number, cells in rows]
    rows = [row for row in rows if any(row[1])]
    headings = enumerate(map(_trimmed, header))
    columns = [Column(heading, [cells[at] for _, cells in rows]) for at, heading in headings if heading]
    return Table(path, columns, [number for number, _ in rows])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableTable(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except OSError as error:
        raise UnreadableTable(f"Cannot read {path}: {error.strerror}.") from error


def one_spelling(cells: Sequence[str]) -> list[str]:
    """Accents are composed, and `1.0`, as pandas writes a column with gaps, is `1` if that is there too."""
    known = set(cells)
    spelt = {cell: composed(whole if (whole := without_zero_fraction(cell)) in known else cell) for cell in known}
    return [spelt[cell] for cell in cells]


def labels_in(cells: Collection[str], plural: bool) -> Parts:
    """The labels in each cell, judged from the whole column. `plural` is whether its heading is, as "tags" is."""
    if any(map(_QUOTED_LIST.fullmatch, cells)):
        return {cell: _items(cell) for cell in cells}
    if cells and all(cell[0] + cell[-1] == "[]" for cell in cells):
        parts = {cell: _parted(cell[1:-1], "," if "," in cell else r"\s(?=\d)(?<=\d\s)") for cell in sorted(cells)}
        if vector := next((cell for cell, names in parts.items() if len(set(names)) < len(names)), None):
            raise DataError(f"{vector} repeats a label. Write the classes' names, or a column of 0 and 1 for each.")
        return parts
    for separator in _SEPARATORS:
        parts = {cell: _parted(cell, separator) for cell in sorted(cells)}
        verdict = _verdict(parts, separator, plural)
        if verdict == "several":
            return parts
        if verdict == "unclear":
            cell = max(parts, key=lambda cell: (len(parts[cell]) > 1, sum(name in parts for name in parts[cell])))
            raise DataError(
                f'"{cell}" could be one class or several labels. In every such cell, write '
                f'"{"_".join(parts[cell])}" for one class, or "{"|".join(parts[cell])}" for several.'
            )
    return {cell: (cell,) for cell in cells}


def _trimmed(cell: str) -> str:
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


def _csv_rows(path: Path, lines: list[str], number: int, delimiter: str, width: int) -> Iterator[_Row]:
    try:
        for cells in csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True, strict=True):
            number += 1
            if any(map(_trimmed, cells[width:])):
                raise UnreadableTable(
                    f"{path}, row {number}: it has more cells than the header. Quote a name that holds {delimiter!r}."
                )
            yield number, cells
    except csv.Error as error:
        raise UnreadableTable(f"{path}, row {number + 1}: {error}. Check its quotation marks.") from error


def _json_rows(path: Path, lines: list[str]) -> tuple[list[str], list[_Row]]:
    records = {}
    for number, line in enumerate(lines, start=1):
        try:
            records[number] = {**json.loads(_trimmed(line) or "{}")}
        except (ValueError, TypeError, RecursionError):
            raise UnreadableTable(f'{path}, row {number}: it is no JSON object, such as {{"path": "a.jpg"}}.') from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return header, [(number, [_text(record.get(key)) for key in header]) for number, record in records.items()]


def _text(value: object) -> str:
    if value is None or value != value:  # Python writes a missing number as NaN
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parted(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, re.split(separator, cell))))


def _items(cell: str) -> tuple[str, ...]:
    """Of a list as JSON, Python or NumPy writes it. Any other cell is one label."""
    if cell[0] + cell[-1] != "[]":
        return (cell,)
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        items = [name for _, name in _QUOTED.findall(cell)] or cell[1:-1].split(",")
    return tuple(filter(None, (composed(_trimmed(str(item))) for item in items)))


def _verdict(parts: Parts, separator: str, plural: bool) -> Literal["one", "several", "unclear"]:
    """Labels show themselves by standing alone, by changing places and by being combined freely. Words do not."""
    long = {names for names in parts.values() if len(names) > 1}
    if not long:
        return "one"
    alone = {names[0] for names in parts.values() if len(names) == 1}
    orders = Counter(map(frozenset, long))
    uses = Counter(name for names in set(parts.values()) for name in names)
    closed = {names for names in long if alone.issuperset(names)}
    swapped = {names for names in long if orders[frozenset(names)] > 1}
    shown = len(closed | swapped) / len(long)

    if separator != r"\s":
        places = {(name, place) for names in long for place, name in enumerate(names)}
        if not alone and len(places) == len(uses) and len(set(map(len, long))) == 1:
            return "one"  # the same ranks in every cell, as in "Aves|Corvus" or "Lyon, France"
        if separator == r"\|" or shown >= 0.5:
            return "several"
        if 2 * sum(any(uses[name] > 1 for name in names) for names in long) < len(long):
            return "one"
        return "several" if plural else "unclear"

    if closed and shown == 1 and (plural or swapped or len(long) > 2):
        return "several"
    sets = set(map(frozenset, parts.values()))
    grown = sum(any(names - {name} in sets for name in names) for names in orders)
    if len(sets) > len(uses) and 2 * grown >= len(orders):
        return "several" if plural or all(map(str.isdecimal, uses)) else "unclear"
    return "unclear" if shown >= 0.5 else "one"
