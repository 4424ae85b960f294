"""How large a picture may be. Each bound is checked on the header, before any pixel is decoded."""

MAX_PIXELS = 250_000_000
MAX_SAMPLE_BYTES = 8 * MAX_PIXELS  # holds 16-bit RGBA at the largest size
MAX_ASPECT_RATIO = 50
MAX_RESCALED_PIXELS = 12_000_000  # holds a 20:1 panorama at the paper's largest short side, 768


class Refusal(Exception):
    """Why a picture cannot be used, from code that does not know the picture's name."""


def check_stored(size: tuple[int, int]) -> None:
    width, height = size
    if min(size) < 1:
        raise Refusal("it has no pixels")
    if width * height > MAX_PIXELS:
        raise Refusal(f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy")
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise Refusal(f"{width}×{height} is over the limit of {MAX_ASPECT_RATIO}:1 for its sides; cut it into parts")


def check_samples(nbytes: int) -> None:
    if nbytes > MAX_SAMPLE_BYTES:
        raise Refusal(
            f"its samples take {nbytes / 10**9:.1f} GB, over the limit of {MAX_SAMPLE_BYTES // 10**9} GB; "
            "save a smaller copy"
        )


def check_rescaled(size: tuple[int, int]) -> None:
    width, height = size
    if width * height > MAX_RESCALED_PIXELS:
        raise Refusal(
            f"rescaled to {width}×{height} it is over the limit of {MAX_RESCALED_PIXELS // 10**6} megapixels; "
            "choose a smaller scale, or cut it into parts"
        )
