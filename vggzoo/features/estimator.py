"""The SVM as a scikit-learn estimator."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from vggzoo.errors import DataError, SettingError
from vggzoo.features.classifier import Classifier
from vggzoo.features.extractor import Extractor
from vggzoo.splits.copies import find_copies_among_rows
from vggzoo.svm.cross_validate import COSTS, SVM, Scorer
from vggzoo.svm.solver import solver_for


class LinearSVM(ClassifierMixin, BaseEstimator):
    """`LinearSVC`'s problem, one class against the rest, for rows of any scale. It is quickest on unit length.

    Args:
        C: The cost of a violated margin, or several to choose from on a held-out fifth of the training rows. Rows
            that are all but copies of one another stay on one side.
        balanced: Whether each class weighs the same in all, whatever its number of rows.
        random_state: Decides the held-out fifth.

    `y` is a label for each row, or a matrix of 0 and 1 with a column for each class.

    Example:
        >>> labels = vggzoo.LinearSVM().fit(descriptors, classes).predict(descriptors)
    """

    def __init__(self, C: float | Sequence[float] = COSTS, *, balanced: bool = True, random_state: Any = 0) -> None:
        self.C = C
        self.balanced = balanced
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> "LinearSVM":
        columns = np.asarray(y).shape[1:]
        X, y = validate_data(self, X, y, dtype=np.float32, order="C", multi_output=columns not in [(), (1,)])
        check_classification_targets(y)
        costs = np.atleast_1d(self.C).tolist()
        if not costs or not all(isinstance(c, int | float) and 0 < c < np.inf for c in costs):
            raise SettingError(f"C must be a positive number or several, not {self.C!r}.")
        self.multi_label_ = type_of_target(y) == "multilabel-indicator"
        self.classes_ = np.arange(y.shape[1]) if self.multi_label_ else np.unique(y)
        if len(self.classes_) < 2 or (y.ndim > 1 and not self.multi_label_):
            raise DataError("y must hold more than one class: a label a row, or a column of 0 and 1 for each class.")
        has = y > 0 if self.multi_label_ else y[:, None] == self.classes_
        targets = np.where(has, np.int8(1), np.int8(-1))
        groups = find_copies_among_rows(X, targets) if len(costs) > 1 else np.arange(len(X))
        svm = SVM(solver_for(X), Scorer(targets, self.multi_label_), groups, self.balanced)
        random = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        solution = svm.fit(np.ones(len(X), bool), random, costs)
        self.C_ = solution.c
        return self._with_weights(*svm.solver.weights(solution.duals))

    def decision_function(self, X: Any) -> np.ndarray:
        """Margins, not probabilities: (rows, classes), or for two classes the second one's alone."""
        check_is_fitted(self)
        margins = validate_data(self, X, reset=False) @ self.coef_.T.astype(float) + self.intercept_
        return margins[:, 0] if len(self.coef_) == 1 else margins

    def predict(self, X: Any) -> np.ndarray:
        margins = self.decision_function(X)
        chosen = margins.argmax(axis=1) if margins.ndim > 1 and not self.multi_label_ else (margins > 0).astype(int)
        return chosen if self.multi_label_ else self.classes_[chosen]

    def _with_weights(self, weight: np.ndarray, bias: np.ndarray) -> "LinearSVM":
        if len(weight) == 2 and not self.multi_label_:  # mirror images of one another, and scikit-learn keeps one
            weight, bias = (weight[1:] - weight[:1]) / 2, (bias[1:] - bias[:1]) / 2
        self.coef_, self.intercept_, self.n_features_in_ = weight, bias, weight.shape[1]
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def load_classifier(run: str | os.PathLike[str], *, device: str = "auto", precision: str = "auto") -> Pipeline:
    """Load the classifier that `vggzoo extract --svm` wrote.

    Args:
        run: The run's folder, or its `classifier.safetensors`.
        device, precision: As for `Extractor`.

    Returns:
        A fitted scikit-learn `Pipeline` of an `Extractor` and a `LinearSVM`, from pictures to classes.

    Example:
        >>> labels = vggzoo.load_classifier("runs/photos").predict(["photo.jpg"])
    """
    saved = Classifier.load(Path(run))
    settings = saved.settings
    if settings.box:
        raise SettingError(
            f"The classifier in {run} needs a box with each picture. Use `vggzoo predict` with a CSV list."
        )
    options = {name: getattr(settings, name) for name in ("layer", "scales", "combine", "flip")}
    extractor = Extractor(settings.models, **options, device=device, precision=precision)
    extractor.reading_ = saved.reading
    saved.check(extractor._describer())
    svm = LinearSVM()
    svm.classes_, svm.multi_label_ = np.array(saved.classes), saved.multi_label
    return make_pipeline(extractor, svm._with_weights(saved.weight, saved.bias))
