"""Splits that we make. Rows of one group, as identical files are, never sit on both sides of one."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FOLDS = 5


class Split(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    """Like `train`, a flag for each row."""


def link(*columns: Sequence[Hashable | None]) -> np.ndarray:
    """A group number for each row. Rows that share a value in any column are one group; None is shared with none."""
    rows, partners = [], []
    for column in columns:
        first: dict[Hashable, int] = {}
        for row, value in enumerate(column):
            if value is not None and first.setdefault(value, row) != row:
                rows.append(row)
                partners.append(first[value])
    graph = coo_array((np.ones(len(rows)), (rows, partners)), shape=(len(columns[0]),) * 2)
    return connected_components(graph, directed=False)[1]


def folds(targets: np.ndarray, groups: np.ndarray, among: np.ndarray, random: np.random.Generator) -> list[Split]:
    """Stratified cross-validation of the rows `among`: each class's groups are dealt round the folds.

    A class that has one group only is never tested, since nothing would be left to learn it from.
    """
    rows = np.flatnonzero(among)
    names, member_of = np.unique(groups[rows], return_inverse=True)
    has = np.zeros((len(names), targets.shape[1]), bool)
    positive_rows, positive_classes = np.nonzero(targets[rows] > 0)
    has[member_of[positive_rows], positive_classes] = True
    counts = has.sum(axis=0)

    # A row is tested if it has a class that others have too, or no class at all.
    tested = np.ones(len(rows), bool)
    tested[positive_rows] = False
    tested[positive_rows[counts[positive_classes] > 1]] = True
    waiting = np.isin(np.arange(len(names)), member_of[tested])
    fold_of, dealt = np.full(len(names), -1), 0
    for column in [*np.argsort(counts, kind="stable"), None]:  # rare classes first, and last the rows of no class
        hand = random.permutation(np.flatnonzero(waiting if column is None else waiting & has[:, column]))
        waiting[hand], fold_of[hand] = False, (dealt + np.arange(len(hand))) % FOLDS
        dealt += len(hand)

    row_fold, row_tested = np.full(len(groups), -1), np.zeros(len(groups), bool)
    row_fold[rows], row_tested[rows] = fold_of[member_of], tested
    in_folds = (row_fold == fold for fold in range(min(FOLDS, dealt)))
    return [Split(among & ~in_fold, in_fold & row_tested) for in_fold in in_folds if (among & ~in_fold).any()]


def draw(targets: np.ndarray, train: int, test: int | None, random: np.random.Generator) -> Split:
    """Caltech's rule: so many rows of each class to train on, and up to so many of the rest to test on."""
    split = Split(*np.zeros((2, len(targets)), bool))
    for column in targets.T:
        rows = random.permutation(np.flatnonzero(column > 0))
        split.train[rows[:train]] = True
        split.test[rows[train:][:test]] = True
    return split


def without_leaks(split: Split, groups: np.ndarray) -> Split:
    """Leave out the test rows whose group is trained on."""
    return Split(split.train, split.test & ~np.isin(groups, groups[split.train]))
