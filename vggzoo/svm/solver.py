"""`LinearSVC`'s problem, solved for every class and a rising series of C on one matrix of descriptors.

For each class: minimise (|w|² + b²) / 2 + Σ cost · max(0, 1 − y (w·x + b))². The method is coordinate descent on the
dual (Hsieh and others, 2008), confined to the rows that are support vectors or violate their margin. Between rounds,
one matrix product gives every class's margins on every row, and with them the duality gap that says when to stop.

On rows far from unit length that can take thousands of sweeps, so Newton's method finishes the work (Keerthi and
DeCoste, 2005). The objective is quadratic while the same rows violate their margin. Each step goes towards the minimum
for the present violators, as far as the whole objective falls, and is solved in float64 whatever the features' scales.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from vggzoo.compiling import compiled
from vggzoo.parallel import Team, limited_by_torchrun, thread_count, workers, workers_for_numpy

_GAP = 2e-4
"""The objective is at most this fraction above its minimum."""
_STOPPED_SHORT = "The SVM stopped short of its optimum. Use descriptors of unit length, or a lower C."
_ROUNDS = 100
_SWEEPS_A_ROUND = 200
_PRODUCTS_A_ROUND = 10**7  # few rows can afford the many sweeps that nearly equal ones need

# Newton's method
_LONGEST_UNIT_ROW = 2
_FEATURES_A_ROUND = 128  # a step's cost grows with the width, and so does the number of rounds of descent it is worth
_STEPS = 1000
_WELL_CONDITIONED = 1e13  # beyond this, rounding in the product of the rows drowns the regulariser
_VALUES_WORTH_THREADS = 2**18


@dataclass(frozen=True)
class Solution:
    c: float
    duals: np.ndarray
    """(classes, rows): each class's weights are this combination of the rows. `NewtonSolver` keeps the weights here."""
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
        signs = _row_signs(targets, row_weights)
        duals, margins = np.zeros((2, *signs.shape), np.float32)
        for c in costs:
            if not self._solve(signs, _row_costs(c, row_weights), duals, margins, _ROUNDS):
                warnings.warn(_STOPPED_SHORT, stacklevel=1)
            yield Solution(c, duals.copy(), margins.T.copy())

    def _solve(self, signs: np.ndarray, costs: np.ndarray, duals: np.ndarray, margins: np.ndarray, limit: int) -> bool:
        """Improve `duals` and `margins` for at most `limit` rounds. Returns whether they have reached the optimum."""

        def improve(rounds: int, index: int) -> bool:
            """One round for one class, unless it needs none."""
            sign, dual, margin = signs[index], duals[index], margins[index]
            gap, objective, chosen = _survey(sign, costs, dual, margin)
            if gap <= _GAP * objective:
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


class NewtonSolver(Solver):
    """Its solutions hold the weights themselves, the intercept last. Summing unscaled rows would lose their digits."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(rows)
        self._extended = np.hstack([rows, np.ones((len(rows), 1))])

    def weights(self, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return duals[:, :-1].astype(np.float32), duals[:, -1].astype(np.float32)

    def path(self, targets: np.ndarray, row_weights: np.ndarray, costs: Iterable[float]) -> Iterator[Solution]:
        signs = _row_signs(targets, row_weights)
        mirrored = len(signs) == 2 and (signs[0] == -signs[1]).all()
        signs = signs[: 1 if mirrored else None]
        weights = np.zeros((len(signs), self._extended.shape[1]))
        duals, margins = np.zeros((2, *signs.shape), np.float32)
        threads = thread_count() if self.rows.size >= _VALUES_WORTH_THREADS else 1
        for c in costs:
            cost = _row_costs(c, row_weights)
            unfinished = np.ones(len(signs), bool)
            if rounds := self.rows.shape[1] // _FEATURES_A_ROUND:
                self._solve(signs, cost, duals, margins, rounds)
                unfinished = self._adopt(duals, signs, cost, weights)
            with workers_for_numpy(threads) as pool:  # a class to a thread
                jobs = [(self._extended, signs[index], cost, weights[index]) for index in np.flatnonzero(unfinished)]
                Team(pool if threads > 1 else None, threads).run(_newton, jobs)
                found = np.vstack([weights, -weights]) if mirrored else weights.copy()
                solution = Solution(c, found, self._extended @ found.T)
            yield solution

    def _adopt(self, duals: np.ndarray, signs: np.ndarray, costs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Take descent's weights where they are the better ones. Returns which classes are not yet near the optimum."""
        duals = np.nan_to_num(duals.astype(float), posinf=0, neginf=0)
        offered = duals @ self._extended
        old, new = (
            _objective(each, 1 - signs * (each @ self._extended.T), costs * abs(signs)) for each in (weights, offered)
        )
        weights[new < old] = offered[new < old]
        lower_bound = (abs(duals) - duals**2 / (4 * costs)).sum(axis=1) - (offered**2).sum(axis=1) / 2
        return lower_bound < (1 - 2 * _GAP) * np.minimum(old, new)


def solver_for(rows: np.ndarray) -> Solver:
    return Solver(rows) if np.einsum("ij,ij->i", rows, rows).max() <= _LONGEST_UNIT_ROW**2 else NewtonSolver(rows)


def _row_signs(targets: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """(classes, rows), with 0 for a row that has no part."""
    return np.ascontiguousarray(targets.T * (row_weights > 0), np.int8)


def _row_costs(c: float, row_weights: np.ndarray) -> np.ndarray:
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


def _objective(weights: np.ndarray, slack: np.ndarray, costs: np.ndarray) -> np.ndarray:
    return (weights**2).sum(axis=-1) / 2 + (costs * np.maximum(slack, 0) ** 2).sum(axis=-1)


def _newton(rows: np.ndarray, sign: np.ndarray, costs: np.ndarray, weights: np.ndarray) -> None:
    """Bring one class's `weights` to their optimum."""
    costs = costs * abs(sign).astype(float)
    roots, slack = np.sqrt(2 * costs), abs(sign) - sign * (rows @ weights)
    for _ in range(_STEPS):
        violators = np.flatnonzero(slack > 0)
        scaled = rows[violators]
        scaled *= roots[violators, None]
        step = _ridge(scaled, roots[violators] * sign[violators]) - weights
        if _advance(weights, step, slack, sign * (rows @ step), costs):
            return
    warnings.warn(_STOPPED_SHORT, stacklevel=1)


def _ridge(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The w that minimises |w|² + |rows w − targets|², by the smaller of the two systems that give it."""
    if not len(rows):
        return np.zeros(rows.shape[1])
    wide = len(rows) < rows.shape[1]
    matrix = rows @ rows.T if wide else rows.T @ rows
    if matrix.trace() < _WELL_CONDITIONED:
        matrix.flat[:: len(matrix) + 1] += 1
        solution = np.linalg.solve(matrix, targets if wide else targets @ rows)
        return solution @ rows if wide else solution
    left, values, right = np.linalg.svd(rows, full_matrices=False)
    return (values / (values**2 + 1) * (targets @ left)) @ right


@compiled
def _advance(weights: np.ndarray, step: np.ndarray, slack: np.ndarray, fall: np.ndarray, costs: np.ndarray) -> bool:
    """Move `weights` and `slack` to the minimum along `step`, on which the slack loses `fall`. True at the optimum."""
    along, square = 0.0, 0.0
    for index in range(len(step)):
        along += weights[index] * step[index]
        square += step[index] ** 2
    if not square:
        return True
    length, low, high = 1.0, 0.0, np.inf
    for attempt in range(60):  # Newton's method again, on a slope that is piecewise linear, within a bracket
        slope, curvature, same = along + length * square, square, True
        for row in range(len(slack)):
            left = slack[row] - length * fall[row]
            same &= (left > 0) == (slack[row] > 0)
            if left > 0:
                slope -= 2 * costs[row] * left * fall[row]
                curvature += 2 * costs[row] * fall[row] ** 2
        if (same and not attempt) or abs(slope) <= 1e-9 * curvature * length:
            break
        low, high = (length, high) if slope < 0 else (low, length)
        length -= slope / curvature
        if not low < length < high:
            length = (low + high) / 2
    for index in range(len(step)):
        weights[index] += length * step[index]
    for row in range(len(slack)):
        slack[row] -= length * fall[row]
    return same and not attempt
