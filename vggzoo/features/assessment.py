"""`--svm`: from descriptors and labels to a score, what lies behind it, and a classifier."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from vggzoo.data.images import Reading
from vggzoo.errors import DataError
from vggzoo.features.protocols import Protocol, Task
from vggzoo.runs.results import short_path
from vggzoo.splits.copies import find_copies, shortened
from vggzoo.splits.splitter import Split, draw, folds, link, members_of, without_leaks
from vggzoo.svm.cross_validate import SVM, HeldOut, Scorer, cross_validate
from vggzoo.svm.solver import Solver

_DRAWS = 3
_SHOWN = 24
_TOP = 5
_MOST_COMPARED = 100


@dataclass(frozen=True)
class Scheme:
    """How a task is scored."""

    description: str
    splits: Sequence[Split]
    ours: bool
    """Whether we made the splits. The saved classifier then learns from every row, and otherwise is the scored one."""


def random_splits(task: Task, train: int, test: int | None, random: np.random.Generator) -> Scheme:
    counts = (task.targets > 0).sum(axis=0)
    if counts.min() <= train:
        raise DataError(
            f'The protocol trains on {train} pictures a class and tests on more, but "{task.classes[counts.argmin()]}" '
            f"has {counts.min()}. Check that {task.root} is the benchmark, or leave out --protocol."
        )
    description = f"{_DRAWS} random splits, with {train} training pictures a class"
    return Scheme(description, [draw(task.targets, train, test, random) for _ in range(_DRAWS)], ours=True)


def _own_split(task: Task) -> Scheme | None:
    """The data's own split, if it has labelled rows on both sides of one."""
    for train, test in [(("train", "val"), "test"), (("train",), "val")]:
        split = Split(task.in_split(None, *train), task.in_split(test))
        if split.train.any() and split.test.any():
            used = " and ".join(name for name in train if task.in_split(name).any()) or "the rest"
            return Scheme(f"trained on {used}, scored on {test}", [split], ours=False)
    return None


def _in_folds(task: Task, groups: np.ndarray, random: np.random.Generator) -> Scheme:
    if not (splits := folds(task.targets, groups, task.labelled, random)):
        raise DataError(
            f"No class in {task.root} has two pictures that are neither copies of one another nor of one group, so "
            "none can be held out. Add other pictures."
        )
    return Scheme(f"{len(splits)}-fold cross-validation", splits, ours=True)


class Assessment(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    predictions: Iterator[dict[str, Any]]
    findings: dict[str, Any]
    """Fields of `ExtractionResults`."""
    remarks: list[str]


def assess(
    task: Task,
    rows: np.ndarray,
    contents: Sequence[bytes],
    reading: Reading,
    protocol: Protocol | None,
    draws: Scheme | None,
    seed: int,
) -> Assessment:
    """Score on the protocol's `draws`, or else on the data's own split, or else by cross-validation."""
    copies = _copies(task, rows, contents, reading)
    together = link(copies.tolist(), [row.group for row in task.rows])
    groups = link(contents) if protocol else together  # the paper looks for no copies
    scheme = draws or _own_split(task) or _in_folds(task, groups, np.random.default_rng(seed))
    learnt = (task.targets[task.labelled if scheme.ours else scheme.splits[0].train] > 0).any(axis=0)
    if learnt.sum() < 2:
        raise DataError(f"Fewer than two classes in {task.root} have a readable picture to train on. Add pictures.")

    scorer = Scorer(task.targets, task.multi_label, bool(protocol and protocol.eleven_points))
    svm, parts, costs = SVM(Solver(rows), scorer, groups), [], []
    for part, final in cross_validate(svm, scheme.splits, seed):
        parts.append(part)
        costs.append(final.c)
    if scheme.ours:
        final = svm.fit(task.labelled, np.random.default_rng(seed), [sorted(costs)[len(costs) // 2]])
    held_out = HeldOut.join(parts)
    scores = scorer.class_scores(held_out)
    found = {
        **scorer.summary(held_out),
        "scheme": scheme.description,
        "svm": {"c_by_split": costs, "c": final.c, "trained_on": "all" if scheme.ours else "training split"},
        "classes": _by_class(task, held_out, scores),
        "confusion": _confusion(task, held_out),
        "mistakes": _worst_mistakes(task, held_out),
        "copies": _copy_sets(task, copies),
        "duplicates": _leaked_pairs(task, rows, scheme.splits, copies, contents),
        "without_leaks": _without_leaks(scorer, scheme, held_out, together),
    }
    remarks = [*_remarks_on_labels(task, contents), *_remarks(task, scheme, learnt, scores, found)]
    return Assessment(*svm.solver.weights(final.duals), _predictions(task, held_out), found, remarks)


def _without_leaks(scorer: Scorer, scheme: Scheme, held_out: HeldOut, groups: np.ndarray) -> dict[str, Any] | None:
    """The metrics without the held-out rows whose group is trained on. None if there are no such rows."""
    clean = np.array([without_leaks(split, groups).test for split in scheme.splits])
    kept = held_out.keep(clean[held_out.folds, held_out.rows])
    if len(kept.rows) == len(held_out.rows):
        return None
    return {"pictures": len(np.unique(kept.rows)), "metrics": scorer.metrics(kept) if len(kept.rows) else {}}


def _copies(task: Task, rows: np.ndarray, contents: Sequence[bytes], reading: Reading) -> np.ndarray:
    """A number for each row, which the labelled copies of one picture share."""
    labelled, copies = task.labelled, np.arange(len(rows))
    files, hashes = list(compress(task.files, labelled)), list(compress(contents, labelled))
    labels = [row.tobytes() for row in task.targets[labelled]]
    copies[labelled] = np.flatnonzero(labelled)[find_copies(files, hashes, labels, reading, shortened(rows)[labelled])]
    return copies


def _remarks_on_labels(task: Task, contents: Sequence[bytes]) -> Iterator[str]:
    if unlabelled := np.count_nonzero(~task.labelled):
        yield f"Pictures without a label, described but neither learnt nor scored: {unlabelled}."
    if task.multi_label:
        return
    first: dict[object, int] = {}
    copies = (
        (first.setdefault((contents[row], task.rows[row].box), row), row)
        for row in np.flatnonzero(task.labelled).tolist()
    )
    if clashes := [(one, other) for one, other in copies if one != other and task.label(one) != task.label(other)]:
        one, other = (short_path(task.rows[row].path) for row in clashes[0])
        yield f"Identical files with different labels: {len(clashes)}, such as {one} and {other}."


def _remarks(
    task: Task, scheme: Scheme, learnt: np.ndarray, scores: np.ndarray, found: dict[str, Any]
) -> Iterator[str]:
    for flags, remark in [
        (~learnt, "Classes with no picture to train on"),
        (np.isnan(scores), "Classes left out of the score, since none of their pictures could be held out"),
    ]:
        if flags.any():
            yield f"{remark}: {', '.join(compress(task.classes, flags))}."
    if scheme.ours and any(row.split in ("val", "test") for row in task.rows):
        yield "The data's own split is not used: it lacks readable, labelled pictures on one side."
    duplicates, copies = found["duplicates"], found["copies"]
    if duplicates["pairs"]:
        yield (
            f"Held-out pictures with a copy in training: {duplicates['identical']} identical and {duplicates['near']} "
            "altered. The report shows them."
        )
    elif copies["sets"]:
        yield (
            f"Copies of one picture were kept on one side of each split: {copies['pictures']:,} files, in "
            f"{copies['sets']:,} set{'s' * (copies['sets'] > 1)}. The report shows some."
        )
    if found["without_leaks"] and not found["without_leaks"]["pictures"]:
        yield "Every held-out picture has a copy or its group in training, so this score says nothing of new pictures."
    if not scheme.ours:
        train, test = ({row.group for row in compress(task.rows, side)} for side in scheme.splits[0])
        if shared := (train & test) - {None}:
            yield f"Groups that lie on both sides of the data's own split: {len(shared)}."


def _by_class(task: Task, held_out: HeldOut, scores: np.ndarray) -> list[dict[str, Any]]:
    counts, tested = ((targets > 0).sum(axis=0).tolist() for targets in (task.targets, task.targets[held_out.rows]))
    return [
        {"name": name, "pictures": count, "predictions": predictions, "score": None if np.isnan(score) else score}
        for name, count, predictions, score in zip(task.classes, counts, tested, scores.tolist(), strict=True)
    ]


def _confusion(task: Task, held_out: HeldOut) -> list[tuple[int, int, int]]:
    """The cells that are not zero: true class, predicted class, count."""
    truth, predicted = task.targets[held_out.rows].argmax(axis=1), held_out.margins.argmax(axis=1)
    cells = Counter(zip(truth.tolist(), predicted.tolist(), strict=True))
    return [] if task.multi_label else sorted((*cell, count) for cell, count in cells.items())


def _worst_mistakes(task: Task, held_out: HeldOut) -> list[dict[str, Any]]:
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


def _leaked_pairs(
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


def _copy_sets(task: Task, copies: np.ndarray) -> dict[str, Any]:
    """How many pictures have copies, and two of each of the largest sets."""
    sets = (list(dict.fromkeys(task.rows[row].path for row in members)) for members in _sets(copies))
    largest = sorted((paths for paths in sets if len(paths) > 1), key=len, reverse=True)
    examples = [[{"path": paths[0]}, {"path": paths[-1]}] for paths in largest[: _SHOWN // 2]]
    return {"pictures": sum(map(len, largest)), "sets": len(largest), "examples": examples}


def _sets(copies: np.ndarray) -> list[np.ndarray]:
    return [members for members in members_of(copies) if len(members) > 1]


def _predictions(task: Task, held_out: HeldOut) -> Iterator[dict[str, Any]]:
    """With one label a row, its five best classes. With several, every class, as average precision needs."""
    for row, fold, margins in zip(held_out.rows.tolist(), held_out.folds.tolist(), held_out.margins, strict=True):
        best = np.argsort(-margins, kind="stable")[: None if task.multi_label else _TOP]
        ranking = {"labels": [task.classes[column] for column in best], "margins": margins[best].tolist()}
        yield {"path": task.rows[row].path, "row": row, "fold": fold, "label": task.label(row), **ranking}
