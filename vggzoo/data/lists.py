"""A data set from a CSV list: a row a picture or, with boxes, a row an object."""

import math
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from vggzoo.data.images import UnreadableImage, upright_size
from vggzoo.data.samples import SPLIT_NAMES, Box, Dataset, Sample, Split, composed
from vggzoo.data.table import read_rows
from vggzoo.errors import DataError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")  # 1,234 could be either of two numbers
_OVERHANG = 0.05  # of a side: a box drawn by hand may stray this far over the picture's edge


def read_list(path: Path) -> Dataset:
    root = path.parent
    samples = []
    first_in_split: dict[str, tuple[int, Split]] = {}
    size_of = lru_cache(maxsize=None)(upright_size)
    for number, row in read_rows(path):
        try:
            sample = Sample(
                _locate(root, row["path"]),
                composed(row.get("label", "")) or None,
                _split(row.get("split", "")),
                composed(row.get("group", "")) or None,
                _box(row),
            )
            if sample.box:
                with suppress(UnreadableImage):  # whoever reads the picture reports it
                    sample = replace(sample, box=_within(sample.box, size_of(root / sample.path)))
            if sample.split:
                earlier, split = first_in_split.setdefault(sample.path, (number, sample.split))
                if split != sample.split:
                    raise DataError(f"{sample.path} is in {sample.split}, but in {split} in row {earlier}. Choose one.")
        except DataError as error:
            raise DataError(f"{path}, row {number}: {error}") from None
        samples.append(sample)
    if not samples:
        raise DataError(f"{path} lists no pictures. Add a row for each below the header.")
    return Dataset(root, tuple(samples))


def _locate(root: Path, written: str) -> str:
    """The path as it is spelt on disk."""
    if not written:
        raise DataError("the path is empty. Fill it in, or remove the row.")
    slashed = written.replace("\\", "/")
    for spelling in (slashed, composed(slashed), unicodedata.normalize("NFD", slashed), written):
        if os.path.isfile(os.path.join(root, spelling)):  # noqa: PTH113, PTH118
            path = Path(spelling)
            if path.is_absolute() and path.is_relative_to(root.absolute()):
                path = path.relative_to(root.absolute())
            return path.as_posix()
    raise DataError(f"there is no file {root / slashed}. Paths are read from the list's own folder.")


def _split(written: str) -> Split | None:
    if written and written.casefold() not in SPLIT_NAMES:
        raise DataError(f'the split must be train, val or test, not "{written}".')
    return SPLIT_NAMES.get(written.casefold())


def _box(row: dict[str, str]) -> Box | None:
    """A list names a box's first and last pixels, as VOC and ILSVRC do. A `Box` holds their outer edges."""
    if not any(row.get(corner) for corner in _CORNERS):
        return None
    xmin, ymin, xmax, ymax = corners = [_number(corner, row.get(corner, "")) for corner in _CORNERS]
    if xmax < xmin or ymax < ymin:
        raise DataError("the box ends before it begins. Give its corners, not its width and height.")
    if max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
        raise DataError("the box seems to be in fractions of the picture. Give it in pixels.")
    return xmin, ymin, xmax + 1, ymax + 1


def _number(corner: str, written: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(written.replace(",", ".") if _DECIMAL_COMMA.fullmatch(written) else written)):
            return value
    raise DataError(f'the box needs a number of pixels for {corner}, such as 1250 or 12.5, not "{written}".')


def _within(box: Box, size: tuple[int, int]) -> Box:
    x0, y0, x1, y1 = clipped = tuple(float(min(max(edge, 0), side)) for edge, side in zip(box, size * 2, strict=True))
    strays = (abs(old - new) > 1 + _OVERHANG * side for old, new, side in zip(box, clipped, size * 2, strict=True))
    if x0 == x1 or y0 == y1 or any(strays):
        raise DataError(f"the box leaves the picture, which is {size[0]}×{size[1]} when upright. Correct the box.")
    return x0, y0, x1, y1
