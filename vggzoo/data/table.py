"""The rows of a CSV list, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from vggzoo.errors import DataError

Columns = Mapping[str, Sequence[str]]
"""For each column, the headings that mean it, in lower case and without spaces. The first is required."""

_DELIMITERS = ",;\t|"
_INVISIBLE = " \0\u200b\ufeff"  # at the end of a label, one of these would make a second class
_TITLE_LINES = 50


def read_rows(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank: its number in a spreadsheet, and its cells under the names of `columns`."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    start, delimiter, header = _find_header(path, lines, columns)
    places = _places(header, columns)
    for column, place in places.items():
        if header.count(header[place]) > 1:
            raise DataError(f"{path} has two {column} columns. Remove or rename one.")
    number = start + 1
    try:
        for cells in csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True):
            number += 1
            cells = [cell.strip(_INVISIBLE).strip() for cell in cells] + [""] * (len(header) - len(cells))
            if any(cells[len(header) :]):
                raise DataError(
                    f"{path}, row {number}: it has more cells than the header. Quote a name that holds {delimiter!r}."
                )
            if any(cells):
                yield number, {column: cells[place] for column, place in places.items()}
    except csv.Error as error:
        raise DataError(f"{path}, row {number + 1}: {error}. Check its quotation marks.") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def _find_header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that name the most of our columns."""
    required = next(iter(columns))
    candidates = [
        (index, delimiter, header)
        for index, line in enumerate(islice(lines, _TITLE_LINES))
        for delimiter in _DELIMITERS
        if len(line) < csv.field_size_limit()
        and required in _places(header := list(map(_plain, next(csv.reader([line], delimiter=delimiter)))), columns)
    ]
    if not candidates:
        example = ",".join(islice(columns, 2))
        raise DataError(f'{path} has no column named "{required}". Begin it with a header such as {example}.')
    return max(candidates, key=lambda candidate: len(_places(candidate[2], columns)))


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _places(header: list[str], columns: Columns) -> dict[str, int]:
    return {column: header.index(name) for column, names in columns.items() for name in names[::-1] if name in header}
