"""Boxes as arrays whose last axis is (x0, y0, x1, y1), and the four numbers that a regressor gives for one."""

from typing import Any

import numpy as np

from vggzoo.weights.record import CROP

HIT = 0.5
"""A box is right when its overlap with a true box of its class exceeds this."""

_UNIT = CROP / 4
"""Pixels to one of a regressor's units. With it, the paper's learning rate suits both the new layer and the old."""


def overlap(one: Any, other: Any) -> Any:
    """Intersection over union. The corners come first here: each of `one[0]` to `one[3]` is a number or an array."""
    width = np.maximum(np.minimum(one[2], other[2]) - np.maximum(one[0], other[0]), 0.0)
    height = np.maximum(np.minimum(one[3], other[3]) - np.maximum(one[1], other[1]), 0.0)
    areas = (one[2] - one[0]) * (one[3] - one[1]) + (other[2] - other[0]) * (other[3] - other[1])
    return width * height / np.maximum(areas - width * height, 1e-9)


def encode(boxes: np.ndarray) -> np.ndarray:
    """From a crop's pixels to centre x, centre y, width and height. Zeros mean half the crop's side, in its middle."""
    starts, ends = boxes[..., :2], boxes[..., 2:]
    return (np.concatenate([(starts + ends) / 2, ends - starts], axis=-1) - CROP / 2) / _UNIT


def decode(outputs: np.ndarray) -> np.ndarray:
    """The reverse of `encode`. A box may reach beyond its crop, and has at least a pixel each way."""
    pixels = outputs * _UNIT + CROP / 2
    centres, halves = pixels[..., :2], np.maximum(pixels[..., 2:], 1) / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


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
