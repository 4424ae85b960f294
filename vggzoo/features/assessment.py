"""`--svm`: from descriptors and labels to a score, what lies behind it, and a classifier."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.reading import Reading
from vggzoo.errors import DataError
from vggzoo.features import findings, scoring
from vggzoo.features.classifier import Classifier
from vggzoo.features.descriptor import Settings
from vggzoo.features.fitting import Problem
from vggzoo.features.protocols import Protocol
from vggzoo.features.scoring import HeldOut, Scheme
from vggzoo.features.solver import Solver
from vggzoo.features.task import Task
from vggzoo.runs.folder import write_lines
from vggzoo.runs.sharing import short_path
from vggzoo.splits.copies import find_copies
from vggzoo.splits.neighbours import shortened
from vggzoo.splits.splitter import link

PREDICTIONS = "predictions.jsonl"


@dataclass(frozen=True)
class Assessment:
    task: Task
    held_out: HeldOut
    weight: np.ndarray
    bias: np.ndarray
    findings: dict[str, Any]
    remarks: list[str]

    def save(self, folder: Path, settings: Settings, sha256: Sequence[str], reading: Reading) -> None:
        write_lines(folder / PREDICTIONS, findings.predictions(self.task, self.held_out))
        task = self.task
        Classifier(self.weight, self.bias, task.classes, task.multi_label, settings, sha256, reading).save(folder)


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
    scheme = draws or scoring.own_split(task) or scoring.cross_validation(task, groups, np.random.default_rng(seed))
    learnt = (task.targets[task.labelled if scheme.ours else scheme.splits[0].train] > 0).any(axis=0)
    if learnt.sum() < 2:
        raise DataError(f"Fewer than two classes in {task.root} have a readable picture to train on. Add pictures.")

    problem = Problem(Solver(rows), task.targets, groups, task.multi_label, bool(protocol and protocol.eleven_points))
    held_out, costs, final = scoring.run_scheme(problem, scheme, task.labelled, seed)
    scores = scoring.class_scores(problem, held_out)
    found = {
        **scoring.summarise(problem, held_out),
        "scheme": scheme.description,
        "svm": {"c_by_split": costs, "c": final.c, "trained_on": "all" if scheme.ours else "training split"},
        "classes": findings.by_class(task, held_out, scores),
        "confusion": findings.confusion(task, held_out),
        "mistakes": findings.worst_mistakes(task, held_out),
        "copies": findings.copy_sets(task, copies),
        "duplicates": findings.duplicates(task, rows, scheme.splits, copies, contents),
        "without_leaks": scoring.score_without_leaks(problem, scheme, held_out, together),
    }
    remarks = [*_remarks_on_labels(task, contents), *_remarks(task, scheme, learnt, scores, found)]
    return Assessment(task, held_out, *problem.solver.weights(final.duals), found, remarks)


def _copies(task: Task, rows: np.ndarray, contents: Sequence[bytes], reading: Reading) -> np.ndarray:
    """A number for each row, which the labelled copies of one picture share."""
    labelled, copies = task.labelled, np.arange(len(rows))
    files, hashes = list(compress(task.files, labelled)), list(compress(contents, labelled))
    copies[labelled] = np.flatnonzero(labelled)[find_copies(files, hashes, reading, shortened(rows)[labelled])]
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
    if scheme.ours and any(row.split for row in task.rows):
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
            f"{copies['sets']:,} sets. The report shows some."
        )
    if found["without_leaks"] and not found["without_leaks"]["pictures"]:
        yield "Every held-out picture has a copy or its group in training, so this score says nothing of new pictures."
    if not scheme.ours:
        train, test = ({row.group for row in compress(task.rows, side)} for side in scheme.splits[0])
        if shared := (train & test) - {None}:
            yield f"Groups that lie on both sides of the data's own split: {len(shared)}."
