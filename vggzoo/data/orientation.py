"""EXIF's eight ways to store a picture, and what setting it upright does to its pixels, its size and a box."""

from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from vggzoo.data.samples import Box


@dataclass(frozen=True)
class Orientation:
    """`transpose` amounts to reversing the stored axes named, and then swapping them if `swap`."""

    transpose: Image.Transpose | None
    reverse: str = ""
    swap: bool = False

    def image(self, stored: Image.Image) -> Image.Image:
        return stored if self.transpose is None else stored.transpose(self.transpose)

    def array(self, stored: np.ndarray) -> np.ndarray:
        """A view of (height, width, channels)."""
        flipped = np.flip(stored, tuple("yx".index(axis) for axis in self.reverse))
        return flipped.swapaxes(0, 1) if self.swap else flipped

    def size(self, stored: tuple[int, int]) -> tuple[int, int]:
        return stored[::-1] if self.swap else stored

    def box(self, box: Box, stored: tuple[int, int]) -> Box:
        """Where a box in a picture of the size `stored` comes to lie."""
        spans = [
            (side - end, side - start) if axis in self.reverse else (start, end)
            for axis, start, end, side in zip("xy", box[:2], box[2:], stored, strict=True)
        ]
        (x0, x1), (y0, y1) = spans[::-1] if self.swap else spans
        return x0, y0, x1, y1


UPRIGHT = Orientation(None)
_BY_TAG: dict[object, Orientation] = {
    2: Orientation(Image.Transpose.FLIP_LEFT_RIGHT, "x"),
    3: Orientation(Image.Transpose.ROTATE_180, "xy"),
    4: Orientation(Image.Transpose.FLIP_TOP_BOTTOM, "y"),
    5: Orientation(Image.Transpose.TRANSPOSE, swap=True),
    6: Orientation(Image.Transpose.ROTATE_270, "y", swap=True),
    7: Orientation(Image.Transpose.TRANSVERSE, "xy", swap=True),
    8: Orientation(Image.Transpose.ROTATE_90, "x", swap=True),
}


def from_tag(value: object) -> Orientation:
    return _BY_TAG.get(value, UPRIGHT)


def orientation_of(image: Image.Image) -> Orientation:
    try:
        return from_tag(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # damaged EXIF data does not stop a viewer either
        return UPRIGHT
