import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import check_estimator

from vggzoo import LinearSVM
from vggzoo.splits.splitter import folds
from vggzoo.svm.cross_validate import COSTS, SVM, HeldOut, Scorer, cross_validate
from vggzoo.svm.solver import Solver, solver_for


def signs(labels):
    return np.where(labels[:, None] == np.unique(labels), 1, -1).astype(np.int8)


def objectives(weight, bias, rows, targets, costs):
    slack = np.maximum(0, 1 - targets * (rows.astype(float) @ weight.T + bias))
    return ((weight**2).sum(axis=1) + bias**2) / 2 + costs @ slack**2


def oracle(c):
    return LinearSVC(C=c, dual=False, tol=1e-8, max_iter=10_000)


@pytest.mark.parametrize("width", [400, 40], ids=["on the Gram matrix", "on the rows"])
def test_the_sweep_reaches_linear_svcs_objective_for_every_class(clusters, width):
    rows, labels = clusters([300, 150, 40, 7, 2], width)
    weights, solver, targets = compute_sample_weight("balanced", labels), Solver(rows), signs(labels)
    assert (solver._gram is None) == (width == 40)
    for solution in solver.path(targets, weights, COSTS):
        best = oracle(solution.c).fit(rows, labels, sample_weight=weights)
        ours = objectives(*solver.weights(solution.duals), rows, targets, solution.c * weights)
        theirs = objectives(best.coef_, best.intercept_, rows, targets, solution.c * weights)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
        assert np.mean(solution.margins.argmax(axis=1) == best.predict(rows)) >= 0.995


@pytest.mark.filterwarnings("error")
def test_it_converges_on_nearly_equal_rows_and_on_copies_with_different_labels():
    rows, labels = (1 + 0.02 * np.random.default_rng(0).normal(size=(20, 64)).astype(np.float32)) / 8, np.arange(20) % 3
    rows[1] = rows[0]
    solver, targets, best = Solver(rows), signs(labels), oracle(1000).fit(rows, labels)
    *_, solution = solver.path(targets, np.full(20, 10), COSTS)
    ours, theirs = (
        objectives(*fit, rows, targets, np.full(20, 1000))
        for fit in [solver.weights(solution.duals), (best.coef_, best.intercept_)]
    )
    assert (ours < 1.001 * theirs).all()


def unscaled(kind, clusters):
    if kind == "pixels":
        rows, labels = load_digits(return_X_y=True)
        return np.repeat(rows[:300], 2, axis=1), labels[:300] % 3
    if kind == "descriptors":
        rows, labels = clusters([20, 15, 10], 260)
        return 300 * rows, labels
    if kind == "offset":
        return 1e4 + np.random.default_rng(0).normal(size=(60, 130)), np.arange(60) % 3
    rows, labels = {"digits": load_digits, "wine": load_wine}.get(kind, load_breast_cancer)(return_X_y=True)
    return rows * (1e4 if kind == "huge" else 1), labels


@pytest.mark.filterwarnings("error:The SVM stopped", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["digits", "wine", "cancer", "huge", "pixels", "descriptors", "offset"])
def test_unscaled_rows_reach_linear_svcs_objective(kind, clusters):
    rows, labels = unscaled(kind, clusters)
    rows = rows.astype(np.float32)
    fits = [model.fit(rows, labels) for model in (LinearSVM(1, balanced=False), oracle(1))]
    targets = signs(labels)[:, -len(fits[1].coef_) :]
    ours, theirs = (objectives(fit.coef_, fit.intercept_, rows, targets, np.ones(len(rows))) for fit in fits)
    assert (ours < 1.001 * theirs).all()


def test_unscaled_rows_keep_their_weights_and_their_held_out_part():
    rows, labels = load_wine(return_X_y=True)
    rows, train = rows.astype(np.float32), np.arange(len(rows)) % 3 > 0
    solver = solver_for(rows)
    solution = SVM(solver, Scorer(signs(labels)), np.arange(len(rows))).fit(train, np.random.default_rng(0))
    weights = compute_sample_weight("balanced", labels[train])
    best = oracle(solution.c).fit(rows[train], labels[train], sample_weight=weights)
    np.testing.assert_allclose(solution.margins, best.decision_function(rows), atol=0.02)


def test_a_target_of_zero_counts_for_nothing(clusters):
    rows, labels = clusters([60, 60], 30)
    targets = signs(labels)
    targets[::3, 0] = 0
    [solution] = Solver(rows).path(targets, np.ones(len(rows)), [1.0])
    used = targets[:, 0] != 0
    expected = oracle(1).fit(rows[used], targets[used, 0]).decision_function(rows)
    np.testing.assert_allclose(solution.margins[:, 0], expected, atol=0.02)


@pytest.mark.parametrize("width", [400, 40])
def test_held_out_rows_inform_neither_c_nor_the_weights(clusters, width):
    rows, labels = clusters([50, 50, 50], width, noise=5)
    train = np.arange(len(rows)) % 3 > 0
    spoilt_rows, spoilt_labels = rows.copy(), np.where(train, labels, 0)
    spoilt_rows[~train] = rows[0]
    one, other = (
        SVM(Solver(x), Scorer(signs(y)), np.arange(len(x))).fit(train, np.random.default_rng(0))
        for x, y in [(rows, labels), (spoilt_rows, spoilt_labels)]
    )
    assert one.c == other.c
    assert not one.duals[:, ~train].any()
    np.testing.assert_allclose(one.duals, other.duals, atol=1e-4)


def test_c_rises_where_classes_differ_by_little():
    random, labels = np.random.default_rng(0), np.arange(400) % 2
    shared = random.normal(size=400)
    rows = 0.05 * np.stack([shared + 0.4 * labels, shared, 0.1 * random.normal(size=400)], axis=1)
    fitted = LinearSVM().fit(rows, labels)
    assert fitted.C_ >= 10
    assert fitted.score(rows, labels) > LinearSVM(C=0.1).fit(rows, labels).score(rows, labels) + 0.2


def test_near_duplicate_rows_do_not_raise_c(clusters):
    """A held-out copy of a training row rewards learning by heart, which a high C does best."""
    rows, labels = clusters([60, 60], 300, noise=12)
    copies = rows.repeat(3, axis=0) + np.random.default_rng(1).normal(0, 0.002, (360, 300))
    assert LinearSVM((0.1, 100)).fit(rows, labels).C_ == 0.1
    assert LinearSVM((0.1, 100)).fit(copies, labels.repeat(3)).C_ == 0.1


def test_a_rare_class_is_not_drowned(clusters):
    rows, labels = clusters([1000, 1000], 60, noise=3)
    train = np.r_[0:500, 1000:1010]
    recall = {
        flag: LinearSVM(1, balanced=flag).fit(rows[train], labels[train]).score(rows[1010:], labels[1010:])
        for flag in (True, False)
    }
    assert recall[True] > recall[False] + 0.3


def test_two_classes_have_one_margin_as_in_linear_svc(clusters):
    rows, labels = clusters([40, 40], 50)
    names = np.array(["no", "yes"])[labels]
    ours, theirs = LinearSVM(10).fit(rows, names), oracle(10).fit(rows, names)
    np.testing.assert_allclose(ours.decision_function(rows), theirs.decision_function(rows), atol=0.02)
    assert (ours.predict(rows) == theirs.predict(rows)).all()


@pytest.mark.filterwarnings("ignore")
def test_it_passes_scikit_learns_own_checks():
    results = check_estimator(LinearSVM(1.0), on_fail=None)
    assert len(results) > 40
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []


def test_cross_validation_takes_any_classifier_and_agrees_with_scikit_learns(clusters):
    rows, labels = clusters([30] * 3, 20)

    class Logistic:
        def fit(self, train, random):
            self.model = LogisticRegression().fit(rows[train], labels[train])
            return self

        def decision_function(self, chosen):
            return self.model.decision_function(rows[chosen])

    splits = folds(signs(labels), np.arange(90), np.ones(90, bool), np.random.default_rng(0))
    held_out = HeldOut.join([part for part, _ in cross_validate(Logistic(), splits, 0)])
    by_index = [tuple(map(np.flatnonzero, split)) for split in splits]
    expected = cross_val_predict(LogisticRegression(), rows, labels, cv=by_index, method="decision_function")
    np.testing.assert_allclose(held_out.margins, expected[held_out.rows], atol=1e-5)
    assert Scorer(signs(labels)).metrics(held_out)["accuracy"] == np.mean(expected.argmax(axis=1) == labels)
