from collections import Counter
from pathlib import Path

import pytest

from vggzoo.data.datasets import Dataset, Sample
from vggzoo.errors import DataError
from vggzoo.training.pictures import choose_pictures


def chosen(samples):
    return choose_pictures(Dataset(Path("data"), tuple(samples)), 0)


def test_without_a_val_split_a_tenth_is_held_out_and_the_test_split_is_left_alone():
    sizes = {("a", "train"): 40, ("b", "train"): 20, ("c", "train"): 1, ("a", "test"): 5}
    pictures = chosen(Sample(f"{s}/{c}/{i}", c, s) for (c, s), size in sizes.items() for i in range(size))
    assert Counter(sample.label for sample in pictures.val) == {"a": 4, "b": 2}
    assert Counter(sample.label for sample in pictures.train) == {"a": 36, "b": 18, "c": 1}


def test_a_class_that_only_validation_has_is_refused():
    with pytest.raises(DataError, match='"c"'):
        chosen(Sample(f"{s}/{c}", c, s) for s, classes in (("train", "ab"), ("val", "abc")) for c in classes)


def test_a_group_stays_on_one_side():
    pictures = chosen(Sample(str(i), "ab"[i % 2], group=f"patient {i // 5}") for i in range(60))
    assert pictures.val
    assert not {sample.group for sample in pictures.val} & {sample.group for sample in pictures.train}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (Sample("1", "b", "train"), "one class"),
        (Sample("1", "a", "val"), "two splits"),
        (Sample("3", "a", "test"), "too few"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(extra, message):
    with pytest.raises(DataError, match=message):
        chosen([Sample("1", "a", "train"), Sample("2", "b", "train"), extra])
