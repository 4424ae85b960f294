"""An honest score: which rows are held out, and how the SVM does on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vggzoo.errors import DataError
from vggzoo.features.fitting import Problem
from vggzoo.features.solver import Solution
from vggzoo.features.task import Task
from vggzoo.splits import splitter
from vggzoo.splits.splitter import Split

_DRAWS = 3


@dataclass(frozen=True)
class Scheme:
    """How a task is scored."""

    description: str
    splits: Sequence[Split]
    ours: bool
    """Whether we made the splits. The saved classifier then learns from every row, and otherwise is the scored one."""


def drawn(task: Task, train: int, test: int | None, random: np.random.Generator) -> Scheme:
    counts = (task.targets > 0).sum(axis=0)
    if counts.min() <= train:
        raise DataError(
            f'The protocol trains on {train} pictures a class and tests on more, but "{task.classes[counts.argmin()]}" '
            f"has {counts.min()}. Check that {task.root} is the benchmark, or leave out --protocol."
        )
    description = f"{_DRAWS} random splits, with {train} training pictures a class"
    return Scheme(description, [splitter.draw(task.targets, train, test, random) for _ in range(_DRAWS)], ours=True)


def own_split(task: Task) -> Scheme | None:
    """The data's own split, if it has labelled rows on both sides of one."""
    for train, test in [(("train", "val"), "test"), (("train",), "val")]:
        split = Split(task.in_split(None, *train), task.in_split(test))
        if split.train.any() and split.test.any():
            used = " and ".join(name for name in train if task.in_split(name).any()) or "the rest"
            return Scheme(f"trained on {used}, scored on {test}", [split], ours=False)
    return None


def cross_validation(task: Task, groups: np.ndarray, random: np.random.Generator) -> Scheme:
    folds = splitter.folds(task.targets, groups, task.labelled, random)
    if not folds:
        raise DataError(
            f"No class in {task.root} has two pictures that are neither copies of one another nor of one group, so "
            "none can be held out. Add other pictures."
        )
    return Scheme(f"{len(folds)}-fold cross-validation", folds, ours=True)


@dataclass(frozen=True)
class HeldOut:
    """A line for each prediction. A row that several splits test has several."""

    rows: np.ndarray
    folds: np.ndarray
    margins: np.ndarray

    def by_fold(self) -> Iterator["HeldOut"]:
        return (self.keep(self.folds == fold) for fold in np.unique(self.folds))

    def keep(self, chosen: np.ndarray) -> "HeldOut":
        return HeldOut(self.rows[chosen], self.folds[chosen], self.margins[chosen])


def run_scheme(
    problem: Problem, scheme: Scheme, labelled: np.ndarray, seed: int
) -> tuple[HeldOut, list[float], Solution]:
    """The held-out predictions, each split's C, and the classifier to keep."""
    parts, costs = [], []
    for fold, split in enumerate(scheme.splits):
        solution = problem.fit(split.train, np.random.default_rng([seed, fold]))
        parts.append((np.flatnonzero(split.test), np.full(split.test.sum(), fold), solution.margins[split.test]))
        costs.append(solution.c)
    if scheme.ours:
        solution = problem.fit(labelled, np.random.default_rng(seed), [sorted(costs)[len(costs) // 2]])
    return HeldOut(*map(np.concatenate, zip(*parts, strict=True))), costs, solution


def class_scores(problem: Problem, held_out: HeldOut) -> np.ndarray:
    """Each class's recall over all held-out predictions, or its mean average precision; NaN if it has none."""
    if not problem.multi_label:
        return problem.by_class(held_out.rows, held_out.margins)
    # Each fold has a classifier of its own, so the margins of two folds cannot be ranked together.
    by_fold = [problem.by_class(part.rows, part.margins) for part in held_out.by_fold()]
    return np.ma.masked_invalid(by_fold).mean(axis=0).filled(np.nan)


def summarise(problem: Problem, held_out: HeldOut) -> dict[str, Any]:
    """The metrics over all held-out predictions, and their deviation between the splits."""

    def metrics(part: HeldOut) -> dict[str, float]:
        scores = class_scores(problem, part)
        mean = float(np.nansum(scores) / max(1, np.isfinite(scores).sum()))
        if problem.multi_label:
            return {"mean_average_precision": mean}
        right = problem.targets[part.rows, part.margins.argmax(axis=1)] > 0
        return {"mean_class_recall": mean, "accuracy": float(right.mean())}

    overall, by_fold = metrics(held_out), list(map(metrics, held_out.by_fold()))
    spread = {name: float(np.std([one[name] for one in by_fold], ddof=1)) for name in overall if len(by_fold) > 1}
    return {"metrics": overall, "spread": spread, "by_split": by_fold}


def score_without_leaks(
    problem: Problem, scheme: Scheme, held_out: HeldOut, groups: np.ndarray
) -> dict[str, Any] | None:
    """The metrics without the held-out rows whose group is trained on. None if there are no such rows."""
    clean = np.array([splitter.without_leaks(split, groups).test for split in scheme.splits])
    kept = held_out.keep(clean[held_out.folds, held_out.rows])
    if len(kept.rows) == len(held_out.rows):
        return None
    metrics = summarise(problem, kept)["metrics"] if len(kept.rows) else {}
    return {"pictures": len(np.unique(kept.rows)), "metrics": metrics}
