"""Appendix B's classifier: choose C on a held-out fifth of the training rows, then train on all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vggzoo.features import splits
from vggzoo.features.solver import Solution, Solver
from vggzoo.metrics import average_precision, recall_by_class

COSTS = (0.1, 1.0, 10.0, 100.0)
_USUAL_COST = 1.0  # wins a tie, and stands where too few rows can be held out to choose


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
        *_, solution = self.solver.path(self.targets, self._row_weights(train), steps)
        return solution

    def choose_cost(self, train: np.ndarray, random: np.random.Generator, costs: Sequence[float]) -> float:
        def rank(c: float) -> tuple[float, float]:
            return scores.get(c, -1), -abs(np.log(c / _USUAL_COST))

        scores: dict[float, float] = {}
        for inner in splits.folds(self.targets, self.groups, train, random)[:1]:
            for solution in self.solver.path(self.targets, self._row_weights(inner.train), sorted(costs)):
                by_class = self.by_class(np.flatnonzero(inner.test), solution.margins[inner.test])
                scores[solution.c] = round(float(np.nansum(by_class)), 9)
                if solution.c > _USUAL_COST and max(scores, key=rank) != solution.c:
                    break  # past the best, and each higher C takes longer
        return max(costs, key=rank)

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
