"""How a data set's files become pixels. Runs, classifiers and models keep this, so that they predict as they learnt."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from vggzoo.data.images import Ranges, Source, find_ranges, fixed_ranges, read_image, size_as_read
from vggzoo.data.ranges import FULL, UINT16

PixelRange = tuple[float, float]

ILSVRC = re.compile(r"(ILSVRC2012_(val|test)_\d{8}|n\d{8}_\d+)\.\w+")
"""The names of ILSVRC's files."""
BENCHMARKS = re.compile(rf"{ILSVRC.pattern}|(image_\d{{4}}|\d{{3}}_\d{{4}}|(20\d\d_)?\d{{6}})\.jpg")
"""Those, and the names of Caltech-101's, Caltech-256's and VOC's."""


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

    def size(self, source: Source) -> tuple[int, int]:
        return size_as_read(source, self.as_stored)


AS_SEEN = Reading()
"""Upright, in sRGB, and each deep picture with the range that it suggests."""
UNRECORDED = Reading(ranges={UINT16: FULL})
"""How pictures were read for a stored classifier, model or training run that does not say."""
