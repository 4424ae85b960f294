"""Which files are pictures, and which decoder reads each.

Pillow's are called directly, not through `Image.open`. That keeps to our limits rather than Pillow's, registers nothing
in a host program, and never reaches a format that starts another program, as EPS does.
"""

import os
import re
import stat
import struct
import weakref
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, BinaryIO

from PIL import Image, ImageFile

from vggzoo.data import rasters, tiff
from vggzoo.data.limits import Refusal
from vggzoo.data.rasters import Raster, read_bytes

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


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(names.split())


_NEVER_DEEP = _suffixes("jpg jpeg jpe jfif mpo webp avif heic heif hif gif bmp pbm")  # once their decoders are done
_READ = _NEVER_DEEP | _suffixes("png apng tif tiff pgm ppm pnm jp2 j2k")
_CAMERA_RAW = _suffixes("3fr arw cr2 cr3 crw dng erf iiq kdc mrw nef nrw orf pef raf raw rw2 sr2 srf srw x3f")
_NOT_READ = _suffixes("bpg dcm dds dicom emf eps exr fits hdr ico jxl jxr pcx psb psd qoi svg tga wmf xcf")
_VIDEO_THUMBNAIL = "thm"


def is_picture(path: str) -> bool:
    """By its extension or else its first bytes. A kind that we cannot read counts, so that it is reported, not lost."""
    suffix = _suffix(path)
    if suffix in _READ or suffix in _CAMERA_RAW or suffix in _NOT_READ:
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


def may_be_deep(path: str) -> bool:
    """By its extension or else its first bytes, which rules out most 8-bit files at little cost."""
    if _suffix(path) in _NEVER_DEEP:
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


def read_header(file: BinaryIO, path: str) -> Image.Image | Raster:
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
