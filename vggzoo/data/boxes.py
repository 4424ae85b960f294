"""From a box as a source writes it to a `Box`, which holds the edges between pixels."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from vggzoo.data.samples import Box
from vggzoo.errors import DataError

CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")  # 1,234 could be either of two numbers
_OVERHANG = 0.05  # of a side: a box drawn by hand may stray this far over the picture's edge


class NoBoxes(DataError):
    """Boxes were asked for, and the data set has none."""


def parse_box(written: Sequence[str], first: int) -> Box:
    """Every source names a box's first and last pixels. VOC calls the picture's `first` pixel 1, and the others 0."""
    xmin, ymin, xmax, ymax = corners = list(map(_number, CORNERS, written))
    if max(corners) <= 1 and not all(corner.is_integer() for corner in corners):
        raise DataError("the box seems to be in fractions of the picture. Give it in pixels.")
    return xmin - first, ymin - first, xmax - first + 1, ymax - first + 1


def within(box: Box, size: tuple[int, int]) -> Box:
    """A user's box, checked against its picture and cut to it."""
    x0, y0, x1, y1 = clipped = tuple(float(min(max(edge, 0), side)) for edge, side in zip(box, size * 2, strict=True))
    strays = (abs(old - new) > 1 + _OVERHANG * side for old, new, side in zip(box, clipped, size * 2, strict=True))
    if x0 == x1 or y0 == y1 or any(strays):
        raise DataError(f"the box leaves the picture, which is {size[0]}×{size[1]} when upright. Correct the box.")
    return x0, y0, x1, y1


def ordered(box: Box) -> Box:
    if box[2] - box[0] < 1 or box[3] - box[1] < 1:
        raise DataError("the box ends before it begins. Give its corners, not its width and height.")
    return box


def rescaled(box: Box, old: tuple[int, int], new: tuple[int, int]) -> Box:
    across, down = new[0] / old[0], new[1] / old[1]
    return box[0] * across, box[1] * down, box[2] * across, box[3] * down


def _number(corner: str, written: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(written.replace(",", ".") if _DECIMAL_COMMA.fullmatch(written) else written)):
            return value
    raise DataError(f'the box needs a number of pixels for {corner}, such as 1250 or 12.5, not "{written}".')
