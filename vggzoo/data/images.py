"""The one picture reader: 8-bit RGB, as a person sees it. Every function is safe to call from several threads."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from threading import Lock

import numpy as np
from PIL import Image

from vggzoo.data import drafts, formats, limits
from vggzoo.data.decoding import Decoded, Source, UnreadableImage, opened
from vggzoo.data.orientation import Orientation
from vggzoo.data.ranges import FULL, UINT16, UNIT, Extent, Ranges, fixed_ranges, is_unit, range_for, ranges_for, union
from vggzoo.data.rasters import DEEP_MODES
from vggzoo.errors import SettingError
from vggzoo.machine import thread_count

__all__ = [
    "DECODING_RULES",
    "Ranges",
    "Source",
    "UnreadableImage",
    "find_ranges",
    "fixed_ranges",
    "read_image",
    "read_scaled",
    "scaled_size",
    "size_as_read",
    "stored_form",
    "upright_size",
]

DECODING_RULES = 3
"""Caches key on this. Raise it whenever a full decode of the same file would give other pixels."""

_QUEUED = 256
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}


def read_image(source: Source, *, as_stored: bool = False, ranges: Ranges | None = None) -> Image.Image:
    """A new RGB image. `as_stored` ignores EXIF rotation and colour profiles, as benchmarks' published figures do.

    `ranges` says which deep samples are black and white. A kind that it lacks takes the picture's own range.
    """
    with opened(source) as picture:
        return picture.decode(as_stored=as_stored, ranges=ranges).image


def find_ranges(sources: Sequence[Source]) -> dict[str, tuple[float, float]]:
    """One range for each kind of deep sample among the pictures, whatever their order. Unreadable ones are skipped.

    Every deep picture is decoded, since a sample could miss the brightest, until the range can grow no more.
    """
    extents: dict[str, Extent] = {}
    lock = Lock()

    def measure(source: Source) -> None:
        with suppress(UnreadableImage), opened(source) as picture:
            kind = picture.unstated_kind
            if kind is None or (kind == UINT16 and kind in extents and range_for(extents[kind], kind) == FULL):
                return
            extent = picture.extent()
            with lock:
                for key in (kind, UNIT) if is_unit(extent, kind) else (kind,):
                    extents[key] = union([extent, extents.get(key, extent)])

    candidates = [source for source in sources if _may_be_deep(source)]
    with ThreadPoolExecutor(thread_count()) as pool:  # which starts no thread until it has work
        for start in range(0, len(candidates), _QUEUED):
            list(pool.map(measure, candidates[start : start + _QUEUED]))
    return ranges_for(extents)


def _may_be_deep(source: Source) -> bool:
    if isinstance(source, Image.Image):
        return source.mode in DEEP_MODES
    return isinstance(source, str | os.PathLike) and formats.may_be_deep(os.fsdecode(source))


def upright_size(source: Source) -> tuple[int, int]:
    """The width and height of `read_image(source)`, from the header where the format allows."""
    size, orientation = stored_form(source)
    return orientation.size(size)


def size_as_read(source: Source, as_stored: bool) -> tuple[int, int]:
    return stored_form(source)[0] if as_stored else upright_size(source)


def stored_form(source: Source) -> tuple[tuple[int, int], Orientation]:
    """The width and height of `read_image(source, as_stored=True)`, and the turn that sets it upright."""
    with opened(source) as picture:
        return picture.size, picture.orientation()


def scaled_size(size: tuple[int, int], short_side: int) -> tuple[int, int]:
    """The width and height at which the short side is `short_side`, the long side rounded."""
    width, height = size
    return round(width * short_side / min(size)), round(height * short_side / min(size))


def read_scaled(
    source: Source,
    short_sides: Sequence[int],
    interpolation: str = "bilinear",
    *,
    as_stored: bool = False,
    draft: bool = False,
    ranges: Ranges | None = None,
) -> list[np.ndarray]:
    """The picture resized with antialiasing to each short side, as uint8 (height, width, 3).

    `draft` allows a large JPEG to be decoded at a fraction of its size, where that is faithful to it. Either way, no
    result depends on the other short sides.
    """
    check_scales(short_sides, interpolation)
    resampling = _FILTERS[interpolation]
    with opened(source) as picture:
        for side in short_sides:
            limits.check_rescaled(scaled_size(picture.size, side))
        reductions = {side: drafts.reduction_for(picture, side) if draft else 1 for side in short_sides}
        decode = partial(picture.decode, as_stored=as_stored, ranges=ranges)
        scaled: dict[int, Image.Image] = {}
        for reduction in drafts.REDUCTIONS:  # the full decode comes last, and takes what the drafts have left
            if sides := [side for side in reductions if side not in scaled and reduction in (reductions[side], 1)]:
                scaled |= _resized(decode(reduction=reduction), sides, resampling)
        return [np.array(scaled[side]) for side in short_sides]


def _resized(decoded: Decoded, short_sides: list[int], resampling: Image.Resampling) -> dict[int, Image.Image]:
    """Without the sides at which a draft will not do."""
    image, size, box = decoded
    scaled = {side: image.resize(scaled_size(size, side), resampling, box) for side in short_sides}
    return {side: one for side, one in scaled.items() if image.size == size or drafts.is_faithful(decoded, one)}


def check_scales(short_sides: Sequence[int], interpolation: str) -> None:
    if interpolation not in _FILTERS:
        raise SettingError(f"The interpolation must be one of {', '.join(sorted(_FILTERS))}, not {interpolation!r}.")
    largest = int(limits.MAX_RESCALED_PIXELS**0.5)
    for side in short_sides:
        if not 1 <= side <= largest:
            raise SettingError(f"A scale must be a short side from 1 to {largest} pixels, not {side}.")
