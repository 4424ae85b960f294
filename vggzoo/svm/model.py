"""Appendix B's classifier: choose C on a held-out fifth of the training rows, then train on all of them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vggzoo.splits import splitter
from vggzoo.svm.cross_validate import Scorer
from vggzoo.svm.solver import Solution, Solver

COSTS = (0.1, 1.0, 10.0, 100.0)
_ENOUGH_HELD_OUT = 400
_USUAL_COST = 1.0  # where no row can be held out to choose by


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
