"""From any of Pillow's 8-bit modes to the 8-bit sRGB that a person sees."""

from collections.abc import Mapping
from functools import lru_cache, reduce
from io import BytesIO
from itertools import product
from typing import Any

from PIL import Image, ImageChops, ImageCms, ImageStat

from vggzoo.data import cicp

_GREY_MODES = ("1", "L", "LA", "La")
_ROUNDING = 2  # levels by which the many published sRGB profiles differ from one another
_FAINT = 40  # levels below white, within which a colour is lost on white
_LEAST_OUTLINE = 0.02  # the share of a faint drawing that must be darker, and solid, for its shape to show
_SOLID = [255 * (alpha >= 224) for alpha in range(256)]  # a soft edge often takes on the black of the clear pixels
_SAMPLED_SIDE = 512


def to_srgb(image: Image.Image, tags: Mapping[Any, Any]) -> Image.Image:
    """Apply the header's colour tags and fill transparency. To save memory, `image` may be changed and returned."""
    if not image.has_transparency_data:
        return _apply_tags(image, tags)
    grey = image.mode in _GREY_MODES
    image = _in_mode(image, "LA" if grey else "RGBA")
    seen, alpha = _apply_tags(image, tags), image.getchannel("A")
    seen.paste("black" if _is_lost_on_white(seen, alpha) else "white", mask=ImageChops.invert(alpha))
    return seen


def _is_lost_on_white(colours: Image.Image, alpha: Image.Image) -> bool:
    size = min(alpha.width, _SAMPLED_SIDE), min(alpha.height, _SAMPLED_SIDE)
    colours, alpha = (image.resize(size, Image.Resampling.NEAREST) for image in (colours, alpha))
    # How far each pixel would be below white, in its darkest channel.
    contrast = ImageChops.multiply(ImageChops.invert(reduce(ImageChops.darker, colours.split())), alpha)
    area, outline = ImageStat.Stat(alpha).sum[0] / 255, sum(contrast.histogram(alpha.point(_SOLID))[_FAINT:])
    return ImageStat.Stat(contrast).sum[0] < _FAINT * area and outline < _LEAST_OUTLINE * area


def _apply_tags(image: Image.Image, tags: Mapping[Any, Any]) -> Image.Image:
    if "cicp" in tags:
        return cicp.to_srgb(_in_mode(image, "RGB"), *tags["cicp"])
    profile = tags.get("icc_profile")
    mode = "L" if image.mode in _GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
    transform = _transform(profile, mode) if profile else None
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
