"""`LinearSVC`'s problem, solved for every class and a rising series of C on one matrix of descriptors.

For each class: minimise (|w|² + b²) / 2 + Σ cost · max(0, 1 − y (w·x + b))². The method is coordinate descent on the
dual (Hsieh and others, 2008), confined to the rows that are support vectors or violate their margin. Between rounds,
one matrix product gives every class's margins on every row, and with them the duality gap that says when to stop.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from vggzoo.compiling import compiled
from vggzoo.parallel import limited_by_torchrun, thread_count, workers

GAP = 2e-4
"""The objective is at most this fraction above its minimum."""
STOPPED_SHORT = "The SVM stopped short of its optimum. Use descriptors of unit length, or a lower C."
_ROUNDS = 100
_SWEEPS_A_ROUND = 200
_PRODUCTS_A_ROUND = 10**7  # few rows can afford the many sweeps that nearly equal ones need


@dataclass(frozen=True)
class Solution:
    c: float
    duals: np.ndarray
    """(classes, rows): each class's weights are this combination of the rows."""
    margins: np.ndarray
    """(rows, classes), held-out rows included."""

    def decision_function(self, rows: np.ndarray) -> np.ndarray:
        return self.margins[rows]


class Solver:
    """`rows` is float32 of shape (rows, width). It may be a file's memory map, and is never copied."""

    def __init__(self, rows: np.ndarray) -> None:
        if limited_by_torchrun():
            threadpool_limits(thread_count(), "blas")
        self.rows = np.asarray(rows)
        self._gram = None
        if len(rows) <= 2 * rows.shape[1]:
            self._gram = self.rows @ self.rows.T
            self._gram += 1  # the intercept is the weight of a constant feature

    def weights(self, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (classes, width) weights and the intercepts."""
        return duals @ self.rows, duals.sum(axis=1)

    def path(self, targets: np.ndarray, row_weights: np.ndarray, costs: Iterable[float]) -> Iterator[Solution]:
        """A solution for each C, each the start of the next.

        `targets` is (rows, classes) of 1, −1 and 0. A row has no part in a class where it has 0, nor in any where its
        weight is 0, which is how rows are held out.
        """
        signs = row_signs(targets, row_weights)
        duals, margins = np.zeros((2, *signs.shape), np.float32)
        for c in costs:
            if not self._solve(signs, row_costs(c, row_weights), duals, margins, _ROUNDS):
                warnings.warn(STOPPED_SHORT, stacklevel=1)
            yield Solution(c, duals.copy(), margins.T.copy())

    def _solve(self, signs: np.ndarray, costs: np.ndarray, duals: np.ndarray, margins: np.ndarray, limit: int) -> bool:
        """Improve `duals` and `margins` for at most `limit` rounds. Returns whether they have reached the optimum."""

        def improve(rounds: int, index: int) -> bool:
            """One round for one class, unless it needs none."""
            sign, dual, margin = signs[index], duals[index], margins[index]
            gap, objective, chosen = _survey(sign, costs, dual, margin)
            if gap <= GAP * objective:
                return False
            enough = gap / (15 * rounds)  # ever stricter, since a sweep's own estimate of the gap can be far too low
            if self._gram is None:
                _descend_on_rows(self.rows, chosen, sign, costs, dual, enough)
            else:
                _descend_on_gram(self._gram, chosen, sign, costs, dual, margin, enough)
            return True

        unfinished = np.arange(len(signs))
        with workers(thread_count()) as pool:
            for rounds in range(1, limit + 1):
                unfinished = unfinished[list(pool.map(partial(improve, rounds), unfinished))]
                if not len(unfinished):
                    return True
                if self._gram is None:
                    changed = duals[unfinished]
                    margins[unfinished] = changed @ self.rows @ self.rows.T + changed.sum(axis=1, keepdims=True)
        return False


def row_signs(targets: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """(classes, rows), with 0 for a row that has no part."""
    return np.ascontiguousarray(targets.T * (row_weights > 0), np.int8)


def row_costs(c: float, row_weights: np.ndarray) -> np.ndarray:
    return np.where(row_weights > 0, c * row_weights, 1).astype(np.float32)


@compiled
def _survey(
    sign: np.ndarray, costs: np.ndarray, dual: np.ndarray, margin: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """The duality gap, the objective, and the rows to work on: the support vectors and the worst of the violators."""
    gap, objective = 0.0, 0.0
    shortfall = np.zeros(len(sign), np.float32)
    for row in np.flatnonzero(sign):
        slack = 1 - sign[row] * margin[row]
        objective += dual[row] * margin[row] / 2 + costs[row] * max(slack, 0) ** 2
        gap += _share_of_gap(abs(dual[row]), slack, costs[row])
        shortfall[row] = slack if dual[row] == 0 else 0
    np.random.seed(0)  # Numba's own generator, of which each thread has one
    chosen = dual != 0
    newcomers = 100 + chosen.sum()
    for side in (1, -1):
        violators = np.random.permutation(np.flatnonzero((shortfall > 0) & (sign == side)))
        chosen[violators[np.argsort(-shortfall[violators], kind="mergesort")[:newcomers]]] = True
    return gap, objective, np.flatnonzero(chosen)


@compiled
def _share_of_gap(alpha: float, slack: float, cost: float) -> float:
    return cost * max(slack, 0) ** 2 + alpha**2 / (4 * cost) - alpha * slack


@compiled
def _step(dual: float, sign: int, margin: float, cost: float, length: float) -> tuple[np.float32, float]:
    """The best change to one dual variable, and its share of the gap before that. `length` is |x|² + 1."""
    alpha, slack = abs(dual), 1 - sign * margin
    best = max(alpha + (slack - alpha / (2 * cost)) / (length + 1 / (2 * cost)), 0)
    return np.float32(sign * best - dual), _share_of_gap(alpha, slack, cost)


@compiled
def _descend_on_gram(
    gram: np.ndarray,
    chosen: np.ndarray,
    sign: np.ndarray,
    costs: np.ndarray,
    dual: np.ndarray,
    margin: np.ndarray,
    enough: float,
) -> None:
    block = np.empty((len(chosen), len(chosen)), np.float32)
    for place, row in enumerate(chosen):
        for column, other in enumerate(chosen):
            block[place, column] = gram[row, other]
    own_margin, order = margin[chosen], np.arange(len(chosen))
    for _ in range(max(_SWEEPS_A_ROUND, _PRODUCTS_A_ROUND // block.size)):
        np.random.shuffle(order)
        gap = 0.0
        for i in order:
            row = chosen[i]
            change, share = _step(dual[row], sign[row], own_margin[i], costs[row], block[i, i])
            gap += share
            if change:
                dual[row] += change
                _add_multiple(own_margin, change, block[i])
        if gap <= enough:
            break
    margin[:] = 0
    for row in np.flatnonzero(dual):
        _add_multiple(margin, dual[row], gram[row])


@compiled
def _descend_on_rows(
    rows: np.ndarray, chosen: np.ndarray, sign: np.ndarray, costs: np.ndarray, dual: np.ndarray, enough: float
) -> None:
    weights, intercept, lengths = np.zeros(rows.shape[1], np.float32), 0.0, np.empty(len(dual), np.float32)
    for row in chosen:
        _add_multiple(weights, dual[row], rows[row])
        intercept += dual[row]
        lengths[row] = np.dot(rows[row], rows[row]) + 1
    for _ in range(_SWEEPS_A_ROUND):
        np.random.shuffle(chosen)
        gap = 0.0
        for row in chosen:
            change, share = _step(
                dual[row], sign[row], np.dot(weights, rows[row]) + intercept, costs[row], lengths[row]
            )
            gap += share
            if change:
                dual[row] += change
                intercept += change
                _add_multiple(weights, change, rows[row])
        if gap <= enough:
            break


@compiled
def _add_multiple(total: np.ndarray, factor: float, vector: np.ndarray) -> None:
    for index in range(len(total)):
        total[index] += factor * vector[index]
