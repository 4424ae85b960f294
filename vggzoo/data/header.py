"""What a picture's header settles before any pixel is decoded: that it is within the limits, and which way is up."""

from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from vggzoo.boxes import Box

MAX_PIXELS = 250_000_000
MAX_RESCALED_PIXELS = 12_000_000  # holds a 20:1 panorama at the paper's largest short side, 768
_MAX_SAMPLE_BYTES = 8 * MAX_PIXELS  # holds 16-bit RGBA at the largest size
_MAX_ASPECT_RATIO = 50


class Refusal(Exception):
    """Why a picture cannot be used, from code that does not know the picture's name."""


def check_stored(size: tuple[int, int]) -> None:
    width, height = size
    if min(size) < 1:
        raise Refusal("it has no pixels")
    if width * height > MAX_PIXELS:
        raise Refusal(f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy")
    if max(size) > _MAX_ASPECT_RATIO * min(size):
        raise Refusal(f"{width}×{height} is over the limit of {_MAX_ASPECT_RATIO}:1 for its sides; cut it into parts")


def check_samples(nbytes: int) -> None:
    if nbytes > _MAX_SAMPLE_BYTES:
        raise Refusal(
            f"its samples take {nbytes / 10**9:.1f} GB, over the limit of {_MAX_SAMPLE_BYTES // 10**9} GB; "
            "save a smaller copy"
        )


def check_rescaled(size: tuple[int, int]) -> None:
    width, height = size
    if width * height > MAX_RESCALED_PIXELS:
        raise Refusal(
            f"rescaled to {width}×{height} it is over the limit of {MAX_RESCALED_PIXELS // 10**6} megapixels; "
            "choose a smaller scale, or cut it into parts"
        )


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
