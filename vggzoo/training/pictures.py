"""The pictures that a run learns from and is judged on, their copies and their colours. `test` is never opened."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import chain, compress
from pathlib import Path

import numpy as np

from vggzoo.boxes import Truth
from vggzoo.data.files import Content, contents_of
from vggzoo.data.images import AS_SEEN, PixelRange, Reading, UnreadableImage, size_as_read
from vggzoo.data.samples import Dataset, Sample, truths_of
from vggzoo.errors import DataError
from vggzoo.splits.copies import copies_in, groups_of, leaks
from vggzoo.splits.splitter import hold_out, link

_MOST_FOR_MEANS = 50_000

_GRID = (32, 32)


@dataclass(frozen=True)
class Survey:
    reading: Reading = AS_SEEN
    contents: Mapping[str, Content] = field(default_factory=dict)
    """By each picture's path."""
    copies: Mapping[str, int] = field(default_factory=dict)
    """A number for each picture, which its copies share."""
    is_of_format_1: bool = False
    """Such a run keeps the pictures that it held out."""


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
    return replace(survey, copies=copies_in(dataset, list(contents.values()), reading))


@dataclass(frozen=True)
class Pictures:
    root: Path
    classes: tuple[str, ...]
    train: tuple[Sample, ...]
    val: tuple[Sample, ...]
    held_out: bool
    """Whether `val` was taken from the training pictures, for want of a split of that name."""
    survey: Survey = field(default_factory=Survey)
    truths: dict[str, Truth] = field(default_factory=dict)
    """Where the samples have boxes, all those of each validation picture."""
    leaked: frozenset[str] = frozenset()
    """The validation pictures that have a copy, or their group, in training."""

    @property
    def reading(self) -> Reading:
        return self.survey.reading

    def summary(self) -> dict[str, int | str]:
        """The counts, and a digest of the names, labels and boxes that survives a move of the whole folder."""
        digest = sha256()
        for sample in chain(self.train, self.val):
            digest.update(ascii((sample.path, sample.label, *(sample.box or ()))).encode())
        counts = {"classes": len(self.classes), "train": len(self.train), "val": len(self.val)}
        return {**counts, "digest": digest.hexdigest()[:16]}


def choose_pictures(
    dataset: Dataset,
    seed: int,
    objects: str = "none",
    pixel_range: PixelRange | None = None,
    earlier: Survey | None = None,
) -> Pictures:
    """A sample is a picture or, with `objects`, a picture and one box: any, or the largest of each class in it.

    `earlier` is the survey of the run that is to resume.
    """
    boxes = objects != "none"
    if not (boxes and len(dataset.classes) == 1):  # where one kind of thing lies is worth learning
        dataset.require_classes()
    train, val = (_labelled(dataset.subset(*splits), boxes) for splits in (("train", None), ("val",)))
    classes = tuple(sorted({str(sample.label) for sample in train}))
    if boxes and not classes:
        raise DataError(f"{dataset.root} has no training pictures with a labelled box. Add some.")
    if not boxes and len(classes) < 2:
        raise DataError(f"{dataset.root} has training pictures of {len(classes)} classes. At least two are needed.")
    if strangers := sorted({str(sample.label) for sample in val} - set(classes)):
        raise DataError(
            f'The class "{strangers[0]}" has validation pictures and none for training. Add or remove some.'
        )
    first: dict[str, Sample] = {}
    for sample in chain(train, val):
        other = first.setdefault(sample.path, sample)
        if other.label != sample.label and not boxes:
            raise DataError(f'{sample.path} is both "{other.label}" and "{sample.label}". Give each picture one class.')
        if other.split != sample.split:
            raise DataError(f"{sample.path} is listed in two splits. Keep it in one.")
    survey = survey_of(replace(dataset, samples=tuple(first.values())), pixel_range, earlier)
    if held_out := not val:
        train, val = _hold_out(train, dataset, survey, seed)
        if not val:
            raise DataError(
                f"{dataset.root} has too few pictures to spare any for validation, counting the copies of a picture, "
                "or a group, as one. Add some."
            )
    truths, leaked = truths_of(Dataset(dataset.root, val)), leaks(train, val, survey.copies)
    if boxes:
        train, val = _largest(train) if objects == "largest" else train, _largest(val)
    return Pictures(dataset.root, classes, train, val, held_out, survey, truths, leaked)


def _labelled(dataset: Dataset, boxes: bool) -> tuple[Sample, ...]:
    """Each box or else each picture once, since a list of boxes has a row for each object."""
    rows = (sample for sample in dataset.samples if sample.label is not None)
    if boxes:
        return tuple(dict.fromkeys(sample for sample in rows if sample.box))
    once = {(sample.path, sample.label, sample.split): sample for sample in rows}
    return tuple(replace(sample, box=None) if sample.box else sample for sample in once.values())


def _largest(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """One for each picture and class. A regressor has one answer for it, and would learn the mean of several."""

    def area(sample: Sample) -> float:
        x0, y0, x1, y1 = sample.box or (0, 0, 0, 0)
        return (x1 - x0) * (y1 - y0)

    groups = defaultdict(list)
    for sample in samples:
        groups[sample.path, sample.label].append(sample)
    return tuple(max(group, key=area) for group in groups.values())


def _hold_out(samples: Sequence[Sample], dataset: Dataset, survey: Survey, seed: int) -> list[tuple[Sample, ...]]:
    labels, random = [sample.label for sample in samples], np.random.default_rng(seed)
    if survey.is_of_format_1:  # it knew no copies, no groups but a list's, and no limit to their size
        groups = groups_of(samples, {}) if dataset.source else link([sample.path for sample in samples])
        split = hold_out(labels, groups, random, most=1)
    else:
        split = hold_out(labels, groups_of(samples, survey.copies), random)
    return [tuple(compress(samples, side)) for side in split]


def mean_boxes(dataset: Dataset) -> dict[str, list[float]]:
    """Each box needs its picture's header, so of a very large set only evenly spaced ones count."""
    fractions = defaultdict(list)
    for sample in dataset.samples[:: -(-len(dataset.samples) // _MOST_FOR_MEANS)]:
        with suppress(UnreadableImage):
            size = size_as_read(dataset.file(sample), dataset.as_stored)
            fractions[str(sample.label)].append(np.array(sample.box) / (size * 2))
    return {name: np.mean(boxes, axis=0).tolist() for name, boxes in sorted(fractions.items())}


@dataclass(frozen=True)
class Colours:
    """Statistics of RGB in 0–1."""

    mean: list[float]
    deviation: list[float]
    axes: list[list[float]]
    """A row for each principal component: the eigenvector times its eigenvalue."""


def measure_colours(pictures: Pictures, most: int = 4096) -> Colours:
    """From a grid of pixels in each of at most `most` training pictures, spread evenly through the set."""

    def grid(sample: Sample) -> np.ndarray:
        try:
            image = pictures.reading.image(pictures.root / sample.path)
        except UnreadableImage:  # the loader reports it
            return np.empty((0, 3), np.uint8)
        return np.asarray(image.resize(_GRID, resample=0)).reshape(-1, 3)  # averaging would shrink the variance

    with ThreadPoolExecutor(8) as pool:
        pixels = np.concatenate(list(pool.map(grid, pictures.train[:: -(-len(pictures.train) // most)]))) / 255
    if not len(pixels):
        raise DataError(f"None of the training pictures in {pictures.root} can be read. Are they damaged?")
    values, vectors = np.linalg.eigh(np.cov(pixels.T))
    axes = (vectors * values).T[::-1]
    return Colours(pixels.mean(0).tolist(), pixels.std(0).clip(1 / 255).tolist(), axes.tolist())
