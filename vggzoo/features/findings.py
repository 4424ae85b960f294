"""What there is to learn from a run's held-out predictions, as plain values for `results.json` and the report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vggzoo.features.scoring import HeldOut
from vggzoo.features.task import Task
from vggzoo.splits.splitter import Split, members_of

_SHOWN = 24
_TOP = 5
_MOST_COMPARED = 100


def by_class(task: Task, held_out: HeldOut, scores: np.ndarray) -> list[dict[str, Any]]:
    counts, tested = ((targets > 0).sum(axis=0).tolist() for targets in (task.targets, task.targets[held_out.rows]))
    return [
        {"name": name, "pictures": count, "predictions": predictions, "score": None if np.isnan(score) else score}
        for name, count, predictions, score in zip(task.classes, counts, tested, scores.tolist(), strict=True)
    ]


def confusion(task: Task, held_out: HeldOut) -> list[tuple[int, int, int]]:
    """The cells that are not zero: true class, predicted class, count."""
    truth, predicted = task.targets[held_out.rows].argmax(axis=1), held_out.margins.argmax(axis=1)
    cells = Counter(zip(truth.tolist(), predicted.tolist(), strict=True))
    return [] if task.multi_label else sorted((*cell, count) for cell, count in cells.items())


def worst_mistakes(task: Task, held_out: HeldOut) -> list[dict[str, Any]]:
    """The pictures on which a wrong class leads a true one by most."""
    targets, margins = task.targets[held_out.rows], held_out.margins
    wrong = np.where(targets < 0, margins, -np.inf)
    least_true = np.where(targets > 0, margins, np.inf).min(axis=1)
    lead = wrong.max(axis=1) - np.where(np.isfinite(least_true), least_true, 0)
    worst: dict[int, dict[str, Any]] = {}
    for line in np.argsort(-lead, kind="stable"):
        if lead[line] <= 0 or len(worst) == _SHOWN:
            break
        row = held_out.rows[line]
        mistake = {"predicted": task.classes[wrong[line].argmax()], "lead": round(float(lead[line]), 4)}
        worst.setdefault(row, {"path": task.rows[row].path, "label": task.label(row), **mistake})
    return list(worst.values())


def duplicates(
    task: Task, rows: np.ndarray, splits: Sequence[Split], copies: np.ndarray, contents: Sequence[bytes]
) -> dict[str, Any]:
    """Each held-out picture that has a copy in training, with the closest."""
    closest: dict[int, tuple[bool, float, int]] = {}
    for members in _sets(copies):
        for split in splits:
            tests, trains = members[split.test[members]], members[split.train[members]]
            if len(tests) and len(trains):
                same = {contents[train]: train for train in trains}
                for test in tests:
                    some = [same[contents[test]]] if contents[test] in same else trains[:_MOST_COMPARED]
                    cosines = rows[some] @ rows[test]
                    found = contents[test] in same, min(float(cosines.max()), 1.0), some[cosines.argmax()]
                    closest[test] = max(found, closest.get(test, found))
    pairs = [
        {"test": task.rows[test].path, "train": task.rows[train].path, "cosine": round(cosine, 4), "identical": same}
        for test, (same, cosine, train) in sorted(closest.items(), key=lambda pair: pair[1][:2], reverse=True)
    ]
    identical = sum(pair["identical"] is True for pair in pairs)
    return {"identical": identical, "near": len(pairs) - identical, "pairs": pairs}


def copy_sets(task: Task, copies: np.ndarray) -> dict[str, Any]:
    """How many pictures have copies, and two of each of the largest sets."""
    sets = (list(dict.fromkeys(task.rows[row].path for row in members)) for members in _sets(copies))
    largest = sorted((paths for paths in sets if len(paths) > 1), key=len, reverse=True)
    examples = [[{"path": paths[0]}, {"path": paths[-1]}] for paths in largest[: _SHOWN // 2]]
    return {"pictures": sum(map(len, largest)), "sets": len(largest), "examples": examples}


def _sets(copies: np.ndarray) -> list[np.ndarray]:
    return [members for members in members_of(copies) if len(members) > 1]


def predictions(task: Task, held_out: HeldOut) -> Iterator[dict[str, Any]]:
    """With one label a row, its five best classes. With several, every class, as average precision needs."""
    for row, fold, margins in zip(held_out.rows.tolist(), held_out.folds.tolist(), held_out.margins, strict=True):
        best = np.argsort(-margins, kind="stable")[: None if task.multi_label else _TOP]
        ranking = {"labels": [task.classes[column] for column in best], "margins": margins[best].tolist()}
        yield {"path": task.rows[row].path, "row": row, "fold": fold, "label": task.label(row), **ranking}
