"""Appendix B's classifier: choose C on a held-out fifth of the training rows, then train on all of them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vggzoo.features.solver import Solution, Solver
from vggzoo.metrics import average_precision, recall_by_class
from vggzoo.splits import splitter

COSTS = (0.1, 1.0, 10.0, 100.0)
_ENOUGH_HELD_OUT = 400
_USUAL_COST = 1.0  # where no row can be held out to choose by


@dataclass(frozen=True)
class Problem:
    solver: Solver
    targets: np.ndarray
    """(rows, classes) of 1, −1 and 0, as in `Task`."""
    groups: np.ndarray
    multi_label: bool = False
    eleven_points: bool = False
    balanced: bool = True
    """Whether each class weighs the same in all, whatever its number of rows. For one label a row only."""

    def fit(self, train: np.ndarray, random: np.random.Generator, costs: Sequence[float] = COSTS) -> Solution:
        """Only the rows flagged in `train` have any part in this."""
        c = self.choose_cost(train, random, costs) if len(costs) > 1 else costs[0]
        steps = [cost for cost in sorted(costs) if cost <= c]
        return deque(self.solver.path(self.targets, self._row_weights(train), steps), maxlen=1).pop()

    def choose_cost(self, train: np.ndarray, random: np.random.Generator, costs: Sequence[float]) -> float:
        """The best score wins, and of equal ones the least loss. If a fifth is few rows, others take a turn too."""
        folds = splitter.folds(self.targets, self.groups, train, random)
        folds = folds[: math.ceil(_ENOUGH_HELD_OUT * splitter.FOLDS / train.sum())]
        if not folds:
            return min(costs, key=lambda c: abs(math.log(c / _USUAL_COST)))
        rows = np.concatenate([np.flatnonzero(fold.test) for fold in folds])
        paths = [self.solver.path(self.targets, self._row_weights(fold.train), sorted(costs)) for fold in folds]
        merits: dict[float, tuple[float, float]] = {}
        for solutions in zip(*paths, strict=True):
            margins = np.concatenate([one.margins[fold.test] for one, fold in zip(solutions, folds, strict=True)])
            loss = np.square(np.maximum(0, 1 - self.targets[rows] * margins)).sum()
            c = solutions[0].c
            merit = round(float(np.nansum(self.by_class(rows, margins))), 9), -float(loss)
            if any(np.less_equal(merit, earlier).all() for earlier in merits.values()):
                break  # a lower C was as good in both ways, and each higher one takes longer
            merits[c] = merit
        return max(merits, key=merits.__getitem__)

    def by_class(self, rows: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Each class's recall on these rows or, with several labels a row, its average precision."""
        targets = self.targets[rows]
        if not self.multi_label:
            return recall_by_class(targets.argmax(axis=1), margins.argmax(axis=1), targets.shape[1])
        columns = zip(targets.T, margins.T, strict=True)
        return np.array([average_precision(y[y != 0] > 0, margin[y != 0], self.eleven_points) for y, margin in columns])

    def _row_weights(self, train: np.ndarray) -> np.ndarray:
        if self.multi_label or not self.balanced:
            return train.astype(np.float32)
        labels = self.targets.argmax(axis=1)
        counts = np.bincount(labels[train], minlength=self.targets.shape[1])
        return train * (train.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))[labels]
