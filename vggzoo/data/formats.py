"""Which files are pictures, and which of Pillow's decoders reads each.

A decoder is called directly, not through `Image.open`. That keeps to our limits rather than Pillow's, registers nothing
in a host program, and never reaches a format that starts another program, as EPS does.
"""

import os
import re
import stat
from pkgutil import resolve_name
from typing import BinaryIO

from PIL.ImageFile import ImageFile

from vggzoo.data.limits import Refusal

_TIFF = "PIL.TiffImagePlugin:TiffImageFile"
_SIGNATURE_LENGTH = 32
_DECODERS = {
    re.compile(signature, re.DOTALL): decoder
    for signature, decoder in {
        rb"\xff\xd8\xff": "PIL.JpegImagePlugin:JpegImageFile",
        rb"\x89PNG": "PIL.PngImagePlugin:PngImageFile",
        rb"II[*+]\0|MM\0[*+]": _TIFF,
        rb"RIFF.{4}WEBP": "PIL.WebPImagePlugin:WebPImageFile",
        rb".{4}ftyp(.{4})*avi[fs]": "PIL.AvifImagePlugin:AvifImageFile",
        rb".{4}ftyp(he[iv][cxms]|m[is]f1)": "pillow_heif:HeifImageFile",
        rb"GIF8[79]a": "PIL.GifImagePlugin:GifImageFile",
        rb"BM.{13}\0\0\0": "PIL.BmpImagePlugin:BmpImageFile",
        rb"P[1-6]\s+(#|\d+\s+\d)": "PIL.PpmImagePlugin:PpmImageFile",
        rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "PIL.Jpeg2KImagePlugin:Jpeg2KImageFile",
    }.items()
}


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(names.split())


_READ = _suffixes("jpg jpeg jpe jfif mpo png apng tif tiff webp avif heic heif hif gif bmp pbm pgm ppm pnm jp2 j2k")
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


def open_regular(path: str) -> BinaryIO:
    """Opening a pipe or a device could wait for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
        raise Refusal("it is not a file")
    return open(path, "rb")  # noqa: PTH123


def read_header(file: BinaryIO, path: str) -> ImageFile:
    """The file's first frame, not yet decoded."""
    file.seek(0)
    start = file.read(_SIGNATURE_LENGTH)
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
    file.seek(0)
    try:
        return resolve_name(decoder)(file)
    except ImportError as error:
        raise Refusal(f"its decoder is missing; pip install {error.name}") from error


def _decoder(start: bytes) -> str | None:
    return next((decoder for signature, decoder in _DECODERS.items() if signature.match(start)), None)


def _suffix(path: str) -> str:
    return path.rpartition(".")[2].lower()
