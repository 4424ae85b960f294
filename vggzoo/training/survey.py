"""What a run finds out about its pictures' files before it begins, and keeps for when it resumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vggzoo.data.datasets import Dataset
from vggzoo.data.reading import AS_SEEN, PixelRange, Reading
from vggzoo.runs.contents import Content, contents_of
from vggzoo.splits.copies import find_copies


@dataclass(frozen=True)
class Survey:
    reading: Reading = AS_SEEN
    contents: Mapping[str, Content] = field(default_factory=dict)
    """By each picture's path."""
    copies: Mapping[str, int] = field(default_factory=dict)
    """A number for each picture, which its copies share."""
    holds_copies_together: bool = True
    """False for a run of format 1, which held pictures out without looking for copies."""


def survey_of(dataset: Dataset, pixel_range: PixelRange | None, earlier: Survey | None) -> Survey:
    """What an `earlier` survey found stands, so that a run keeps its split on any machine. Only contents are new."""
    files = {sample.path: dataset.file(sample) for sample in dataset.samples}
    known = {dataset.root / path: content for path, content in earlier.contents.items()} if earlier else None
    contents = dict(zip(files, contents_of(list(files.values()), known), strict=True))
    if earlier and not pixel_range:
        reading = replace(earlier.reading, as_stored=dataset.as_stored)
    else:
        reading = Reading.of(list(files.values()), dataset.as_stored, pixel_range)
    survey = replace(earlier or Survey(), reading=reading, contents=contents)

    val = dataset.subset("val")
    if (earlier and earlier.contents) or (val.samples and val.is_benchmark):  # ILSVRC's split stays the paper's
        return survey
    copies = find_copies(list(files.values()), [content.sha256 for content in contents.values()], reading)
    return replace(survey, copies=dict(zip(files, copies.tolist(), strict=True)))
