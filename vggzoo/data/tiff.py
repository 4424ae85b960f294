"""Scientific TIFF, through tifffile: deep samples, extra bands, and channels that are stored as pages."""

import math
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL.ExifTags import Base as Tag

from vggzoo.data import rasters
from vggzoo.data.header import Refusal, check_samples, from_tag
from vggzoo.data.rasters import Raster

_WHITE_IS_ZERO, _GREY, _RGB, _INKS = 0, 1, 2, 5
_PREMULTIPLIED, _ALPHA = 1, 2
_CLASSIC = 42  # not BigTIFF
_GDAL_NO_DATA = 42113
_ORDINARY_COMPRESSIONS = 1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946  # none, fax, LZW, JPEG, Deflate and PackBits
_CHOOSE_BANDS = "save the one or three that matter as a picture of their own"


def may_be_deep(file: BinaryIO) -> bool:
    """By two tags of the first page. Parsing them all, as `raster_of` does, takes over ten times as long."""
    start = rasters.read_bytes(file, 0, 8)
    order = "<" if start.startswith(b"II") else ">"
    with suppress(struct.error, KeyError):
        version, place = struct.unpack(order + "2xHI", start)
        if version == _CLASSIC:
            (count,) = struct.unpack(order + "H", rasters.read_bytes(file, place, 2))
            tags = {tag: rest for tag, *rest in struct.iter_unpack(order + "H2xI4s", file.read(12 * count))}

            def first(tag: int) -> int:
                length, value = tags[tag]
                if length > 2:  # too long to lie in the entry
                    value = rasters.read_bytes(file, struct.unpack(order + "I", value)[0], 2)
                return struct.unpack_from(order + "H", value)[0]

            return not 1 <= first(Tag.BitsPerSample) <= 8 or (Tag.SampleFormat in tags and first(Tag.SampleFormat) != 1)
    return True


def raster_of(file: BinaryIO) -> Raster | None:
    """None for an ordinary picture or scan, which Pillow reads, and for a header that tifffile cannot parse."""
    file.seek(0)
    tifffile = rasters.library("tifffile")
    try:
        tiff = tifffile.TiffFile(file, name="picture.tif", _multifile=False)  # OME can name other files to open
        page = tiff.pages.first
    except Exception:  # Pillow puts up with other faults, and has the last word
        return None
    if page.photometric not in (_WHITE_IS_ZERO, _GREY, _RGB, _INKS) or page.dtype is None or page.dtype.kind == "b":
        return None
    planes = _planes(tiff, page)
    channels = len(planes) * page.samplesperpixel
    is_ordinary = page.dtype == np.uint8 and page.compression in _ORDINARY_COMPRESSIONS
    is_ordinary &= not (tiff.is_bigtiff and tiff.byteorder == ">")  # which Pillow cannot parse
    if is_ordinary and (page.photometric == _INKS or channels == (3 if page.photometric == _RGB else 1)):
        return None
    if page.dtype.kind == "c":
        raise Refusal("its samples are complex numbers; save their magnitudes")
    check_samples(math.prod(page.chunks) * page.dtype.itemsize)  # a tile may be larger than the picture
    turn = from_tag(page.tags.valueof(Tag.Orientation))

    def read() -> np.ndarray:
        # tifffile's full shape is (planar samples, depth, height, width, interleaved samples).
        stored = [np.moveaxis(plane.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2) for plane in planes]
        samples = np.concatenate(stored, axis=2) if len(stored) > 1 else stored[0]
        return turn.array(samples.reshape(*samples.shape[:2], channels))

    def has_more_frames() -> bool:
        return sum(not one.keyframe.subfiletype & rasters.LESSER_PAGE for one in tiff.pages) > len(planes)

    mode = _mode(page, channels)
    return Raster(
        turn.size((page.imagewidth, page.imagelength)),
        page.dtype,
        read,
        channels,
        mode,
        info={"icc_profile": page.tags.valueof(Tag.InterColorProfile)},
        has_more_frames=has_more_frames,
        white=rasters.stated_white(page.dtype, page.bitspersample),
        white_is_zero=page.photometric == _WHITE_IS_ZERO,
        keeps_high_byte=True,
        no_data=_no_data(page),
        # tifffile and GDAL call any fourth band alpha unless they are told not to.
        alpha_is_doubtful=not page.extrasamples or page.is_shaped or page.is_geotiff or "tifffile" in page.software,
    )


def _planes(tiff: Any, page: Any) -> list[Any]:
    """The pages that make up the first picture: one, or one for each channel."""
    _check_depth(page.imagedepth)
    is_array = page.dtype != np.uint8 or page.is_shaped or page.is_imagej or page.is_ome
    if is_array and page.samplesperpixel == 1 and _ends_early(tiff):
        raise OSError("some of its pages are cut off")
    if not tiff.pages.is_multipage or Tag.PageNumber in page.tags or page.is_multipage:
        return [page]  # a document says that its pages are pages
    series = tiff.series[0]
    sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if size > 1}
    _check_depth(sizes.get("Z", 1))
    if page.samplesperpixel > 1:
        return [page]
    if "C" in sizes:
        if sizes["C"] > 3:
            raise Refusal(f"it has {sizes['C']} channels; {_CHOOSE_BANDS}")
        stride = math.prod(series.shape[series.axes.index("C") + 1 : series.axes.index("Y")])
        planes = [series[channel * stride] for channel in range(sizes["C"])]
        if any(plane is None for plane in planes):
            raise Refusal("some of its channels are in other files; save them in one")
        return planes
    if sizes.keys() - set("YXQI"):  # frames in time, say; Q and I are tifffile's names for an axis without one
        return [page]
    stacks = [one for one in tiff.series if (one.keyframe.shape, one.dtype) == (page.shape, page.dtype)]
    count = sum(one.size for one in stacks) // page.size
    if count == 3:
        return [plane for one in stacks for plane in one]
    if is_array:
        _check_depth(count)
    return [page]


def _ends_early(tiff: Any) -> bool:
    """Whether the last page that can be read points to another. tifffile only logs that."""
    return any(rasters.read_bytes(tiff.filehandle, tiff.pages.next_page_offset, tiff.tiff.offsetsize))


def _check_depth(planes: int) -> None:
    if planes > 1:
        raise Refusal(f"it is a stack of {planes} planes; save a projection of it, or each plane as a file")


def _mode(page: Any, channels: int) -> str:
    colours = {_RGB: "RGB", _INKS: "CMYK"}.get(page.photometric, "L")
    extra = channels - len(colours)
    if extra < 0:
        raise ValueError(f"{colours} with {channels} samples a pixel")
    if extra == 0 or colours == "CMYK":
        return colours
    meaning = page.extrasamples[0] if page.extrasamples else _ALPHA if colours == "RGB" else None
    if meaning in (_PREMULTIPLIED, _ALPHA) and (extra == 1 or colours == "RGB"):
        return colours + ("a" if meaning == _PREMULTIPLIED else "A")
    if colours == "L" and channels > 4:
        raise Refusal(f"it has {channels} bands, and does not say which are red, green and blue; {_CHOOSE_BANDS}")
    return "RGBA" if page.extrasamples[2:] == (_ALPHA,) else "RGB"


def _no_data(page: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof(_GDAL_NO_DATA))
    return None
