"""Scores on held-out rows, for any classifier that has `fit` and `decision_function`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from vggzoo.metrics import average_precision, recall_by_class
from vggzoo.splits.splitter import Split


class Fitted(Protocol):
    def decision_function(self, rows: np.ndarray) -> np.ndarray:
        """(rows, classes) for the rows flagged, greatest for the likeliest class."""


F = TypeVar("F", bound=Fitted, covariant=True)


class Learner(Protocol[F]):
    """It holds all the rows and is told which to use, so that the splits can share work, as in a Gram matrix."""

    def fit(self, train: np.ndarray, random: np.random.Generator) -> F: ...


@dataclass(frozen=True)
class HeldOut:
    """A line for each prediction. A row that several splits test has several."""

    rows: np.ndarray
    folds: np.ndarray
    margins: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def by_fold(self) -> Iterator["HeldOut"]:
        return (self.keep(self.folds == fold) for fold in np.unique(self.folds))

    def keep(self, chosen: np.ndarray) -> "HeldOut":
        return HeldOut(self.rows[chosen], self.folds[chosen], self.margins[chosen])


def cross_validate(learner: Learner[F], splits: Sequence[Split], seed: int) -> Iterator[tuple[HeldOut, F]]:
    """Each split's held-out predictions, and its classifier."""
    for fold, (train, test) in enumerate(splits):
        fitted = learner.fit(train, np.random.default_rng([seed, fold]))
        yield HeldOut(np.flatnonzero(test), np.full(test.sum(), fold), fitted.decision_function(test)), fitted


@dataclass(frozen=True)
class Scorer:
    """Recall for one label a row, and average precision for several."""

    targets: np.ndarray
    """(rows, classes): 1 where the row is of the class, −1 where it is not, and 0 where that is not to count."""
    multi_label: bool = False
    eleven_points: bool = False

    def by_class(self, rows: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Each class's score on these rows, or NaN if it has none."""
        targets = self.targets[rows]
        if not self.multi_label:
            return recall_by_class(targets.argmax(axis=1), margins.argmax(axis=1), targets.shape[1])
        columns = zip(targets.T, margins.T, strict=True)
        return np.array([average_precision(y[y != 0] > 0, margin[y != 0], self.eleven_points) for y, margin in columns])

    def class_scores(self, held_out: HeldOut) -> np.ndarray:
        if not self.multi_label:
            return self.by_class(held_out.rows, held_out.margins)
        # Each fold has a classifier of its own, so the margins of two folds cannot be ranked together.
        by_fold = [self.by_class(part.rows, part.margins) for part in held_out.by_fold()]
        return np.ma.masked_invalid(by_fold).mean(axis=0).filled(np.nan)

    def metrics(self, held_out: HeldOut) -> dict[str, float]:
        scores = self.class_scores(held_out)
        mean = float(np.nansum(scores) / max(1, np.isfinite(scores).sum()))
        if self.multi_label:
            return {"mean_average_precision": mean}
        right = self.targets[held_out.rows, held_out.margins.argmax(axis=1)] > 0
        return {"mean_class_recall": mean, "accuracy": float(right.mean())}

    def summary(self, held_out: HeldOut) -> dict[str, Any]:
        """The metrics over all held-out predictions, and their deviation between the splits."""
        overall, by_fold = self.metrics(held_out), list(map(self.metrics, held_out.by_fold()))
        spread = {name: float(np.std([one[name] for one in by_fold], ddof=1)) for name in overall if len(by_fold) > 1}
        return {"metrics": overall, "spread": spread, "by_split": by_fold}
