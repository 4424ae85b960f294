"""Which files and rows are taken for copies, and which are not."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.pictures import tinted
from tests.splits.copies import ALTERATIONS, altered, caltech_photos
from vggzoo import LinearSVM
from vggzoo.data.files import contents_of
from vggzoo.data.images import AS_SEEN
from vggzoo.features.extract import write_digits
from vggzoo.splits.alignment import SIDE, agreement
from vggzoo.splits.copies import find_copies, find_copies_among_rows


def copies_of(files, labels=None):
    labels = labels or [file.parent.name for file in files]
    return find_copies(files, [content.sha256 for content in contents_of(files)], labels, AS_SEEN).tolist()


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_without_descriptors_each_kind_of_copy_is_found_and_no_other_pair(real_data, tmp_path, alteration):
    photos = caltech_photos(real_data, 40)
    found = copies_of([*photos, *(altered(photo, alteration, tmp_path / f"{n}.jpg") for n, photo in enumerate(photos))])
    assert found[:40] == list(range(40))
    assert all(own == photo or own >= 40 for photo, own in enumerate(found[40:]))
    assert sum(own < 40 for own in found[40:]) >= 38


def test_a_drawing_that_brightening_washed_out_agrees_with_its_crop_and_not_with_a_dull_photo(real_data):
    def thumbnail(name, alteration="recompressed"):
        with Image.open(next(real_data.glob(f"caltech101/*/{name}.jpg"))) as image:
            altered = ALTERATIONS[alteration](image.convert("RGB"))
        return np.asarray(altered.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("L"))

    ones = [thumbnail("cup/image_0001", "brightened"), thumbnail("scissors/image_0012")]
    others = [thumbnail("cup/image_0001", "cropped"), thumbnail("schooner/image_0018")]
    copy, stranger = agreement(np.stack(ones), np.stack(others))
    assert (copy > 0.5, stranger) == (True, 0)


def test_distinct_photos_of_one_class_and_distinct_digits_are_not_merged(real_data, tmp_path):
    write_digits(tmp_path)
    for files in (real_data.glob("caltech101/*/sunflower/*.jpg"), tmp_path.glob("*/*.png")):
        found = copies_of(sorted(files))
        assert len(set(found)) >= 0.97 * len(found) > 20


def test_roboflows_names_tell_what_the_pixels_do_not(tmp_path):
    names = ["a/p1_jpg.rf.0a1b.jpg", "a/p1_jpg.rf.ffe2.jpg", "a/p10_jpg.rf.0a1b.jpg", "a/p1.jpg", "b/p1_jpg.rf.77.jpg"]
    assert copies_of([tinted(tmp_path / name, 0, seed) for seed, name in enumerate(names)]) == [0, 0, 1, 2, 3]


def test_roboflows_names_link_a_class_across_the_folders_of_splits(tmp_path):
    names = ["train/p1_jpg.rf.0a1b.jpg", "test/p1_jpg.rf.ffe2.jpg", "test/p2_jpg.rf.0a1b.jpg"]
    assert copies_of([tinted(tmp_path / name, 0, seed) for seed, name in enumerate(names)], "aaa") == [0, 0, 1]


def test_grey_copies_and_screenshots_are_found(real_data, tmp_path):
    photos = sorted(real_data.glob("voc2007/*/JPEGImages/*.jpg"))[:40]
    for number, image in enumerate(map(Image.open, photos)):
        (ImageOps.pad(image, (360, 780)) if number % 2 else image.convert("L")).save(tmp_path / f"{number:02}.jpg")
    found = copies_of([*photos, *sorted(tmp_path.iterdir())], "a" * 80)
    assert found[:40] == list(range(40))
    assert sum(own == photo for photo, own in enumerate(found[40:])) >= 38


def test_a_fixed_cameras_pictures_of_different_things_are_not_copies_but_their_own_copies_are(real_data, tmp_path):
    background, *things = caltech_photos(real_data, 41)
    for number, thing in enumerate(things):
        scene = Image.open(background).convert("RGB").resize((480, 360))
        scene.paste(Image.open(thing).resize((120, 120)), (180, 120))
        scene.save(tmp_path / f"{number:02}.jpg")
    scene.resize((240, 180)).save(tmp_path / "small.jpg")
    found = copies_of(sorted(tmp_path.iterdir()), "ab" * 20 + "b")
    assert (len(set(found)) >= 37, found[-1]) == (True, found[-2])


def test_a_name_that_a_whole_export_shares_tells_nothing(tmp_path):
    files = [tinted(tmp_path / f"image_jpg.rf.{seed:032x}.jpg", 0, seed) for seed in range(60)]
    assert copies_of(files) == list(range(60))


@pytest.mark.parametrize("others", [0, 8])
def test_identical_files_are_copies_and_unreadable_ones_are_not(tmp_path, others):
    files = [tinted(tmp_path / f"{seed}.png", 0, seed) for seed in range(1 + others)]
    shutil.copy(files[0], tmp_path / "same.png")
    for name in ("x.png", "y.png"):
        (tmp_path / name).write_text(name)
    found = copies_of([*files, *(tmp_path / name for name in ("same.png", "x.png", "y.png"))])
    assert found == [*range(1 + others), 0, 1 + others, 2 + others]


@pytest.mark.parametrize("count", [600, 5000])
def test_near_duplicate_rows_are_found_and_no_others(clusters, count):
    rows, _ = clusters([count], 200)
    rows[300:340] = rows[:40] + np.random.default_rng(1).normal(0, 0.002, (40, 200))
    rows[101], rows[501] = rows[100], rows[500]
    found = find_copies_among_rows(rows, np.where(np.arange(count)[:, None] % 2 == [0, 1], 1, -1))
    assert found[300:340].tolist() == found[:40].tolist()
    assert (found[101], found[501]) == (found[100], found[500])
    assert len(set(found)) == count - 42


def test_a_tight_class_is_not_taken_for_copies_of_one_row(clusters):
    rows, labels = clusters([10] * 6, 50, noise=0.05)
    assert len(set(find_copies_among_rows(rows, np.where(labels[:, None] == np.arange(6), 1, -1)))) == 60
    assert LinearSVM().fit(rows, labels).score(rows, labels) == 1
