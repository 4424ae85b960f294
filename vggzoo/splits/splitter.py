"""Every split that we make. Rows of one group, as the copies of a picture are, never sit on both sides of one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

FOLDS = 5
_HELD_SHARE, _MOST_HELD = 0.1, 50  # of each class; ILSVRC's own validation set has 50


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
    return components(len(columns[0]), np.array(rows, int), np.array(partners, int))


def components(count: int, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A group number for each of `count` rows, in the order of first appearance. Each pair given is in one group."""
    return scipy.sparse.csgraph.connected_components(
        scipy.sparse.coo_array((np.ones(len(ones)), (ones, others)), (count, count)), directed=False
    )[1]


def members_of(groups: np.ndarray, count: int = 0) -> list[np.ndarray]:
    """The rows of each group, for `count` groups at least. Where a row is in several, `groups` is (rows, several)."""
    ends = np.bincount(groups.ravel(), minlength=count).cumsum()
    return np.split(np.argsort(groups, axis=None, kind="stable") // groups[0].size, ends[:-1])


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


def hold_out(labels: Sequence[Hashable], groups: np.ndarray, random: np.random.Generator, most: float = 0.5) -> Split:
    """Test on whole groups that make about a tenth of each class, never more than the share `most`, and never all."""
    members: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for label, group in zip(labels, groups.tolist(), strict=True):
        members[group][label] += 1
    left, names, held = Counter(labels), list(members), []
    enough = {label: size - min(_MOST_HELD, max(1, round(size * _HELD_SHARE))) for label, size in left.items()}
    least = {label: max(1, size * (1 - most)) for label, size in left.items()}
    for index in random.permutation(len(names)):
        own = members[names[index]]
        if any(left[label] > enough[label] for label in own) and all(left[at] - own[at] >= least[at] for at in own):
            held.append(names[index])
            left.subtract(own)
    test = np.isin(groups, held)
    return Split(~test, test)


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
