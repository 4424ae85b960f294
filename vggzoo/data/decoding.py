"""Opens a path, a PIL image or an array with the decoder for its format, and turns every failure into one error.

Pillow's decoders are called directly, not through `Image.open`. That keeps to our limits rather than Pillow's,
registers nothing in a host program, and never reaches a format that starts another program, as EPS does.
"""

import os
import re
import stat
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFile

from vggzoo.data import colour, rasters, tiff
from vggzoo.data.header import MAX_PIXELS, UPRIGHT, Orientation, Refusal, check_samples, check_stored, orientation_of
from vggzoo.data.ranges import Extent, Ranges
from vggzoo.data.rasters import Raster, read_bytes
from vggzoo.errors import DataError
from vggzoo.parallel import overriding

Source = str | os.PathLike | Image.Image | np.ndarray

_TIFF = "PIL.TiffImagePlugin:TiffImageFile"
_PNG = "PIL.PngImagePlugin:PngImageFile"
_PNM = "PIL.PpmImagePlugin:PpmImageFile"
_JPEG_2000 = "PIL.Jpeg2KImagePlugin:Jpeg2KImageFile"
_SIGNATURE_LENGTH = 32
_PNG_DEPTH = slice(24, 25)
_DECODERS = {
    re.compile(signature, re.DOTALL): decoder
    for signature, decoder in {
        rb"\xff\xd8\xff": "PIL.JpegImagePlugin:JpegImageFile",
        rb"\x89PNG": _PNG,
        rb"II[*+]\0|MM\0[*+]": _TIFF,
        rb"RIFF.{4}WEBP": "PIL.WebPImagePlugin:WebPImageFile",
        rb".{4}ftyp(.{4})*avi[fs]": "PIL.AvifImagePlugin:AvifImageFile",
        rb".{4}ftyp(he[iv][cxms]|m[is]f1)": "pillow_heif:HeifImageFile",
        rb"GIF8[79]a": "PIL.GifImagePlugin:GifImageFile",
        rb"BM.{13}\0\0\0": "PIL.BmpImagePlugin:BmpImageFile",
        rb"P[1-6]\s+(#|\d+\s+\d)": _PNM,
        rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": _JPEG_2000,
    }.items()
}

_HUGE_PIXELS = 64_000_000
_HUGE_BYTES = 4 * _HUGE_PIXELS
_ONE_HUGE_PICTURE = threading.RLock()
_ONE_CALLERS_IMAGE = threading.Lock()


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(names.split())


_NEVER_DEEP = _suffixes("jpg jpeg jpe jfif mpo webp avif heic heif hif gif bmp pbm")  # once their decoders are done
_READ = _NEVER_DEEP | _suffixes("png apng tif tiff pgm ppm pnm jp2 j2k")
_CAMERA_RAW = _suffixes("3fr arw cr2 cr3 crw dng erf iiq kdc mrw nef nrw orf pef raf raw rw2 sr2 srf srw x3f")
_NOT_READ = _suffixes("bpg dcm dds dicom emf eps exr fits hdr ico jxl jxr pcx psb psd qoi svg tga wmf xcf")
_VIDEO_THUMBNAIL = "thm"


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


class Unfilled(NamedTuple):
    """A picture that is upright and in sRGB, and not yet laid over a ground."""

    colours: Image.Image
    clear: Image.Image | None
    """The inverse of its alpha. None if it is opaque throughout."""
    conversion: object
    turn: Orientation


class Picture:
    """A source whose size is known and within the limits, and whose pixels are not yet decoded."""

    def __init__(self, open_header: Callable[[], Image.Image | Raster], held: ExitStack, *, borrowed: bool) -> None:
        self._open_header, self._held, self._borrowed = open_header, held, borrowed
        header = open_header()
        check_stored(header.size)
        self.size = header.size
        self.is_reducible = False
        self.unstated_kind: str | None = None
        """The kind of its samples, if they are deep and the file does not state their range."""
        if isinstance(header, Raster):
            check_samples(header.nbytes)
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
        return self._raster().extent()

    def bulk(self) -> Extent:
        """Of a picture that has an `unstated_kind`."""
        return self._raster().bulk()

    def _raster(self) -> Raster:
        stored = self._take_header()
        assert isinstance(stored, Raster)
        self._make_room(stored)
        return stored

    def has_more_frames(self) -> bool:
        header = self._take_header()
        return header.has_more_frames() if isinstance(header, Raster) else rasters.has_more_frames(header)

    def unfilled(self, ranges: Ranges, check: rasters.Check) -> Unfilled:
        stored = self._take_header()
        self._make_room(stored)
        image = stored.eight_bits(ranges, check) if isinstance(stored, Raster) else self._pixels(stored, 1)
        conversion, turn = colour.conversion(image, stored.info), _orientation(stored)
        image, alpha = colour.with_alpha_apart(image, stored.info)
        image.info = {}
        clear = turn.image(ImageChops.invert(alpha)) if alpha else None
        return Unfilled(turn.image(image), clear if clear and clear.getbbox() else None, conversion, turn)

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
            self._held.enter_context(_ONE_HUGE_PICTURE)  # so that memory does not grow with the number of threads
            self._held.enter_context(_our_limit())

    def _pixels(self, stored: Image.Image, reduction: int) -> Image.Image:
        """An image of our own."""
        if self._borrowed:
            return _copy(stored)
        if reduction > 1:
            stored.draft(None, (self.size[0] // reduction, self.size[1] // reduction))
        stored.load()
        return stored._new(stored.im)  # the same pixels without a copy, and free of the file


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
                file = held.enter_context(open_regular(name))
                yield Picture(lambda: _read_header(file, name), held, borrowed=False)
    except Exception as error:  # Pillow and its plugins raise a dozen types on damaged data
        raise UnreadableImage(name, _reason(error)) from error


def is_picture(path: str) -> bool:
    """By its extension or else its first bytes. A kind that we cannot read counts, so that it is reported, not lost."""
    suffix = _suffix(path)
    if suffix in _READ or is_unsupported(path):
        return True
    if suffix == _VIDEO_THUMBNAIL:
        return False
    try:
        with open_regular(path) as file:
            return _decoder(file.read(_SIGNATURE_LENGTH)) is not None
    except (FileNotFoundError, PermissionError):  # such as a link to a class's folder on a drive that is not there
        return not os.path.splitext(path)[1]  # noqa: PTH122
    except (OSError, Refusal):
        return False


def is_unsupported(path: str) -> bool:
    """Whether its extension is that of a kind of picture that we cannot read."""
    return _suffix(path) in _CAMERA_RAW or _suffix(path) in _NOT_READ


def may_be_deep(source: Source) -> bool:
    """By a file's extension or else its first bytes, which rules out most 8-bit files at little cost."""
    if isinstance(source, Image.Image):
        return source.mode in rasters.DEEP_MODES
    if not isinstance(source, str | os.PathLike) or _suffix(path := os.fsdecode(source)) in _NEVER_DEEP:
        return False
    try:
        with open_regular(path) as file:
            start = file.read(_SIGNATURE_LENGTH)
            decoder = _decoder(start)
            if decoder == _TIFF:
                return tiff.may_be_deep(file)
    except (OSError, ValueError, Refusal):
        return False
    return start[_PNG_DEPTH] == b"\x10" if decoder == _PNG else decoder in (_PNM, _JPEG_2000)


def open_regular(path: str) -> BinaryIO:
    """Opening a pipe or a device could wait for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
        raise Refusal("it is not a file")
    return open(path, "rb")  # noqa: PTH123


def _read_header(file: BinaryIO, path: str) -> Image.Image | Raster:
    """The file's first frame, not yet decoded."""
    start = read_bytes(file, 0, _SIGNATURE_LENGTH)
    decoder, suffix = _decoder(start), _suffix(path)
    if not start:
        raise Refusal("the file is empty")
    # Most RAW files are TIFF files whose first page is a thumbnail.
    if suffix in _CAMERA_RAW and decoder in (None, _TIFF):
        raise Refusal("camera RAW is not supported; export it as JPEG or TIFF")
    if decoder is None and suffix in _NOT_READ:
        raise Refusal(f"{suffix.upper()} is not supported; export it as PNG or JPEG")
    if decoder is None:
        raise Refusal("it is not a picture in a supported format")
    try:
        if decoder == _TIFF and (raster := tiff.raster_of(file)):
            return raster
        file.seek(0)
        with _our_limit():
            header = resolve_name(decoder)(file)
    except ImportError as error:
        raise Refusal(f"its decoder is missing; pip install {error.name}") from error
    header.info |= _unread_tags(header, file)
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        _insist_on_whole(header, file)
    return rasters.of_file(header, file) or header


def _unread_tags(header: Any, file: BinaryIO) -> dict[str, Any]:
    """What Pillow passes over: "cicp", the codes of the primaries and the curve where they apply, and PNG's "sbit"."""
    tags: dict[str, Any] = {}
    if header.format == "PNG":
        place = 8
        while place < header.tile[0].offset:
            length, name, content = struct.unpack(">I4s2s", read_bytes(file, place, 10))
            if name in (b"cICP", b"sBIT"):
                tags[name.decode().lower()] = tuple(content)
            place += length + 12
    elif header.format in ("AVIF", "HEIF") and not header.info.get("icc_profile"):
        # The first is the main picture's. A later one may belong to a gain map.
        box = re.search(rb"(?s)colrnclx(.{4})", read_bytes(file, 0, rasters.HEADER_BYTES))
        tags = {"cicp": struct.unpack(">HH", box[1])} if box else {}
    return tags


def _insist_on_whole(header: Any, file: BinaryIO) -> None:
    """A host program has told Pillow to pad truncated files. Its setting stays, and does not hold for this file."""
    decoder, header = type(header), weakref.proxy(header)  # a cycle would keep its pixels until a collection
    read = partial(decoder.load_read, header) if header.format == "PNG" else file.read

    def read_or_fail(count: int) -> bytes:
        with suppress(IndexError, struct.error):
            if data := read(count):
                return data
        raise OSError("image file is truncated")

    def check_and_load() -> Any:
        """These two decoders read the file for themselves, so it is first decoded where a failure shows."""
        del header.load
        if header.format == "HEIF":
            rasters.library("pillow_heif").open_heif(read_bytes(file)).to_pillow()
        else:
            rasters.library("imagecodecs").jpeg2k_decode(read_bytes(file))
        return header.load()

    if header.format in ("HEIF", "JPEG2000"):
        header.load = check_and_load
    elif header.format not in ("AVIF", "WEBP"):  # whose libraries fail in any case
        header.load_read = read_or_fail


def _decoder(start: bytes) -> str | None:
    return next((decoder for signature, decoder in _DECODERS.items() if signature.match(start)), None)


def _suffix(path: str) -> str:
    return path.rpartition(".")[2].lower()


def _copy(image: Image.Image) -> Image.Image:
    with _ONE_CALLERS_IMAGE:  # a caller may hand one unloaded image to several threads
        return image.copy()


def _orientation(stored: Image.Image | Raster) -> Orientation:
    return stored.orientation() if isinstance(stored, Raster) else orientation_of(stored)


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy"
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


def _our_limit() -> Any:
    """Some decoders consult Pillow's process-wide limit, which is lower."""
    return overriding(Image, "MAX_IMAGE_PIXELS", lambda limit: limit and max(limit, MAX_PIXELS))
