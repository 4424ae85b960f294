"""What a classifier is to learn: a data set's rows and classes, or a benchmark's by one of appendix B's protocols."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from vggzoo.boxes import Box
from vggzoo.data.datasets import open_dataset
from vggzoo.data.samples import Dataset, Sample, Split
from vggzoo.data.voc import read_annotation
from vggzoo.errors import DataError, SettingError
from vggzoo.runs.results import short_path


@dataclass(frozen=True)
class Task:
    root: Path
    rows: Sequence[Sample]
    classes: Sequence[str]
    targets: np.ndarray
    """(rows, classes): 1 where the row is of the class, −1 where it is not, and 0 where that is not to count."""
    multi_label: bool
    remarks: Sequence[str] = ()
    as_stored: bool = False
    source: Path | None = None
    """The list that was read."""

    @classmethod
    def of(cls, dataset: Dataset, boxes: bool = False) -> "Task":
        """A picture that is listed several times becomes one row with all its labels. With `boxes`, each box does."""
        numbers: dict[Sample, int] = {}
        rows = [
            numbers.setdefault(replace(sample, label=None, box=sample.box if boxes else None), len(numbers))
            for sample in dataset.samples
        ]
        columns = {name: column for column, name in enumerate(dataset.classes)}
        targets = np.zeros((len(numbers), len(columns)), np.int8)
        labelled = [
            (row, columns[s.label]) for row, s in zip(rows, dataset.samples, strict=True) if s.label is not None
        ]
        for row, _ in labelled:
            targets[row] = -1
        for row, column in labelled:
            targets[row, column] = 1
        samples, several = list(numbers), np.flatnonzero((targets > 0).sum(axis=1) > 1).tolist()
        remarks = [
            f"{len(several)} pictures have several labels, as {short_path(samples[row].path)} has, so a score is "
            "average precision."
            for row in several[:1]
        ]
        remarks = [*dataset.remarks, *remarks]
        return cls(
            dataset.root, samples, dataset.classes, targets, bool(several), remarks, dataset.as_stored, dataset.source
        )

    def keep(self, rows: Sequence[int]) -> "Task":
        if len(rows) == len(self.rows):
            return self
        return replace(self, rows=[self.rows[row] for row in rows], targets=self.targets[rows])

    def label(self, row: int) -> str | list[str] | None:
        """The class, or where rows can have several, the list of them."""
        names = [self.classes[column] for column in np.flatnonzero(self.targets[row] > 0).tolist()]
        return names if self.multi_label else next(iter(names), None)

    @property
    def files(self) -> list[Path]:
        return [self.root / row.path for row in self.rows]

    @property
    def labelled(self) -> np.ndarray:
        return np.any(self.targets, axis=1)

    def in_split(self, *splits: str | None) -> np.ndarray:
        return np.array([row.split in splits for row in self.rows]) & self.labelled


def _caltech(path: Path, folder: str, classes: int) -> Task:
    """Class folders, in `path` or in the archive's own `folder` a little below it."""
    dataset = open_dataset(_descend(path, folder))
    # Both archives hold a stray file without an extension, which their published counts leave out.
    pictures = tuple(replace(sample, split=None) for sample in dataset.samples if Path(sample.path).suffix)
    task = Task.of(Dataset(dataset.root, pictures))
    if len(task.classes) != classes:
        return replace(task, remarks=[f"This departs from the paper: {len(task.classes)} classes, not {classes}."])
    return task


def _voc(path: Path, folder: str, lists: str) -> Task:
    """`ImageSets/<lists>/<class>_<split>.txt`: a line a picture or, for actions, a person, ending in 1, −1 or 0."""
    root = _descend(path, folder)
    sets = root / "ImageSets" / lists
    classes = sorted(file.name.removesuffix("_train.txt") for file in sets.glob("[!.]*_train.txt"))
    if not classes:
        raise DataError(f"There are no class lists, such as cat_train.txt, in {sets}. Give the folder {folder}.")
    splits: list[Split] = ["train", "val"]
    # VOC-2012's test lists are all zeros, since its labels are not public.
    tests = [sets / f"{name}_test.txt" for name in classes]
    if any(file.exists() and any(target for _, _, target in _lines(file)) for file in tests):
        splits.append("test")

    rows: dict[tuple[Split, str, int | None], np.ndarray] = {}
    for split in splits:
        for column, name in enumerate(classes):
            for picture, person, target in _lines(sets / f"{name}_{split}.txt"):
                rows.setdefault((split, picture, person), np.zeros(len(classes), np.int8))[column] = target
    samples = [
        Sample(f"JPEGImages/{picture}.jpg", split=split, box=_person(root, picture, person) if person else None)
        for split, picture, person in rows
    ]
    remarks = [] if "test" in splits else ["This departs from the paper: there are no test labels, so val is scored."]
    return Task(root, samples, classes, np.array(list(rows.values())), multi_label=True, remarks=remarks)


def _descend(path: Path, folder: str) -> Path:
    return next((found for pattern in (folder, f"[!_.]*/{folder}") for found in sorted(path.glob(pattern))), path)


def _lines(file: Path) -> Iterator[tuple[str, int | None, int]]:
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Unpack the benchmark again.") from error
    for number, line in enumerate(lines, start=1):
        match line.split():
            case [picture, "1" | "0" | "-1" as target]:
                yield picture, None, int(target)
            case [picture, person, "1" | "0" | "-1" as target] if person.isdecimal():
                yield picture, int(person), int(target)
            case [_, *_]:
                raise DataError(f'Line {number} of {file} should be a name and then 1, 0 or -1, not "{line}".')


def _person(root: Path, picture: str, person: int) -> Box:
    """VOC counts objects from 1, as it does pixels."""
    file = root / "Annotations" / f"{picture}.xml"
    things = read_annotation(file, first=1).things
    if person > len(things):
        raise DataError(f"Cannot read the box of object {person} in {file}: it has {len(things)} objects.")
    return things[person - 1].box


@dataclass(frozen=True)
class Protocol:
    title: str
    read: Callable[[Path], Task]
    scales: tuple[int, ...] = (256, 384, 512, 640, 768)
    combine: str = "mean"
    draw: tuple[int, int | None] | None = None
    """How many pictures of each class to train on, and at most to test on, in each of three random splits."""
    eleven_points: bool = False
    box: bool = False


_stacked = partial(Protocol, scales=(256, 384, 512), combine="stack")
PROTOCOLS = {
    "caltech101": _stacked("Caltech-101", partial(_caltech, folder="101_ObjectCategories", classes=102), draw=(30, 50)),
    "caltech256": _stacked(
        "Caltech-256", partial(_caltech, folder="256_ObjectCategories", classes=257), draw=(60, None)
    ),
    "voc2007": Protocol("VOC-2007", partial(_voc, folder="VOC2007", lists="Main"), eleven_points=True),
    "voc2012": Protocol("VOC-2012", partial(_voc, folder="VOC2012", lists="Main")),
    "voc2012-action": Protocol("VOC-2012 actions", partial(_voc, folder="VOC2012", lists="Action"), box=True),
}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise SettingError(f'There is no protocol "{name}". The protocols: {", ".join(PROTOCOLS)}.')
    return PROTOCOLS[name]
