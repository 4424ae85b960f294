"""What a classifier is to learn: the rows to describe, and which classes each belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vggzoo.data.datasets import Dataset, Sample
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
