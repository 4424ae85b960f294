"""Held-out scores for any classifier with `fit` and `decision_function`, and the SVM that chooses its C by them."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from vggzoo.metrics import average_precision, recall_by_class
from vggzoo.splits import splitter
from vggzoo.splits.splitter import Split
from vggzoo.svm.solver import Solution, Solver

COSTS = (0.1, 1.0, 10.0, 100.0)
_ENOUGH_HELD_OUT = 400
_USUAL_COST = 1.0  # where no row can be held out to choose by


class Fitted(Protocol):
    def decision_function(self, rows: np.ndarray) -> np.ndarray:
        """(rows, classes) for the rows flagged, greatest for the likeliest class."""


F = TypeVar("F", bound=Fitted, covariant=True)


class Estimator(Protocol[F]):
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


def cross_validate(estimator: Estimator[F], splits: Sequence[Split], seed: int) -> Iterator[tuple[HeldOut, F]]:
    """Each split's held-out predictions, and its classifier."""
    for fold, (train, test) in enumerate(splits):
        fitted = estimator.fit(train, np.random.default_rng([seed, fold]))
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


@dataclass(frozen=True)
class SVM:
    solver: Solver
    scorer: Scorer
    groups: np.ndarray
    """A number for each row. The rows of a group stay on one side when C is chosen."""
    balanced: bool = True
    """Whether each class weighs the same in all, whatever its number of rows. For one label a row only."""

    def fit(self, train: np.ndarray, random: np.random.Generator, costs: Sequence[float] = COSTS) -> Solution:
        """Only the rows flagged in `train` have any part in this."""
        c = self.choose_cost(train, random, costs) if len(costs) > 1 else costs[0]
        steps = [cost for cost in sorted(costs) if cost <= c]
        return deque(self.solver.path(self.scorer.targets, self._row_weights(train), steps), maxlen=1).pop()

    def choose_cost(self, train: np.ndarray, random: np.random.Generator, costs: Sequence[float]) -> float:
        """The best score wins, and of equal ones the least loss. If a fifth is few rows, others take a turn too."""
        targets = self.scorer.targets
        folds = splitter.folds(targets, self.groups, train, random)
        folds = folds[: math.ceil(_ENOUGH_HELD_OUT * splitter.FOLDS / train.sum())]
        if not folds:
            return min(costs, key=lambda c: abs(math.log(c / _USUAL_COST)))
        rows = np.concatenate([np.flatnonzero(fold.test) for fold in folds])
        paths = [self.solver.path(targets, self._row_weights(fold.train), sorted(costs)) for fold in folds]
        merits: dict[float, tuple[float, float]] = {}
        for solutions in zip(*paths, strict=True):
            pairs = zip(solutions, folds, strict=True)
            margins = np.concatenate([one.decision_function(fold.test) for one, fold in pairs])
            loss = np.square(np.maximum(0, 1 - targets[rows] * margins)).sum()
            c = solutions[0].c
            merit = round(float(np.nansum(self.scorer.by_class(rows, margins))), 9), -float(loss)
            if any(np.less_equal(merit, earlier).all() for earlier in merits.values()):
                break  # a lower C was as good in both ways, and each higher one takes longer
            merits[c] = merit
        return max(merits, key=merits.__getitem__)

    def _row_weights(self, train: np.ndarray) -> np.ndarray:
        if self.scorer.multi_label or not self.balanced:
            return train.astype(np.float32)
        labels = self.scorer.targets.argmax(axis=1)
        counts = np.bincount(labels[train], minlength=self.scorer.targets.shape[1])
        return train * (train.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))[labels]
