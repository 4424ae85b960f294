"""Boxes: from the numbers that a source writes, through their geometry, to the four outputs of a regressor."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from vggzoo.errors import DataError
from vggzoo.paper import CROP

Box = tuple[float, float, float, float]
Truth = dict[str, list[Box]]
"""One picture's true boxes, by class."""

CORNERS = ("xmin", "ymin", "xmax", "ymax")

_DECIMAL_COMMA = re.compile(r"-?\d+,(?!\d{3}$)\d+")  # 1,234 could be either of two numbers
_OVERHANG = 0.05  # of a side: a box drawn by hand may stray this far over the picture's edge
_HIT = 0.5  # a box is right when its overlap with a true box of its class exceeds this
_UNIT = CROP / 4  # pixels to a regressor's unit, so that the paper's learning rate suits both the new layer and the old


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
    x0, y0, x1, y1 = cut = tuple(float(min(max(edge, 0), side)) for edge, side in zip(box, size * 2, strict=True))
    strays = (abs(old - new) > 1 + _OVERHANG * side for old, new, side in zip(box, cut, size * 2, strict=True))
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


def overlap(one: Any, other: Any) -> Any:
    """Intersection over union. The corners come first here: each of `one[0]` to `one[3]` is a number or an array."""
    width = np.maximum(np.minimum(one[2], other[2]) - np.maximum(one[0], other[0]), 0.0)
    height = np.maximum(np.minimum(one[3], other[3]) - np.maximum(one[1], other[1]), 0.0)
    areas = (one[2] - one[0]) * (one[3] - one[1]) + (other[2] - other[0]) * (other[3] - other[1])
    return width * height / np.maximum(areas - width * height, 1e-9)


def is_hit(answers: Iterable[Any], true_boxes: Sequence[Box]) -> bool:
    return any(overlap(answer, box) > _HIT for answer in answers for box in true_boxes)


def mirrored(boxes: np.ndarray, width: float) -> np.ndarray:
    return np.stack([width - boxes[..., 2], boxes[..., 1], width - boxes[..., 0], boxes[..., 3]], axis=-1)


def clipped(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Cut to a picture, of which each keeps at least a pixel."""
    starts = np.clip(boxes[..., :2], 0, np.subtract(size, 1))
    return np.concatenate([starts, np.clip(boxes[..., 2:], starts + 1, size)], axis=-1)


def in_pixels(box: Any) -> list[int]:
    """The first and last pixels, from 0, as a CSV list gives them."""
    x0, y0, x1, y1 = (int(edge + 0.5) for edge in box)
    return [x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)]


def encode(boxes: np.ndarray) -> np.ndarray:
    """From a crop's pixels to centre x, centre y, width and height. Zeros mean half the crop's side, in its middle."""
    starts, ends = boxes[..., :2], boxes[..., 2:]
    return (np.concatenate([(starts + ends) / 2, ends - starts], axis=-1) - CROP / 2) / _UNIT


def decode(outputs: np.ndarray) -> np.ndarray:
    """The reverse of `encode`. A box may reach beyond its crop, and has at least a pixel each way."""
    pixels = outputs * _UNIT + CROP / 2
    centres, halves = pixels[..., :2], np.maximum(pixels[..., 2:], 1) / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def _number(corner: str, written: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(written.replace(",", ".") if _DECIMAL_COMMA.fullmatch(written) else written)):
            return value
    raise DataError(f'the box needs a number of pixels for {corner}, such as 1250 or 12.5, not "{written}".')
