"""From any of Pillow's 8-bit modes, with an ICC profile or with colour tags (CICP), to the sRGB that a person sees."""

from collections.abc import Mapping
from functools import lru_cache, reduce
from io import BytesIO
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageFilter, ImageStat

_GREY_MODES = ("1", "L", "LA", "La")
_ROUNDING = 2  # levels by which the many published sRGB profiles differ from one another
_FAINT = 40  # levels below white, within which a colour is lost on white
_LEAST_OUTLINE = 0.02  # the share of a faint drawing that must be darker, and solid, for its shape to show
_SOLID = [255 * (alpha >= 224) for alpha in range(256)]  # a soft edge often takes on the black of the clear pixels
_SAMPLED_SIDE = 512

_D65 = 0.3127, 0.3290
_SRGB = (0.64, 0.33), (0.30, 0.60), (0.15, 0.06)
_P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
_BT_2020 = (0.708, 0.292), (0.170, 0.797), (0.131, 0.046)
_PRIMARIES = {9: _BT_2020, 11: _P3, 12: _P3}  # the others in use are sRGB's, or close to them
_LINEAR, _PQ, _HLG = 8, 16, 18  # the other curves in use are shown as sRGB's
_PAPER_WHITE = 203  # cd/m², from ITU-R BT.2408
_KNEE = 0.8  # of paper white. Above it, highlights are compressed to fit.
_KNOTS = 65  # a side of the table: the most that Pillow allows


def to_srgb(image: Image.Image, tags: Mapping[Any, Any]) -> Image.Image:
    """Apply the header's colour tags and fill transparency. To save memory, `image` may be changed and returned."""
    seen, alpha = with_alpha_apart(image, tags)
    if alpha:
        seen.paste("black" if is_lost_on_white(seen, alpha) else "white", mask=ImageChops.invert(alpha))
    return seen


def with_alpha_apart(image: Image.Image, tags: Mapping[Any, Any]) -> tuple[Image.Image, Image.Image | None]:
    """As `to_srgb`, but transparency is not filled."""
    if not image.has_transparency_data:
        return _apply_tags(image, tags), None
    image = _in_mode(image, "LA" if image.mode in _GREY_MODES else "RGBA")
    return _apply_tags(image, tags), image.getchannel("A")


def conversion(image: Image.Image, tags: Mapping[Any, Any]) -> Any:
    """The profile or the code points that the colours are converted from. None if they are sRGB already."""
    if "cicp" in tags:
        primaries, transfer = tags["cicp"]
        return tags["cicp"] if primaries in _PRIMARIES or transfer in (_LINEAR, _PQ, _HLG) else None
    profile = tags.get("icc_profile")
    return profile if profile and _transform(profile, _colour_mode(image)) else None


def _colour_mode(image: Image.Image) -> str:
    return "L" if image.mode in _GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"


def is_lost_on_white(colours: Image.Image, alpha: Image.Image) -> bool:
    size = min(alpha.width, _SAMPLED_SIDE), min(alpha.height, _SAMPLED_SIDE)
    colours, alpha = (image.resize(size, Image.Resampling.NEAREST) for image in (colours, alpha))
    # How far each pixel would be below white, in its darkest channel.
    contrast = ImageChops.multiply(ImageChops.invert(reduce(ImageChops.darker, colours.split())), alpha)
    area, outline = ImageStat.Stat(alpha).sum[0] / 255, sum(contrast.histogram(alpha.point(_SOLID))[_FAINT:])
    return ImageStat.Stat(contrast).sum[0] < _FAINT * area and outline < _LEAST_OUTLINE * area


def _apply_tags(image: Image.Image, tags: Mapping[Any, Any]) -> Image.Image:
    source, mode = conversion(image, tags), _colour_mode(image)
    if source and "cicp" in tags:
        return _in_mode(image, "RGB").filter(_table(*source))
    transform = _transform(source, mode) if source else None
    if transform is None:
        return _in_mode(image, "RGB")
    image = _in_mode(image, mode)
    return transform.apply(image, image if mode == "RGB" else None)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB under any name and, as in a browser, for a profile that is damaged or meant for another mode."""
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = bytes(level for colour in product(range(0, 256, 17), repeat=len(mode)) for level in colour)
    chart = Image.frombytes(mode, (len(colours) // len(mode), 1), colours)
    change = ImageChops.difference(transform.apply(chart), chart.convert("RGB"))
    return transform if max(change.tobytes()) > _ROUNDING else None


@lru_cache(maxsize=4)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """A file may name its colours by the code points of ITU-T H.273, in place of an ICC profile."""
    signal = np.indices((_KNOTS,) * 3)[::-1].reshape(3, -1) / (_KNOTS - 1)  # red changes fastest
    to_xyz = _to_xyz(_PRIMARIES.get(primaries, _SRGB))
    light = np.linalg.solve(_to_xyz(_SRGB), to_xyz) @ _light(signal, transfer, luminance=to_xyz[1])
    if transfer in (_PQ, _HLG):
        excess = np.maximum(light - _KNEE, 0)
        light = np.minimum(light, _KNEE) + excess / (1 + excess / (1 - _KNEE))
    # The table runs on a little below black and above white, so that colours at the gamut's edge interpolate well.
    light = light.clip(-0.01, 2)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * np.abs(light) ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_KNOTS, encoded.T.astype(np.float32).ravel())


def _light(signal: np.ndarray, transfer: int, luminance: np.ndarray) -> np.ndarray:
    """Linear light, in which paper white is 1. PQ and HLG follow ITU-R BT.2100, on a display of 1000 cd/m² for HLG."""
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        return 10000 / _PAPER_WHITE * (np.maximum(128 * root - 107, 0) / (2413 - 2392 * root)) ** (8192 / 1305)
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 / _PAPER_WHITE * (luminance @ scene) ** 0.2 * scene
    if transfer == _LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    x, y = np.transpose([*primaries, _D65])
    xyz = np.stack([x, y, 1 - x - y]) / y
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])
