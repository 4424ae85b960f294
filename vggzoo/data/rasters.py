"""Pictures as arrays of samples, for those that Pillow would clip, cut to 8 bits or not read at all."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageSequence

from vggzoo.data import ranges
from vggzoo.data.header import UPRIGHT, Orientation, orientation_of
from vggzoo.data.ranges import Extent, Ranges

DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
HEADER_BYTES = 1 << 16
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_BULK_SAMPLES = 256  # each way, at least
LESSER_PAGE = 0b101
"""The bits of a TIFF page's subfile type that mark a reduced copy or a mask."""

Check = Callable[[np.ndarray, float, float], None]
"""Is shown a picture's samples, and the values of black and white."""


@dataclass
class Raster:
    """What a header says of its samples. They are not decoded until `read` is called."""

    size: tuple[int, int]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    """Gives (height, width, channels)."""
    channels: int = 1
    """How many are decoded."""
    mode: str | None = None
    """What the first channels mean, in Pillow's terms. By default grey or RGB, each with alpha or without."""
    info: dict[Any, Any] = field(default_factory=dict)
    orientation: Callable[[], Orientation] = lambda: UPRIGHT
    has_more_frames: Callable[[], bool] = lambda: False
    white: int | None = None
    """Where the file states it."""
    significant_bits: int | None = None
    white_is_zero: bool = False
    no_data: float | None = None
    alpha_is_doubtful: bool = False
    keeps_high_byte: bool = False
    """Of colour in the full range, as Pillow does in this format, so that a caller's PIL image equals its file."""

    def __post_init__(self) -> None:
        # A profile or a colour tag says what each value of the whole range looks like, and so do inks.
        is_calibrated = self.info.get("icc_profile") or self.info.get("cicp") or self.mode == "CMYK"
        if self.white is None and (self.dtype.name == "uint8" or (self.dtype.name == "uint16" and is_calibrated)):
            self.white = np.iinfo(self.dtype).max

    @property
    def kind(self) -> str:
        return "uint8" if self.dtype.name == "uint8" else ranges.STATED if self.white else ranges.kind_of(self.dtype)

    @property
    def nbytes(self) -> int:
        return self.size[0] * self.size[1] * self.channels * self.dtype.itemsize

    def extent(self) -> Extent:
        return self._extent(self._split()[0])

    def bulk(self) -> Extent:
        """Where all but the darkest and the brightest hundredth of the samples lie, apart from zeros."""
        colours = self._split()[0]
        step = max(1, min(self.size) // _BULK_SAMPLES)
        some = colours[::step, ::step].astype(float)
        some = some[np.isfinite(some) & (some != 0)]
        return tuple(np.quantile(some, (0.01, 0.99)).tolist()) if some.size else (0, 0)

    def eight_bits(self, known: Ranges, check: Check | None = None) -> Image.Image:
        colours, alpha, mode = self._split()
        black, white = self._range(colours, known)
        if check:
            check(colours, black, white)
        is_full = (black, white) == ranges.FULL and self.dtype.name == "uint16" and not self.white_is_zero
        high_byte = self.keeps_high_byte and is_full and mode != "L"
        pixels = np.zeros((*colours.shape[:2], Image.getmodebands(mode)), np.uint8)
        ends = (white, black) if self.white_is_zero else (black, white)
        _scale(colours, *ends, out=pixels[..., : colours.shape[2]], high_byte=high_byte)
        if alpha is not None:
            _scale(alpha, 0, self._opaque(alpha), out=pixels[..., -1:], high_byte=high_byte)
        del colours, alpha
        return Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.data)

    def _range(self, colours: np.ndarray, known: Ranges) -> tuple[float, float]:
        if ranges.UNIT in known and self.kind == ranges.FLOAT and ranges.is_unit(self._extent(colours), self.kind):
            return known[ranges.UNIT]
        if self.kind in known and (ranges.STATED in known or not ranges.is_misfit(colours, known[self.kind])):
            return known[self.kind]
        return (0, self.white) if self.white else ranges.range_for(self._extent(colours), self.kind)

    def _split(self) -> tuple[np.ndarray, np.ndarray | None, str]:
        """The colours, the alpha and their mode."""
        samples = self.read()
        mode = self.mode or _MODES[samples.shape[2]]
        samples = samples[..., : Image.getmodebands(mode)]
        if mode == "L" and "transparency" in self.info:
            return samples, (samples != self.info["transparency"]) * np.uint8(255), "LA"
        if mode[-1] not in "Aa":
            return samples, None, mode
        colours, alpha = samples[..., :-1], samples[..., -1:]
        # A band of measurements, such as near infrared, is seldom at the top of its range. True alpha mostly is.
        if self.alpha_is_doubtful and 2 * np.count_nonzero(alpha == self._opaque(alpha)) <= np.count_nonzero(alpha):
            return colours, None, mode[:-1]
        return colours, alpha, mode

    def _opaque(self, alpha: np.ndarray) -> float:
        top = float(np.nanmax(alpha))
        if alpha.dtype.kind == "f":
            return next((white for white in ranges.WHITES if top <= white), top)
        is_narrow = alpha.dtype.name != "uint8" and top in ranges.WHITES[1:]
        return top if is_narrow else min(self.white or np.inf, np.iinfo(alpha.dtype).max)

    def _extent(self, colours: np.ndarray) -> Extent:
        low, high = ranges.extent_of(colours, self.no_data)
        # PNG wants fewer significant bits widened to 16, and not every writer does so.
        return ranges.FULL if self.significant_bits and high >= 2**self.significant_bits else (low, high)


@cache
def library(name: str) -> ModuleType:
    """Imported when first needed. Its remarks on odd files reach only a program that has set up logging."""
    logging.getLogger(name).addHandler(logging.NullHandler())
    return import_module(name)


def of_image(image: Image.Image, load: Callable[[], Image.Image]) -> Raster | None:
    """For Pillow's own deep modes, which are all grey."""
    if image.mode not in DEEP_MODES:
        return None
    dtype = np.dtype(
        np.uint16 if image.format == "PPM" and image.mode == "I" else ImageMode.getmode(image.mode).typestr
    )
    tags = getattr(image, "tag_v2", {})
    return _with_header(
        image,
        dtype,
        lambda: np.asarray(load()).astype(dtype, copy=False),
        white=stated_white(dtype, tags.get(ExifTags.Base.BitsPerSample, (None,))[0]),
        white_is_zero=tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
    )


def of_file(header: Image.Image, file: BinaryIO) -> Raster | None:
    """For a PNG, JPEG 2000 or PNM file, if it is deep."""
    reader = {"PNG": _png, "JPEG2000": _jpeg_2000, "PPM": _pnm}.get(header.format or "")
    return (reader and reader(header, file)) or of_image(header, lambda: header)


def has_more_frames(header: Image.Image) -> bool:
    """It may leave `header` at another page."""
    if header.format != "TIFF":
        return getattr(header, "n_frames", 1) > 1
    pages: Any = ImageSequence.Iterator(header)
    return sum(not page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & LESSER_PAGE for page in pages) > 1


def stated_white(dtype: np.dtype, bits: int | None) -> int | None:
    """Unsigned samples that are narrower than their type state their range."""
    return 2**bits - 1 if bits and dtype.kind == "u" and bits < 8 * dtype.itemsize else None


def read_bytes(file: BinaryIO, start: int = 0, count: int = -1) -> bytes:
    file.seek(start)
    return file.read(count)


def _scale(samples: np.ndarray, black: float, white: float, *, out: np.ndarray, high_byte: bool) -> None:
    for rows in ranges.blocks(samples):
        if high_byte and white == ranges.FULL[1]:
            out[rows] = samples[rows] >> 8
            continue
        values = ranges.as_floats(samples[rows])
        with np.errstate(all="ignore"):  # fill values overflow
            values -= black
            values *= 255 / (white - black)
        out[rows] = np.fmin(np.fmax(values, 0, out=values), 255, out=values).round(out=values)  # NaN is black


def _with_header(header: Image.Image, dtype: np.dtype, read: Callable[[], np.ndarray], **facts: Any) -> Raster:
    return Raster(
        header.size,
        dtype,
        lambda: np.atleast_3d(read()),
        len(header.getbands()),
        info=header.info,
        orientation=lambda: UPRIGHT if header.format == "TIFF" else orientation_of(header),  # Pillow turns a TIFF
        has_more_frames=lambda: has_more_frames(header),
        **facts,
    )


def _png(header: Any, file: BinaryIO) -> Raster | None:
    if ";16" not in header.tile[0].args:
        return None

    def read() -> np.ndarray:
        return np.asarray(header) if header.mode == "I;16" else library("imagecodecs").png_decode(read_bytes(file))

    bits = header.info.get("sbit", (16,))[0]
    return _with_header(header, np.dtype(np.uint16), read, significant_bits=bits, keeps_high_byte=True)


def _jpeg_2000(header: Any, file: BinaryIO) -> Raster | None:
    # The depth of the first component, in the `ihdr` box or else in a bare code stream's SIZ segment.
    depth = re.search(rb"(?s)(?:ihdr.{10}|\xff\x4f\xff\x51.{38})(.)", read_bytes(file, 0, HEADER_BYTES))
    is_signed, bits = divmod(depth[1][0] + 1, 128) if depth else (0, 0)
    if not 8 < bits <= 16 or header.mode not in ("I;16", *_MODES.values()):
        return None
    dtype = np.dtype(np.int16 if is_signed else np.uint16)
    return _with_header(
        header,
        dtype,
        lambda: library("imagecodecs").jpeg2k_decode(read_bytes(file), planar=False),
        white=stated_white(dtype, bits),
    )


def _pnm(header: Any, file: BinaryIO) -> Raster | None:
    decoder, _, start, arguments = header.tile[0]
    white = 65535 if arguments == "I;16B" else arguments[-1] if isinstance(arguments, tuple) else 255
    if white <= 255:
        return None

    def read() -> np.ndarray:
        count = header.width * header.height * len(header.getbands())
        if decoder == "ppm_plain":
            samples = np.fromstring(re.sub(rb"#.*", b"", read_bytes(file, start)), np.uint16, sep=" ")[:count]
        else:
            samples = np.frombuffer(read_bytes(file, start, 2 * count), ">u2")
        if samples.size < count:
            raise OSError("image file is truncated")
        return samples.reshape(header.height, header.width, -1)

    return _with_header(header, np.dtype(np.uint16), read, white=None if white == 65535 else white)
