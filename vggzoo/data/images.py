"""The one picture reader: 8-bit RGB, as a person sees it. Every function is safe to call from several threads."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from vggzoo.data.decoding import Decoded, Picture, Source, UnreadableImage, may_be_deep, opened
from vggzoo.data.header import MAX_RESCALED_PIXELS, Orientation, check_rescaled
from vggzoo.data.ranges import (
    FULL,
    UINT16,
    UNIT,
    Extent,
    Ranges,
    fixed_ranges,
    is_unit,
    outliers_among,
    range_for,
    ranges_for,
)
from vggzoo.errors import SettingError
from vggzoo.parallel import run_ahead, thread_count, workers

PixelRange = tuple[float, float]

DECODING_RULES = 3
"""Caches key on this. Raise it whenever a full decode of the same file would give other pixels."""
DRAFT_RULES = 2
"""The same where reduced decodes are allowed. Raise it whenever other pictures would be reduced, or differently."""

ILSVRC = re.compile(r"(ILSVRC2012_(val|test)_\d{8}|n\d{8}_\d+)\.\w+")
"""The names of ILSVRC's files."""
BENCHMARKS = re.compile(rf"{ILSVRC.pattern}|(image_\d{{4}}|\d{{3}}_\d{{4}}|(20\d\d_)?\d{{6}})\.jpg")
"""Those, and the names of Caltech-101's, Caltech-256's and VOC's."""

_QUEUED = 256
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}

_REDUCTIONS = 8, 4, 2, 1
_MARGIN = 5.5  # a reduced decode keeps this many times the short side asked for
_LEAST_TEXTURE = 2  # levels between neighbouring pixels, on average
_COLOUR_EDGE = 32  # levels by which a pixel's channels disagree on how far it is from its surroundings
_MOST_CLIPPED_EDGES = 0.01


def read_image(source: Source, *, as_stored: bool = False, ranges: Ranges | None = None) -> Image.Image:
    """Read a picture as a person sees it: upright, in sRGB, and with any transparency filled.

    Args:
        source: A path, a PIL image or a uint8 array.
        as_stored: Whether to ignore EXIF rotation and colour profiles, as benchmarks' published figures do.
        ranges: Which samples of more than 8 bits are black and white, from `find_ranges` or `fixed_ranges`. A kind of
            sample that it lacks takes the picture's own range.

    Returns:
        A new 8-bit RGB image. `UnreadableImage` is raised for one that is missing, damaged or over a limit.

    Example:
        >>> pixels = np.asarray(read_image("photo.heic"))  # (height, width, 3)
    """
    with opened(source) as picture:
        return picture.decode(as_stored=as_stored, ranges=ranges).image


def find_ranges(sources: Sequence[Source]) -> dict[str, tuple[float, float]]:
    """One range for each kind of deep sample among the pictures, whatever their order. Unreadable ones are skipped.

    Every deep picture is decoded, since a sample could miss the brightest, until the range can grow no more.
    """
    extents: dict[str, list[Extent]] = defaultdict(list)
    candidates, full = [source for source in sources if may_be_deep(source)], list[Source]()

    def measure(source: Source) -> None:
        with suppress(UnreadableImage), opened(source) as picture:
            kind = picture.unstated_kind
            if kind is None or (kind == UINT16 and len(full) > outliers_among(len(candidates))):
                return
            extent = picture.extent()
            if kind == UINT16 and range_for(extent, kind) == FULL:
                full.append(source)
            for key in (kind, UNIT) if is_unit(extent, kind) else (kind,):
                extents[key].append(extent)

    with workers(thread_count()) as pool:  # which starts no thread until it has work
        list(run_ahead(pool, measure, candidates, _QUEUED))
    return ranges_for(extents)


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

    `draft` allows a reduced decode, of a large JPEG at a fraction of its size, where that is faithful to it. Either
    way, no result depends on the other short sides.
    """
    check_scales(short_sides, interpolation)
    resampling = _FILTERS[interpolation]
    with opened(source) as picture:
        for side in short_sides:
            check_rescaled(scaled_size(picture.size, side))
        reductions = {side: _reduction_for(picture, side * _MARGIN) if draft else 1 for side in short_sides}
        decode = partial(picture.decode, as_stored=as_stored, ranges=ranges)
        scaled: dict[int, Image.Image] = {}
        for reduction in _REDUCTIONS:  # the full decode comes last, and takes what the reduced ones have left
            if sides := [side for side in reductions if side not in scaled and reduction in (reductions[side], 1)]:
                scaled |= _resized(decode(reduction=reduction), sides, resampling)
        return [np.array(scaled[side]) for side in short_sides]


def check_scales(short_sides: Sequence[int], interpolation: str) -> None:
    if interpolation not in _FILTERS:
        raise SettingError(f"The interpolation must be one of {', '.join(sorted(_FILTERS))}, not {interpolation!r}.")
    largest = int(MAX_RESCALED_PIXELS**0.5)
    for side in short_sides:
        if not 1 <= side <= largest:
            raise SettingError(f"A scale must be a short side from 1 to {largest} pixels, not {side}.")


def is_faithful(reduced: Decoded, scaled: Image.Image) -> bool:
    """Whether a net will see in `scaled`, which was resized from `reduced`, what it would after a full decode.

    It will not if the picture is so smooth that rounding is most of its texture. Nor will it if many pixels are clipped
    at edges of vivid colour, as in coloured print: a reduced decode averages them first, and then clips.
    """
    samples, means = _planes(reduced.image.resize(scaled.size, Image.Resampling.NEAREST, reduced.box)), _planes(scaled)
    clipped = (samples.min(axis=0) == 0) | (samples.max(axis=0) == 255)
    on_edges = np.ptp(samples - means, axis=0) > _COLOUR_EDGE
    texture = sum(np.abs(np.diff(means, axis=axis)).sum() for axis in (1, 2)) / (2 * means.size)
    return bool(texture >= _LEAST_TEXTURE and np.mean(clipped & on_edges) <= _MOST_CLIPPED_EDGES)


def are_named_as(benchmark: re.Pattern[str], sources: Iterable[Source]) -> bool:
    return all(
        isinstance(source, str | os.PathLike) and benchmark.fullmatch(os.path.basename(source))  # noqa: PTH119
        for source in sources
    )


@dataclass(frozen=True)
class Reading:
    as_stored: bool = False
    """Whether to ignore EXIF rotation and colour profiles, as a benchmark's labels and published figures do."""
    ranges: Ranges = field(default_factory=dict)
    """The values that are black and white, for each kind of sample that has more than 8 bits."""
    given: bool = field(default=False, compare=False)
    """Whether the user gave the range, which then outranks the one that a model was trained on."""

    @classmethod
    def of(cls, sources: Sequence[Source], as_stored: bool = False, pixel_range: PixelRange | None = None) -> "Reading":
        """With the ranges that these pictures have between them, unless one is given."""
        return cls(as_stored, fixed_ranges(*pixel_range) if pixel_range else find_ranges(sources), bool(pixel_range))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Reading":
        return cls(record["as_stored"], {kind: (black, white) for kind, (black, white) in record["ranges"].items()})

    def record(self) -> dict[str, Any]:
        return {"as_stored": self.as_stored, "ranges": {kind: list(ends) for kind, ends in self.ranges.items()}}

    @property
    def remarks(self) -> list[str]:
        spans = sorted({f"{black:g} (black) to {white:g} (white)" for black, white in self.ranges.values()})
        return [f"Samples of more than 8 bits are read from {' or '.join(spans)}."] * bool(spans)

    def with_ranges_of(self, training: "Reading") -> "Reading":
        """For a model or classifier whose training pictures were read in that way."""
        return self if self.given else replace(self, ranges={**self.ranges, **training.ranges})

    def applied_to(self, sources: Sequence[Source], pixel_range: PixelRange | None = None) -> "Reading":
        """How a classifier that learnt from pictures read in this way is to read `sources`.

        A benchmark's pictures are upright as they are stored. Anyone else's photo has to be turned to match them.
        """
        as_stored = self.as_stored and are_named_as(BENCHMARKS, sources)
        return Reading.of(sources, as_stored, pixel_range).with_ranges_of(self)

    def image(self, source: Source) -> Image.Image:
        return read_image(source, as_stored=self.as_stored, ranges=self.ranges)

    def preview(self, source: Source, side: int) -> Image.Image:
        """The picture from the quickest decode that leaves `side` pixels, or all that it has, each way."""
        with opened(source) as picture:
            reduction = _reduction_for(picture, side)
            return picture.decode(as_stored=self.as_stored, ranges=self.ranges, reduction=reduction).image

    def size(self, source: Source) -> tuple[int, int]:
        return size_as_read(source, self.as_stored)


AS_SEEN = Reading()
"""Upright, in sRGB, and each deep picture with the range that it suggests."""
UNRECORDED = Reading(ranges={UINT16: FULL})
"""How pictures were read for a stored classifier, model or training run that does not say."""


def _resized(decoded: Decoded, short_sides: list[int], resampling: Image.Resampling) -> dict[int, Image.Image]:
    """Without the sides at which a reduced decode will not do."""
    image, size, box = decoded
    scaled = {side: image.resize(scaled_size(size, side), resampling, box) for side in short_sides}
    return {side: one for side, one in scaled.items() if image.size == size or is_faithful(decoded, one)}


def _reduction_for(picture: Picture, least_side: float) -> int:
    spare = min(picture.size) / least_side if picture.is_reducible else 1
    return next((factor for factor in _REDUCTIONS if factor <= spare), 1)


def _planes(image: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(channel) for channel in image.split()], dtype=np.int16)
