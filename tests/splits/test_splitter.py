import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vggzoo.splits.splitter import Split, draw, folds, hold_out, link, without_leaks


def signs(labels, classes):
    return np.where(np.array(labels)[:, None] == np.arange(classes), 1, -1)


def test_groups_chain_through_either_column():
    groups = link(["a", "a", "b", "c", "d", "e"], [None, "x", "x", None, None, "y"])
    assert [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)] == [[0, 1, 2], [3], [4], [5]]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=60))
def test_folds_never_part_a_group_and_test_no_row_twice(rows):
    labels, groups = map(np.array, zip(*rows, strict=True))
    splits = folds(signs(labels, 4), groups, np.ones(len(rows), bool), np.random.default_rng(0))
    shared = np.array([len(set(groups[labels == label])) > 1 for label in labels])
    assert (sum(split.test for split in splits) == shared).all()
    for train, test in splits:
        assert test.any()
        assert not (train & test).any()
        assert not set(groups[train]) & set(groups[test])


def test_folds_are_stratified_and_a_lone_picture_is_always_trained_on():
    labels = np.repeat([0, 1, 2, 3], [100, 10, 2, 1])
    splits = folds(signs(labels, 4), np.arange(113), np.ones(113, bool), np.random.default_rng(0))
    counts = np.array([np.bincount(labels[split.test], minlength=4) for split in splits])
    assert counts[:, :2].tolist() == [[20, 2]] * 5
    assert sorted(counts[:, 2]) == [0, 0, 0, 1, 1]
    assert not counts[:, 3].any()


def test_caltechs_rule_takes_30_and_up_to_50():
    labels = np.repeat([0, 1], [200, 31])
    train, test = draw(signs(labels, 2), 30, 50, np.random.default_rng(0))
    assert (np.bincount(labels[train]).tolist(), np.bincount(labels[test]).tolist()) == ([30, 30], [50, 1])
    assert not (train & test).any()


def test_a_copy_of_a_training_picture_is_not_tested():
    split = Split(np.array([True, False, False]), np.array([False, True, True]))
    assert without_leaks(split, np.array([0, 0, 1])).test.tolist() == [False, False, True]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=60))
def test_a_hold_out_parts_no_group_and_leaves_every_class_a_row(rows):
    labels, groups = map(np.array, zip(*rows, strict=True))
    train, test = hold_out(labels.tolist(), groups, np.random.default_rng(0))
    assert (train != test).all()
    assert not set(groups[train]) & set(groups[test])
    assert set(labels[train]) == set(labels)


def test_a_hold_out_is_a_tenth_of_each_class_and_at_most_50():
    labels = np.repeat([0, 1, 2, 3], [1000, 100, 2, 1])
    _, test = hold_out(labels.tolist(), np.arange(len(labels)), np.random.default_rng(0))
    assert np.bincount(labels[test], minlength=4).tolist() == [50, 10, 1, 0]
