"""The rows of a CSV list, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vggzoo.errors import DataError

# Each column under its own name and then, in order of preference, the others that people give it.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category", "labels"),
    "split": ("split", "subset", "set"),
    "group": ("group",),
    "xmin": ("xmin",),
    "ymin": ("ymin",),
    "xmax": ("xmax",),
    "ymax": ("ymax",),
}
_DELIMITERS = ",;\t|"
_INVISIBLE = " \0\u200b\ufeff"  # at the end of a label, one of these would make a second class
_TITLE_LINES = 50


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank: its number in a spreadsheet, and its cells under the names of `_COLUMNS`."""
    lines = io.StringIO(_text(path), newline="").readlines()
    start, delimiter, header = _find_header(path, lines)
    places = _places(header)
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


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line, and the delimiter, that name the most of our columns."""
    candidates = [
        (index, delimiter, header)
        for index, line in enumerate(islice(lines, _TITLE_LINES))
        for delimiter in _DELIMITERS
        if len(line) < csv.field_size_limit()
        and "path" in _places(header := [_plain(cell) for cell in next(csv.reader([line], delimiter=delimiter))])
    ]
    if not candidates:
        raise DataError(f'{path} has no column named "path". Begin it with a header such as path,label.')
    return max(candidates, key=lambda candidate: len(_places(candidate[2])))


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _places(header: list[str]) -> dict[str, int]:
    return {column: header.index(name) for column, names in _COLUMNS.items() for name in names[::-1] if name in header}
