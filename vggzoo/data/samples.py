"""A data set: pictures, each with what is known of it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal

from vggzoo.boxes import Box, Truth
from vggzoo.errors import DataError

Split = Literal["train", "val", "test"]

SYNSET = re.compile(r"n\d{8}")
"""WordNet's name for one of ImageNet's classes."""
ILSVRC_VAL = "ILSVRC2012_val_"
"""How the names of ILSVRC's validation pictures begin."""

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
SPLIT_PATTERN = "|".join(SPLIT_NAMES)


def composed(name: str) -> str:
    """One spelling for an accent, which macOS stores apart from its letter and other systems do not."""
    return unicodedata.normalize("NFC", name)


def without_zero_fraction(name: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def first_few(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f'"{name}"' for name in names[:most]) + more


def describe_classes(classes: Sequence[str]) -> str:
    """Such as `3 classes: "ant", "crab", "lotus"`."""
    if not classes:
        return "no classes"
    return f"{len(classes):,} class{'es' * (len(classes) > 1)}: {first_few(classes)}"


@dataclass(frozen=True, slots=True)
class Sample:
    path: str
    """With forward slashes, and relative to the data set's root where it can be."""
    label: str | None = None
    split: Split | None = None
    group: str | None = None
    """Shared by pictures that belong together, such as those of one patient."""
    box: Box | None = None
    """(x0, y0, x1, y1): edges between the pixels of the picture as it is read, from 0, so the width is x1 − x0."""


@dataclass(frozen=True)
class Dataset:
    root: Path
    samples: tuple[Sample, ...]
    as_stored: bool = False
    """Whether to ignore EXIF rotation and colour profiles, as published figures on ILSVRC's own files do."""
    remarks: tuple[str, ...] = ()
    """Lines for a command to print: which columns were used, and what was left out."""
    source: Path | None = None
    """The list that was read."""
    no_labels: str | None = None
    """What to say if labels are needed and there are none, where the reader knows the cause."""
    train: tuple[Sample, ...] = ()
    """Where `samples` are held-out ones to score, the training pictures that they may be copies of."""

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({sample.label for sample in self.samples if sample.label is not None}))

    @cached_property
    def is_benchmark(self) -> bool:
        """Whether these are ILSVRC's own validation pictures, of which a score may skip none."""
        return all(sample.path.rpartition("/")[2].startswith(ILSVRC_VAL) for sample in self.samples)

    def file(self, sample: Sample) -> Path:
        return self.root / sample.path

    def subset(self, *splits: Split | None) -> "Dataset":
        return replace(self, samples=tuple(sample for sample in self.samples if sample.split in splits))

    def require_classes(self) -> None:
        """Raise a `DataError` unless there are classes to tell apart."""
        if not self.classes or (len(self.classes) == 1 and self.no_labels):
            raise DataError(
                self.no_labels
                or f"The pictures in {self.root} have no labels. Put them in a folder for each class, or give a CSV "
                "list with the columns path and label."
            )
        if len(self.classes) == 1:
            raise DataError(f'{self.root} has one class, "{self.classes[0]}". {self._way_to_more_classes()}')
        self._require_same_classes_in_splits()

    def require_one_spelling(self) -> None:
        """Refuse `Ant` beside `ant`. Capital and small letters are classes if they are folders or several pair up."""
        spellings = defaultdict(list)
        for name in self.classes:
            spellings[_spelling_key(name)].append(name)
        clashes = [names for names in spellings.values() if len(names) > 1]
        letters = [names for names in clashes if len(set(map(_capital_letters, names))) == len(names)]
        if not self.source or len(letters) > 1 or len(spellings) == 1:
            clashes = [names for names in clashes if names not in letters]
        if not clashes:
            return
        one, other = map(self._with_its_split, clashes[0][:2])
        apart = "name them apart" if self.source else "add --label-column none to take the folders' names as they are"
        raise DataError(
            f"{self.source or self.root} has the classes {one} and {other}. Give them one spelling or, if they are "
            f"two classes, {apart}."
        )

    def _with_its_split(self, label: str) -> str:
        split, *others = {sample.split for sample in self.samples if sample.label == label}
        return f'"{label}" in {split}' if split and not others else f'"{label}"'

    def _way_to_more_classes(self) -> str:
        folders = {PurePosixPath(sample.path).parent.parts for sample in self.samples if sample.label is not None}
        for depth in range(max(map(len, folders))):
            if len({parts[depth] for parts in folders if len(parts) > depth}) > 1:
                above = max(folders, key=len)[:depth]
                if self.classes[0] in map(composed, above):
                    return f"Did you mean {self.root.joinpath(*above)}?"
                break
        return (
            "At least two are needed: give the folder that holds a folder for each class, or a list with more labels."
        )

    def _require_same_classes_in_splits(self) -> None:
        """A class that is `Cat` in training and `cat` in testing would score nothing, as would `test/batch_1`."""
        trained = self.subset("train").classes
        if not trained:
            return
        spelt = {label.strip().casefold(): label for label in trained}
        for split in ("val", "test"):
            held_out = self.subset(split).classes
            unseen = sorted(set(held_out) - set(trained))
            for label in unseen:
                if near := spelt.get(label.strip().casefold()):
                    raise DataError(
                        f'{self.root} has the class "{near}" in train and "{label}" in {split}. Give them one spelling.'
                    )
            if unseen and len(unseen) == len(held_out):
                raise DataError(
                    f'In {self.root}, no class of {split} is in train: one is "{unseen[0]}". Give both the same '
                    f"classes or, if the labels are not known, put the pictures in {split} itself."
                )


def truths_of(dataset: Dataset) -> dict[str, Truth]:
    truths: dict[str, Truth] = defaultdict(lambda: defaultdict(list))
    for sample in dataset.samples:
        if sample.label is not None and sample.box:
            truths[sample.path][sample.label].append(sample.box)
    return dict(truths)


def _spelling_key(name: str) -> str:
    """Without case, a full stop or the gaps between letters. Gaps beside a digit matter: 1_11 is not 11_1."""
    name = without_zero_fraction(unicodedata.normalize("NFKC", name).removesuffix("."))
    return re.sub(r"[\s_]+", " ", re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])", "", name)).strip().casefold()


def _capital_letters(name: str) -> str:
    """The words that are one capital letter."""
    return "".join(word for word in re.split(r"[\W_]", name) if len(word) == 1 and word.isupper())
