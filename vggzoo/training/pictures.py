"""Which pictures a run learns from, and which judge it. The test split is never opened."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import chain, compress
from pathlib import Path

import numpy as np

from vggzoo.data.datasets import Dataset, Sample
from vggzoo.data.reading import PixelRange, Reading
from vggzoo.errors import DataError
from vggzoo.localisation.scoring import Truth, truths_of
from vggzoo.splits.splitter import hold_out, link
from vggzoo.training.survey import Survey, survey_of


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
        train, val = _hold_out(train, survey, seed)
        if not val:
            raise DataError(
                f"{dataset.root} has too few pictures to spare any for validation, counting the copies of a picture, "
                "or a group, as one. Add some."
            )
    truths, leaked = truths_of(Dataset(dataset.root, val)), _leaked(train, val, survey)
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


def _groups(samples: Sequence[Sample], copies: Mapping[str, int]) -> np.ndarray:
    return link(*zip(*((sample.path, sample.group, copies.get(sample.path)) for sample in samples), strict=True))


def _hold_out(samples: Sequence[Sample], survey: Survey, seed: int) -> tuple[tuple[Sample, ...], tuple[Sample, ...]]:
    groups = _groups(samples, survey.copies if survey.holds_copies_together else {})
    split = hold_out([sample.label for sample in samples], groups, np.random.default_rng(seed))
    return tuple(compress(samples, split.train)), tuple(compress(samples, split.test))


def _leaked(train: Sequence[Sample], val: Sequence[Sample], survey: Survey) -> frozenset[str]:
    groups = _groups([*train, *val], survey.copies)
    return frozenset(sample.path for sample in compress(val, np.isin(groups[len(train) :], groups[: len(train)])))
