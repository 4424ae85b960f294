"""A path, a PIL image or an array, opened within the limits, with every failure turned into one error."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image

from vggzoo.data import colour, formats, limits, rasters
from vggzoo.data.orientation import UPRIGHT, Orientation, orientation_of
from vggzoo.data.ranges import Extent, Ranges
from vggzoo.data.rasters import Raster
from vggzoo.errors import DataError

Source = str | os.PathLike | Image.Image | np.ndarray

_HUGE_PIXELS = 64_000_000
_HUGE_BYTES = 4 * _HUGE_PIXELS
_ONE_HUGE_PICTURE = threading.RLock()
_ONE_CALLERS_IMAGE = threading.Lock()


class UnreadableImage(DataError):
    """A picture that is missing, damaged, of an unsupported kind or over a limit."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)  # both, so that it can be sent back from a loader's process
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


class Decoded(NamedTuple):
    image: Image.Image
    """8-bit RGB with no metadata, so that reading it again changes nothing."""
    size: tuple[int, int]
    """What its size would be, had the decoder not reduced it."""
    box: tuple[float, float, float, float]
    """The part that is the picture: a decoder that reduces it rounds the size up."""


class Picture:
    """A source whose size is known and within the limits, and whose pixels are not yet decoded."""

    def __init__(self, open_header: Callable[[], Image.Image | Raster], held: ExitStack, *, borrowed: bool) -> None:
        self._open_header, self._held, self._borrowed = open_header, held, borrowed
        header = open_header()
        limits.check_stored(header.size)
        self.size = header.size
        self.is_reducible = False
        self.unstated_kind: str | None = None
        """The kind of its samples, if they are deep and the file does not state their range."""
        if isinstance(header, Raster):
            limits.check_samples(header.nbytes)
            self.unstated_kind = None if header.white else header.kind
        else:
            self.is_reducible = not borrowed and header.format == "JPEG" and header.mode in ("RGB", "L")
        self._unused: Image.Image | Raster | None = header

    def _take_header(self) -> Image.Image | Raster:
        """A header serves for one decoding. It is not kept, since it comes to hold the pixels."""
        header, self._unused = self._unused or self._open_header(), None
        return header

    def orientation(self) -> Orientation:
        header = self._take_header()
        # Pillow's own size for a TIFF is already upright.
        return UPRIGHT if isinstance(header, Image.Image) and header.format == "TIFF" else _orientation(header)

    def extent(self) -> Extent:
        """Of a picture that has an `unstated_kind`."""
        stored = self._take_header()
        assert isinstance(stored, Raster)
        self._make_room(stored)
        return stored.extent()

    def decode(self, *, as_stored: bool, ranges: Ranges | None, reduction: int = 1) -> Decoded:
        """`reduction` is 1 or, where the picture is reducible, 2, 4 or 8."""
        stored = self._take_header()
        self._make_room(stored, reduction)
        image = stored.eight_bits(ranges or {}) if isinstance(stored, Raster) else self._pixels(stored, reduction)
        size = self.size if reduction > 1 else image.size
        turn = UPRIGHT if as_stored else _orientation(stored)
        box = turn.box((0, 0, size[0] / reduction, size[1] / reduction), image.size)
        image = turn.image(colour.to_srgb(image, {} if as_stored else stored.info))
        image.info = {}
        return Decoded(image, turn.size(size), box)

    def _make_room(self, stored: Image.Image | Raster, reduction: int = 1) -> None:
        pixels = self.size[0] * self.size[1] // reduction**2
        if pixels > _HUGE_PIXELS or (isinstance(stored, Raster) and stored.nbytes > _HUGE_BYTES):
            self._held.enter_context(_room_for_huge(stored))

    def _pixels(self, stored: Image.Image, reduction: int) -> Image.Image:
        """An image of our own."""
        if self._borrowed:
            return _copy(stored)
        if reduction > 1:
            stored.draft(None, (self.size[0] // reduction, self.size[1] // reduction))
        stored.load()
        return stored._new(stored.im)  # the same pixels without a copy, and free of the file


def _copy(image: Image.Image) -> Image.Image:
    with _ONE_CALLERS_IMAGE:  # a caller may hand one unloaded image to several threads
        return image.copy()


def _orientation(stored: Image.Image | Raster) -> Orientation:
    return stored.orientation() if isinstance(stored, Raster) else orientation_of(stored)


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
                yield Picture(lambda: rasters.of_image(source, lambda: _copy(source)) or source, held, borrowed=True)
            else:
                file = held.enter_context(formats.open_regular(name))
                yield Picture(lambda: formats.read_header(file, name), held, borrowed=False)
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
            "A picture as an array must be uint8, from 0 to 255, of shape (height, width) or (height, width, channels) "
            f"with 1, 3 or 4 channels: grey, RGB or RGBA. This one is {array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array)


@contextmanager
def _room_for_huge(stored: Image.Image | Raster) -> Iterator[None]:
    """One huge picture at a time, so that memory does not grow with the number of threads."""
    with _ONE_HUGE_PICTURE:
        pillows_limit = Image.MAX_IMAGE_PIXELS
        if isinstance(stored, Raster) or stored.format != "TIFF" or pillows_limit is None:
            yield
            return
        # This decoder alone consults Pillow's process-wide limit as it loads.
        Image.MAX_IMAGE_PIXELS = max(pillows_limit, limits.MAX_PIXELS)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = pillows_limit
