"""The SVM's problem for rows of any scale, where coordinate descent alone can take thousands of sweeps.

The objective is quadratic while the same rows violate their margin. Newton's method goes towards the minimum for
the present violators, as far as the whole objective falls (Keerthi and DeCoste, 2005). Each step is solved exactly in
float64, so the features' scales do not slow it.
"""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.parallel import Team, thread_count, workers_for_numpy
from vggzoo.svm.solver import GAP, STOPPED_SHORT, Solution, Solver, row_costs, row_signs

_LONGEST_UNIT_ROW = 2
_FEATURES_A_ROUND = 128  # a step's cost grows with the width, and so does the number of rounds of descent it is worth
_STEPS = 1000
_WELL_CONDITIONED = 1e13  # beyond this, rounding in the product of the rows drowns the regulariser
_VALUES_WORTH_THREADS = 2**18


def solver_for(rows: np.ndarray) -> Solver:
    return Solver(rows) if np.einsum("ij,ij->i", rows, rows).max() <= _LONGEST_UNIT_ROW**2 else NewtonSolver(rows)


class NewtonSolver(Solver):
    """Its solutions hold the weights themselves, the intercept last. Summing unscaled rows would lose their digits."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__(rows)
        self._extended = np.hstack([rows, np.ones((len(rows), 1))])

    def weights(self, duals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return duals[:, :-1].astype(np.float32), duals[:, -1].astype(np.float32)

    def path(self, targets: np.ndarray, row_weights: np.ndarray, costs: Iterable[float]) -> Iterator[Solution]:
        signs = row_signs(targets, row_weights)
        mirrored = len(signs) == 2 and (signs[0] == -signs[1]).all()
        signs = signs[: 1 if mirrored else None]
        weights = np.zeros((len(signs), self._extended.shape[1]))
        duals, margins = np.zeros((2, *signs.shape), np.float32)
        threads = thread_count() if self.rows.size >= _VALUES_WORTH_THREADS else 1
        for c in costs:
            cost = row_costs(c, row_weights)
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
        return lower_bound < (1 - 2 * GAP) * np.minimum(old, new)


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
    warnings.warn(STOPPED_SHORT, stacklevel=1)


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
