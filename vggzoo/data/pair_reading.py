"""Reads two pictures in order to compare them. A guess made for each alone would add to their distance, or hide it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntFlag, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageStat

from vggzoo.data.colour import is_lost_on_white
from vggzoo.data.decoding import Unfilled, UnreadableImage, may_be_deep, opened
from vggzoo.data.header import Refusal
from vggzoo.data.images import DECODING_RULES, PixelRange, Reading
from vggzoo.data.ranges import FLOAT, FULL, UINT16, Extent, Ranges, blocks, fixed_ranges
from vggzoo.data.samples import first_few
from vggzoo.errors import DataError
from vggzoo.parallel import thread_count, workers

_RULES = 1  # raise it whenever a pair would get other pixels or traits
_UNIT, _SIGNED, _LEVELS = (0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)
_TWELVE_BITS = 4095


class Incomparable(UnreadableImage):
    """A pair that has no distance. The `reason` speaks of A and B, since pairs of equal content share it."""

    def __str__(self) -> str:
        return f"Cannot compare {self.name}: {self.reason}."


class Trait(IntFlag):
    """What reading did to a pair that bears on its distance."""

    A_CLIPPED = auto()
    B_CLIPPED = auto()
    OVER_WHITE = auto()
    OVER_BLACK = auto()
    BOTH_TRANSPARENT = auto()
    PROFILES_DIFFER = auto()
    TURNS_DIFFER = auto()


_REMARKS = {
    Trait.A_CLIPPED: "Files of A with samples outside the pixel range, which are clipped",
    Trait.B_CLIPPED: "Files of B with samples outside the pixel range, which are clipped",
    Trait.OVER_WHITE: "Pairs with one transparent side, laid over white to match the other",
    Trait.OVER_BLACK: "Pairs with one transparent side, laid over black to match the other",
    Trait.BOTH_TRANSPARENT: "Pairs with two transparent sides, both laid over white, or over black if white hides one",
    Trait.PROFILES_DIFFER: "Pairs whose colour profiles differ, compared after conversion to sRGB",
    Trait.TURNS_DIFFER: "Pairs whose EXIF rotations differ, compared after turning them upright",
}


class Pair(NamedTuple):
    a: Image.Image
    b: Image.Image
    traits: int


@dataclass(frozen=True)
class PairReading:
    ranges: Sequence[Ranges]
    """Of A and of B."""

    @classmethod
    def of(cls, pairs: Sequence[Sequence[Path]], pixel_range: PixelRange | None) -> "PairReading":
        sides = zip("AB", zip(*pairs, strict=True), strict=True)
        return cls([fixed_ranges(*pixel_range) if pixel_range else _conventions(*side) for side in sides])

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "PairReading":
        return cls([{kind: (black, white) for kind, (black, white) in side.items()} for side in record["ranges"]])

    def record(self) -> dict[str, Any]:
        ranges = [{kind: list(ends) for kind, ends in side.items()} for side in self.ranges]
        return {"rules": [DECODING_RULES, _RULES], "ranges": ranges}

    def remarks(self, names: Sequence[Sequence[str]], traits: Sequence[int]) -> Iterator[str]:
        """Each pair has its two `names` and its `traits`."""
        for side, ranges in zip("AB", self.ranges, strict=True):
            yield from (f"{side}: {remark}" for remark in Reading(ranges=ranges).remarks)
        for trait, words in _REMARKS.items():
            if own := [pair[trait == Trait.B_CLIPPED] for pair, has in zip(names, traits, strict=True) if has & trait]:
                yield f"{words}: {len(own):,} ({first_few(own)})."

    def pair(self, files: Sequence[Path], least_side: int = 1) -> Pair:
        """Both pictures as 8-bit RGB of one size, or else `Incomparable` is raised."""
        name, sides, traits = " with ".join(map(str, files)), [], 0
        for side, file, ranges in zip("AB", files, self.ranges, strict=True):
            try:
                picture, is_clipped = _read(file, ranges)
            except UnreadableImage as error:
                raise Incomparable(name, f"{side} cannot be read: {error.reason}") from error
            sides.append(picture)
            traits |= Trait[f"{side}_CLIPPED"] * is_clipped
        a, b = sides
        sizes = ["{}×{}".format(*side.colours.size) for side in sides]
        if a.colours.size != b.colours.size:
            is_turned = a.colours.size == b.colours.size[::-1]
            fix = "one may have lost its EXIF rotation, so turn it" if is_turned else "crop or resize them to one size"
            raise Incomparable(name, f"A is {sizes[0]} and B is {sizes[1]}; {fix}")
        if min(a.colours.size) < least_side:
            raise Incomparable(name, f"they are {sizes[0]}, and the metrics need {least_side} pixels each way")
        traits |= Trait.PROFILES_DIFFER * (a.conversion != b.conversion) | Trait.TURNS_DIFFER * (a.turn != b.turn)
        return Pair(a.colours, b.colours, traits | _fill(a, b))


def _read(file: Path, ranges: Ranges) -> tuple[Unfilled, bool]:
    """And whether it was clipped."""
    is_clipped = False

    def check(samples: np.ndarray, black: float, white: float) -> None:
        nonlocal is_clipped
        rounding = (white - black) / 510
        for rows in blocks(samples):
            low, high = float(samples[rows].min()), float(samples[rows].max())
            if np.isnan(low):
                raise Refusal("some of its samples are NaN")
            is_clipped |= low < black - rounding or high > white + rounding

    with opened(file) as picture:
        if picture.has_more_frames():
            raise Refusal("it has several frames or pages; save each as a file")
        if (kind := picture.unstated_kind) and kind in ranges:  # as a fixed range, since no picture may take its own
            ranges = fixed_ranges(*ranges[kind])
        return picture.unfilled(ranges, check), is_clipped


def _fill(a: Unfilled, b: Unfilled) -> int:
    """Lay both over one ground, and return the trait that says which."""
    clear = [(side.colours, side.clear) for side in (a, b) if side.clear]
    ground, trait = "white", Trait.BOTH_TRANSPARENT * bool(clear)
    if len(clear) == 2 and any(is_lost_on_white(colours, ImageChops.invert(mask)) for colours, mask in clear):
        ground = "black"
    elif len(clear) == 1:
        (colours, mask), other = clear[0], (b if a.clear else a).colours.convert("L")

        def mismatch(ground: str) -> float:
            grey = colours.convert("L")
            grey.paste(ground, mask=mask)
            return ImageStat.Stat(ImageChops.difference(grey, other)).sum[0]

        ground = min("white", "black", key=mismatch)
        trait = Trait[f"OVER_{ground.upper()}"]
    for colours, mask in clear:
        colours.paste(ground, mask=mask)
    return trait


def _conventions(side: str, files: Sequence[Path]) -> Ranges:
    """The range of each kind of deep sample on one side."""

    def measure(file: Path) -> tuple[str, Extent] | None:
        with suppress(UnreadableImage), opened(file) as picture:
            if picture.unstated_kind:
                return picture.unstated_kind, picture.bulk()
        return None

    bulks, ranges = defaultdict(list), {}
    with workers(thread_count()) as pool:
        for kind, bulk in filter(None, pool.map(measure, filter(may_be_deep, files))):
            bulks[kind].append(bulk)
    for kind, own in sorted(bulks.items()):
        if not (found := _convention(kind, own)):
            usual = {UINT16: "0 to 65535, in which they are nearly black", FLOAT: "one of 0 to 1, -1 to 1 and 0 to 255"}
            raise DataError(
                f"The {kind} samples of {side} lie mostly from {np.min(own):.4g} to {np.max(own):.4g}, so their range "
                f"is not plainly {usual.get(kind, '0 to 255')}. "
                "Give the values of black and white with --pixel-range, such as 0,4095."
            )
        ranges[kind] = found
    return ranges


def _convention(kind: str, bulks: Sequence[Extent]) -> PixelRange | None:
    if kind == UINT16:
        return None if 0 < np.max(bulks) <= _TWELVE_BITS else FULL
    bulks = [bulk for bulk in bulks if any(bulk)]  # a blank picture fits any range
    if not bulks:
        return _UNIT if kind == FLOAT else _LEVELS
    found = _plain_range(*np.median(bulks, axis=0))
    if kind != FLOAT:
        return found if found == _LEVELS else None
    # A bright picture from -1 to 1 looks like one from 0 to 1. Any other disagreement is a mixture of ranges.
    allowed = {found, None, _UNIT if found == _SIGNED else None}
    return found if all(_plain_range(low, high) in allowed for low, high in bulks) else None


def _plain_range(low: float, high: float) -> PixelRange | None:
    """With room for a net's output to overshoot, and with gaps where either of two ranges could be meant."""
    if low >= -0.35 and high <= 2:
        return _UNIT
    if -1.5 <= low < -0.5 and high <= 1.25:
        return _SIGNED
    return _LEVELS if low >= -90 and 16 <= high <= 345 else None
