"""From any of Pillow's modes to the 8-bit sRGB that a person sees."""

from functools import lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import Image, ImageChops, ImageCms

_GREY_MODES = ("1", "L", "LA", "La")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_ROUNDING = 2  # levels by which the many published sRGB profiles differ from one another


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply the profile and lay transparency over white. To save memory, `image` may be changed and returned."""
    if not image.has_transparency_data:
        return _apply_profile(image, profile)
    grey = image.mode in _GREY_MODES
    image = _in_mode(image, "LA" if grey else "RGBA")
    seen = _apply_profile(image, profile)
    seen.paste("white", mask=ImageChops.invert(image.getchannel("A")))
    return seen


def _apply_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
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


def to_eight_bits(image: Image.Image, bits: int = 16, *, white_is_zero: bool = False) -> Image.Image:
    """Scale deep grey samples, which Pillow would clip. It scales deep colour itself."""
    if image.mode not in _DEEP_MODES:
        return image
    samples = np.array(image, dtype=np.float32)
    clear = samples == image.info["transparency"] if "transparency" in image.info else None
    black, white = (0.0, 2.0**bits - 1) if image.mode.startswith("I;16") else _black_and_white(samples)
    if white_is_zero:
        black, white = white, black
    samples *= 255 / (white - black)
    samples -= black * 255 / (white - black)
    np.nan_to_num(samples, copy=False).clip(0, 255, out=samples).round(out=samples)
    if clear is not None:
        samples[clear] = 255
    return Image.fromarray(samples.astype(np.uint8))


def _black_and_white(samples: np.ndarray) -> tuple[float, float]:
    """Floats and signed integers state no range: take a usual one that they fill, or else their own."""
    finite = np.isfinite(samples)
    low, high = float(samples.min(where=finite, initial=np.inf)), float(samples.max(where=finite, initial=-np.inf))
    for dimmest, white in ((1 / 255, 1), (16, 255), (4096, 65535)):
        if low >= 0 and dimmest < high <= white:
            return 0, white
    return (low, high) if high - low > 1e-30 else (0, 1)
