import os
import re
import unicodedata
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.data.pictures import RED_FOR_BLUE, STORE, difference, exif, save, scene, tree
from vggzoo.data.datasets import find_images, open_dataset
from vggzoo.data.images import UnreadableImage, read_image, read_scaled
from vggzoo.errors import DataError

CAFE, CAFE_ON_A_MAC = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))

# Each picture's path, with the label and the split that it should get. A dash is none.
LAYOUTS = {
    "flat": "a.jpg - -, b.JFIF - -",
    "classes": "007/a.jpg 007 -, NA/a.jpg NA -, 猫/a.jpg 猫 -",
    "nested": "cat/2019/a.jpg cat -, cat/2020/a.jpg cat -, dog/2019/a.jpg dog -, dog/a.jpg dog -",
    "loose pictures": "a.jpg - -, cat/a.jpg cat -, dog/a.jpg dog -",
    "splits": "Train/cat/a.jpg cat train, valid/cat/a.jpg cat val, validation/ox/a.jpg ox val, TEST/ox/a.jpg ox test",
    "train alone": "train/cat/a.jpg cat train, train/dog/a.jpg dog train",
    "unlabelled test": "train/cat/a.jpg cat train, train/dog/a.jpg dog train, test/a.jpg - test",
    "unknown test": "train/cat/a.jpg cat train, train/dog/a.jpg dog train, test/unknown/a.jpg - test",
    "unknown as a class": "train/cat/a.jpg cat train, train/unknown/a.jpg unknown train, val/unknown/a.jpg unknown val",
    "unlabelled splits": "train/a.jpg - train, test1/a.jpg - test",
    "train as a class": "bus/a.jpg bus -, train/a.jpg train -",
    "train as a class in train": "train/bus/a.jpg bus train, train/train/a.jpg train train, val/train/a.jpg train val",
    "classes like splits": "toy_train/a.jpg toy_train -, steam_train/a.jpg steam_train -, test_tube/a.jpg test_tube -",
    "numbered classes": "test1/a.jpg test1 -, test2/a.jpg test2 -",
    "valid as a class": "invalid/a.jpg invalid -, valid/a.jpg valid -",
    "longer split names": "training_set/cat/a.jpg cat train, test_set/cat/a.jpg cat test",
    "unpacked twice": "seg_train/seg_train/sea/a.jpg sea train, seg_test/seg_test/sea/a.jpg sea test",
    "splits within classes": "cat/train/a.jpg cat train, cat/test/a.jpg cat test, dog/train/a.jpg dog train",
    "a level too high": "pets/train/cat/a.jpg cat train, pets/val/cat/a.jpg cat val",
    "no extension": "cat/a cat -, dog/a.download dog -, dog/b.txt dog -",
}


def described(dataset):
    return {(sample.path, sample.label or "-", sample.split or "-") for sample in dataset.samples}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_give_labels_and_splits(tmp_path, layout):
    expected = {tuple(picture.split()) for picture in LAYOUTS[layout].split(",")}
    assert described(open_dataset(tree(tmp_path, *(path for path, _, _ in expected)))) == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (".hidden.jpg", "no pictures in"),
        ("a.jpg b.jpg", "have no labels"),
        ("cat/a.jpg", 'one class, "cat". At least two'),
        ("train/cat/a.jpg val/cat/a.jpg", 'one class, "cat". At least two'),
        ("pets/cat/a.jpg pets/dog/a.jpg", "Did you mean {root}/pets?"),
        ("all/pets/cat/a.jpg all/pets/dog/a.jpg", "Did you mean {root}/all/pets?"),
        ("pets/train/cat/a.jpg pets/val/cat/a.jpg plots/a.png", "Did you mean {root}/pets?"),
        ("train/cat/a.jpg val/cat/a.jpg extra/a.jpg", 'Move "extra" out'),
        ("train/a.jpg train/cat/a.jpg train/dog/a.jpg extra/a.jpg", 'Move "extra" out'),
        ("train/Cat/a.jpg train/dog/a.jpg val/cat/a.jpg val/dog/a.jpg", '"Cat" in train and "cat" in val'),
        ("train/cat/a.jpg train/dog/a.jpg test/batch_1/a.jpg", "no class of test is in train"),
    ],
)
def test_a_folder_that_cannot_teach_a_classifier_says_why(tmp_path, paths, message):
    with pytest.raises(DataError, match=re.escape(message.format(root=tmp_path))):
        open_dataset(tree(tmp_path, *paths.split())).require_classes()


@pytest.mark.parametrize(("name", "message"), [("missing", "no such file"), ("a.png", "neither a folder nor")])
def test_data_that_is_no_folder_or_list_is_refused(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        open_dataset(tree(tmp_path, "a.png") / name)


def test_a_subset_holds_the_splits_named(tmp_path):
    dataset = open_dataset(tree(tmp_path, "train/b/1.jpg", "val/a/2.jpg", "test/c/3.jpg")).subset("train", "val")
    assert [dataset.file(sample) for sample in dataset.samples] == [
        tmp_path / "train/b/1.jpg",
        tmp_path / "val/a/2.jpg",
    ]
    assert dataset.classes == ("a", "b")


def test_what_cannot_be_read_is_listed_so_that_it_is_reported(tmp_path):
    tree(tmp_path, "cat/a.jpg")
    (tmp_path / "cat/b.CR2").write_bytes(b"II*\0")
    (tmp_path / "cat/c.jpg").symlink_to("gone")
    (tmp_path / "dog").symlink_to("unmounted/dog")
    dataset = open_dataset(tmp_path)
    assert [sample.path for sample in dataset.samples] == ["dog", "cat/a.jpg", "cat/b.CR2", "cat/c.jpg"]
    for sample in (dataset.samples[0], *dataset.samples[2:]):
        with pytest.raises(UnreadableImage):
            read_image(dataset.file(sample))


def test_links_are_followed_and_each_folder_is_listed_once(tmp_path):
    root = tree(tmp_path, "pets/cat/a.jpg", "pets/dog/a.jpg", "elsewhere/a.jpg", "unrelated/a.jpg") / "pets"
    links = {"bird": "../elsewhere", "cat/up": "..", "cat/far": "../..", "cat/dog": "../dog", "dog/self": "self"}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert [sample.path for sample in open_dataset(root).samples] == ["bird/a.jpg", "cat/a.jpg", "dog/a.jpg"]


def test_order_does_not_depend_on_the_file_system(tmp_path, monkeypatch):
    paths = ["B/a.jpg", "a/10.jpg", "a/9.jpg", "a/x/1.jpg", f"{CAFE_ON_A_MAC}/a.jpg", "cafz/a.jpg"]
    expected = [*paths[:4], paths[5], paths[4]]
    assert [sample.path for sample in open_dataset(tree(tmp_path, *paths)).samples] == expected
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: nullcontext(list(scandir(path))[::-1]))
    assert [sample.path for sample in open_dataset(tmp_path).samples] == expected


def test_a_dirtied_copy_gives_the_same_labels_and_pixels(tmp_path):
    clean, dirty = tmp_path / "clean", tmp_path / "dirty"
    colour, grey = scene(), scene(seed=1)[..., 0]
    ink = np.dstack([0 * grey, 255 - grey])
    palette = Image.fromarray(colour).quantize(64)
    copies = {
        f"train/{CAFE}/0.png": (colour, f"Train/{CAFE_ON_A_MAC}/0.JPG", STORE[6](colour), "PNG", {"exif": exif(6)}),
        f"train/{CAFE}/1.png": (grey, f"Train/{CAFE_ON_A_MAC}/1.TIF", grey.astype("u2") * 257, "TIFF", {}),
        f"train/{CAFE}/2.png": (grey, f"Train/{CAFE_ON_A_MAC}/more/2", ink, "PNG", {}),
        "train/tea room/3.png": (
            colour,
            "Train/tea room/3.png",
            colour[..., ::-1],
            "PNG",
            {"icc_profile": RED_FOR_BLUE},
        ),
        "train/tea room/4.png": (grey, "Train/tea room/4.tiff", grey.astype("f4") / 255, "TIFF", {}),
        f"val/{CAFE}/5.png": (colour, f"validation/{CAFE}/5.webp", colour, "WEBP", {"lossless": True}),
        "val/tea room/6.png": (palette.convert("RGB"), "../linked/6.gif", palette, "GIF", {}),
    }
    for name, (pixels, dirty_name, stored, kind, options) in copies.items():
        save(clean / name, pixels)
        save(dirty / dirty_name, stored, kind, **options)
    (dirty / "validation/tea room").symlink_to(tmp_path / "linked")
    (dirty / "Train/tea room/loop").symlink_to(dirty)
    tree(
        dirty, "__MACOSX/Train/a.png", "Train/.ipynb_checkpoints/a.png", "Train/tea room/._3.png", "Train/@eaDir/a.png"
    )
    for junk in ("Thumbs.db", ".DS_Store", "README", "notes.txt", "desktop.ini", "clip.mov"):
        for folder in ("", "Train", "Train/tea room"):
            (dirty / folder / junk).write_text("BMW and P1 results")

    expected, found = open_dataset(clean), open_dataset(dirty)
    found.require_classes()
    assert found.classes == (CAFE, "tea room")
    for one, other in zip(expected.samples, found.samples, strict=True):
        assert (one.label, one.split) == (other.label, other.split)
        assert difference(read_scaled(expected.file(one), [24]), read_scaled(found.file(other), [24])) == 0


NAMES = st.sampled_from(["train", "Valid", "test", "cat", CAFE_ON_A_MAC, "[b]a b", "images", ".git", "__MACOSX"])


@given(st.sets(st.lists(NAMES, max_size=3).map(tuple), max_size=6))
def test_any_tree_gives_each_visible_picture_once_or_our_error(folders):
    paths = {"/".join([*folder, "a.png"]) for folder in folders}
    visible = sorted(path for path in paths if ".git" not in path and "__MACOSX" not in path)
    with TemporaryDirectory() as root:
        tree(Path(root), *paths)
        try:
            dataset = open_dataset(root)
        except DataError as error:
            assert root in str(error)
            assert not visible or re.search("train|Valid|test", "".join(visible))
            return
        assert sorted(sample.path for sample in dataset.samples) == visible
        assert all(
            sample.label in (None, *sample.path.replace(CAFE_ON_A_MAC, CAFE).split("/")) for sample in dataset.samples
        )
        with suppress(DataError):
            dataset.require_classes()


def test_images_are_found_in_files_folders_and_lists_each_once(tmp_path):
    tree(tmp_path, "z.png", "odd/train/a/1.jpg", "odd/val/2.jpg", "odd/extra/3.jpg", "y.png")
    (tmp_path / "list.csv").write_text("path,label\ny.png,a\ny.png,b\nz.png,a\n")
    found = find_images([tmp_path / "z.png", str(tmp_path / "odd"), tmp_path / "list.csv"])
    assert [path.name for path in found] == ["z.png", "3.jpg", "1.jpg", "2.jpg", "y.png"]
    with pytest.raises(DataError, match="no such file"):
        find_images([tmp_path / "missing.jpg"])


def test_caltech_101_has_its_classes_and_its_stray_file_is_a_picture(real_data):
    dataset = open_dataset(real_data / "caltech101/101_ObjectCategories")
    assert len(dataset.classes) == 102
    assert ("BACKGROUND_Google/tmp", "BACKGROUND_Google", "-") in described(dataset)
    assert read_image(dataset.root / "BACKGROUND_Google/tmp").size == (184, 140)
