from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from vggzoo.data.datasets import Dataset, Sample, open_dataset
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


@pytest.mark.parametrize("seed", range(8))
def test_a_group_that_is_most_of_the_data_is_never_held_out(seed):
    samples = tuple(Sample(str(i), "ab"[i % 2], group="large" if i < 50 else str(i)) for i in range(60))
    assert "large" not in {sample.group for sample in choose_pictures(Dataset(Path("data"), samples), seed).val}


@pytest.mark.parametrize("altered", [False, True])
def test_the_copies_of_a_picture_stay_on_one_side(real_data, tmp_path, altered):
    photos = sorted((real_data / "caltech101/101_ObjectCategories").glob("*/*.jpg"))[::150]
    origins = {}
    for number, photo in enumerate(photos):
        image = Image.open(photo).convert("RGB")
        smaller = image.crop((10, 8, image.width - 15, image.height - 5)).resize((200, 150))
        for copy in (image, smaller, image.rotate(6, Image.BILINEAR)) if altered else [image] * 3:
            path = f"{'ab'[number % 2]}/{len(origins) * 37 % 1000}.jpg"
            (tmp_path / path).parent.mkdir(exist_ok=True)
            copy.save(tmp_path / path)
            origins[path] = photo
    for seed in range(3):
        pictures = choose_pictures(open_dataset(tmp_path), seed)
        train, val = ({origins[sample.path] for sample in side} for side in (pictures.train, pictures.val))
        assert (len(val), train & val) == (4, set())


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
