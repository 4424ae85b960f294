"""A path, a PIL image or an array, opened within the limits, with every failure turned into one error."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import ExifTags, Image

from vggzoo.data import colour, formats, limits
from vggzoo.errors import DataError

Source = str | os.PathLike | Image.Image | np.ndarray

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 64_000_000
_ONE_HUGE_PICTURE = threading.RLock()
_ONE_CALLERS_IMAGE = threading.Lock()


class UnreadableImage(DataError):
    """A picture that is missing, damaged, of an unsupported kind or over a limit."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)  # both, so that it can be sent back from a loader's process
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


@dataclass(frozen=True)
class Decoded:
    """Pixels as they are stored, and what remains to be done to them."""

    pixels: Image.Image
    orientation: int
    profile: bytes | None

    def seen(self) -> Image.Image:
        """Upright sRGB. It carries no metadata, so that reading it again changes nothing."""
        image = colour.to_srgb(self.pixels, self.profile)
        if self.orientation in _TURNS:
            image = image.transpose(_TURNS[self.orientation])
        image.info = {}
        return image


class Picture:
    """A source whose size is known and within the limits, and whose pixels are not yet decoded."""

    def __init__(self, header: Image.Image, reopen: Callable[[], Image.Image] | None, held: ExitStack) -> None:
        limits.check_stored(header.size)
        self.size = header.size
        self.is_reducible = reopen is not None and header.format == "JPEG" and header.mode in ("RGB", "L")
        self._header, self._reopen, self._held = header, reopen, held
        self._decoded = False

    def upright_size(self) -> tuple[int, int]:
        # Pillow's own size for a TIFF is already upright.
        turned = self._header.format != "TIFF" and _orientation(self._header) > 4
        return self.size[::-1] if turned else self.size

    def decode(self, *, as_stored: bool, reduction: int = 1) -> Decoded:
        """`reduction` is 1 or, where the picture is reducible, 2, 4 or 8."""
        image = self._reopen() if self._decoded and self._reopen else self._header
        self._decoded = True
        if reduction > 1:
            image.draft(None, (self.size[0] // reduction, self.size[1] // reduction))
        if image.width * image.height > _HUGE_PIXELS:
            self._held.enter_context(_room_for_huge(image))
        if self._reopen:
            image.load()
            pixels = image._new(image.im)  # the same pixels without a copy, and free of the file
        else:
            with _ONE_CALLERS_IMAGE:  # a caller may hand one unloaded image to several threads
                pixels = image.copy()
        tags = getattr(image, "tag_v2", {})
        pixels = colour.to_eight_bits(
            pixels,
            bits=tags.get(ExifTags.Base.BitsPerSample, (16,))[0],
            white_is_zero=tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
        )
        if as_stored:
            return Decoded(pixels, 1, None)
        return Decoded(pixels, _orientation(image), image.info.get("icc_profile"))


@contextmanager
def opened(source: Source) -> Iterator[Picture]:
    """Whatever fails inside the block is raised as `UnreadableImage`."""
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        name = os.fsdecode(getattr(source, "filename", "") or "an image in memory")
    elif isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
    else:
        raise DataError(f"A picture is a path, a PIL image or a NumPy array, not {type(source).__name__}.")
    try:
        with ExitStack() as held:
            if isinstance(source, Image.Image):
                yield Picture(source, None, held)
            else:
                reopen = partial(formats.read_header, held.enter_context(formats.open_regular(name)), name)
                yield Picture(reopen(), reopen, held)
    except Exception as error:  # Pillow and its plugins raise a dozen types on damaged data
        raise UnreadableImage(name, _reason(error)) from error


def _reason(error: Exception) -> str:
    if isinstance(error, limits.Refusal):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    detail = " ".join(str(error).split()) or type(error).__name__
    return f"it is damaged or of an unsupported kind ({detail[:120]})"


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype != np.uint8 or not array.size or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise DataError(
            "A picture as an array must be uint8, from 0 to 255, of shape (height, width) or (height, width, 1, 3 or 4) "
            f"for grey, RGB or RGBA. This one is {array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in _TURNS else 1  # type: ignore[arg-type]
    except Exception:  # damaged EXIF data does not stop a viewer either
        return 1


@contextmanager
def _room_for_huge(image: Image.Image) -> Iterator[None]:
    """One huge picture at a time, so that memory does not grow with the number of threads."""
    with _ONE_HUGE_PICTURE:
        pillows_limit = Image.MAX_IMAGE_PIXELS
        if image.format != "TIFF" or pillows_limit is None:
            yield
            return
        # This decoder alone consults Pillow's process-wide limit as it loads.
        Image.MAX_IMAGE_PIXELS = max(pillows_limit, limits.MAX_PIXELS)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = pillows_limit
