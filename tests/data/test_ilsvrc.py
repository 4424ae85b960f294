import os
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from tests.data.pictures import exif, save, scene, tree, write_xml
from vggzoo.boxes import NoBoxes
from vggzoo.data.datasets import open_dataset
from vggzoo.errors import DataError

TENCH, FOX = "n01440764", "n02119789"
VAL = ["ILSVRC2012_val_00000001", "ILSVRC2012_val_00000003"]
WHOLE, CORNER = (0, 0, 40, 30), (39, 29, 40, 30)
DATA = "ILSVRC/Data/CLS-LOC"


def rows(dataset):
    return [(sample.path.rpartition("/")[2][:-5], sample.label, sample.split, sample.box) for sample in dataset.samples]


@pytest.fixture
def kaggle(tmp_path):
    names = [f"train/{FOX}/{FOX}_1", f"train/{TENCH}/{TENCH}_1", "test/ILSVRC2012_test_00000001"]
    tree(tmp_path / DATA, *(f"{name}.JPEG" for name in (*names, *(f"val/{stem}" for stem in VAL))))
    header = "ImageId,PredictionString\n"
    (tmp_path / "LOC_val_solution.csv").write_text(
        f"{header}{VAL[1]},{TENCH} 0 0 39 29 {TENCH} 39 29 39 29 \n{VAL[0]},{FOX} 1 2 3 4 \n"
    )
    (tmp_path / "LOC_train_solution.csv").write_text(f"{header}{FOX}_1,{FOX} 9 8 5 6 {TENCH} 1 1 2 2\n")
    return tmp_path


def devkit(root, name="ILSVRC2012_devkit_t12"):
    """As in the real one, the kit fox is class 1, and inner nodes of the tree follow the classes."""
    data = root / name / "data"
    data.mkdir(parents=True)
    kinds = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]
    synsets = np.array([(1, FOX, "kit fox"), (2, TENCH, "tench"), (1001, "n00001740", "entity")], kinds)
    savemat(data / "meta.mat", {"synsets": synsets[:, None]})
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n1\n2\n")
    return root / name


def test_kaggles_layout_has_a_row_for_each_picture(kaggle):
    dataset = open_dataset(kaggle)
    assert dataset.as_stored and all(dataset.file(sample).is_file() for sample in dataset.samples)
    assert rows(dataset) == [
        ("ILSVRC2012_test_00000001", None, "test", None),
        (f"{TENCH}_1", TENCH, "train", None),
        (f"{FOX}_1", FOX, "train", None),
        (VAL[0], FOX, "val", None),
        (VAL[1], TENCH, "val", None),
    ]


def test_kaggles_boxes_count_from_0_and_include_their_last_pixel(kaggle):
    assert rows(open_dataset(kaggle, splits=["train", "val"], boxes=True)) == [
        (f"{TENCH}_1", TENCH, "train", None),
        (f"{FOX}_1", FOX, "train", (5, 6, 10, 9)),  # drawn backwards, and beside an object of another class
        (VAL[0], FOX, "val", (1, 2, 4, 5)),
        (VAL[1], TENCH, "val", WHOLE),
        (VAL[1], TENCH, "val", CORNER),
    ]


@pytest.mark.parametrize("below", ["ILSVRC", "ILSVRC/Data", DATA, f"{DATA}/val"])
def test_any_folder_on_the_way_to_the_pictures_will_do(kaggle, below, monkeypatch):
    monkeypatch.chdir(kaggle / below)
    assert [sample.label for sample in open_dataset(".", splits=["val", None]).samples] == [FOX, TENCH]


def test_only_the_splits_asked_for_are_listed_and_no_box_is_read_unasked(kaggle, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert len(open_dataset(kaggle, splits=["val"]).samples) == 2
    assert listed and not any(path.endswith(FOX) for path in listed)
    (kaggle / "LOC_train_solution.csv").write_text("damaged")
    assert len(open_dataset(kaggle).samples) == 5


@pytest.mark.parametrize("pictures", ["", "val/", "ILSVRC2012_img_val/"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_devkits_numbers_become_synsets(tmp_path, pictures, packed):
    tree(tmp_path, *(f"{pictures}{stem}.JPEG" for stem in VAL))
    folder = devkit(tmp_path)
    if packed:
        with tarfile.open(f"{folder}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
        shutil.rmtree(folder)
    assert [row[:2] for row in rows(open_dataset(tmp_path))] == [(VAL[0], FOX), (VAL[1], TENCH)]


@pytest.mark.parametrize("folder", ["val", "ILSVRC2012_bbox_val_v3/val", "Annotations/CLS-LOC/val"])
def test_xml_counts_from_0_in_the_stored_pixels_of_the_copy_that_was_labelled(tmp_path, folder):
    save(tmp_path / f"ILSVRC2012_img_val/{VAL[0]}.JPEG", scene(40, 30), "JPEG", exif=exif(6))
    save(tmp_path / f"ILSVRC2012_img_val/{VAL[1]}.JPEG", scene(80, 60), "JPEG")
    write_xml(tmp_path / folder / f"{VAL[0]}.xml", (40, 30), (FOX, 0, 0, 39, 29), (FOX, 39, 29, 39, 29))
    write_xml(tmp_path / folder / f"{VAL[1]}.xml", (40, 30), (TENCH, 10, 0, 39, 29))
    assert [row[1::2] for row in rows(open_dataset(tmp_path, boxes=True))] == [
        (FOX, WHOLE),
        (FOX, CORNER),
        (TENCH, (20, 0, 80, 60)),
    ]


def test_training_boxes_come_from_the_official_archive(tmp_path):
    tree(tmp_path / "ILSVRC2012_img_train", f"{FOX}/{FOX}_1.JPEG", f"{FOX}/{FOX}_2.JPEG")
    with pytest.raises(NoBoxes):
        open_dataset(tmp_path, boxes=True)
    write_xml(tmp_path / f"ILSVRC2012_bbox_train_v2/{FOX}/{FOX}_2.xml", (40, 30), (FOX, 0, 0, 39, 29))
    assert [row[2:] for row in rows(open_dataset(tmp_path, boxes=True))] == [("train", None), ("train", WHOLE)]


def test_blacklisted_pictures_keep_their_class_and_lose_their_boxes(kaggle):
    (devkit(kaggle, "ILSVRC2014_devkit") / "data/ILSVRC2014_clsloc_validation_blacklist.txt").write_text("3\n36\n")
    assert [row[1::2] for row in rows(open_dataset(kaggle, splits=["val"], boxes=True))] == [
        (FOX, (1, 2, 4, 5)),
        (TENCH, None),
    ]


@pytest.mark.parametrize(
    ("path", "split", "as_stored"),
    [
        ("val/{0}/{0}_1.JPEG", "val", True),
        ("{}/ILSVRC2012_val_00000001.JPEG", None, True),
        ("{0}/train/{0}_1.JPEG", "train", True),
        ("val/{}/a.png", "val", False),
        ("{}/a.png", None, False),
        ("{}/train/a.png", "train", False),
        ("x{}/a.png", None, False),
    ],
)
def test_only_ilsvrcs_own_files_are_read_as_stored(tmp_path, path, split, as_stored):
    tree(
        tmp_path, path.format(FOX), path.format(TENCH), *[path.replace("train", "val").format(s) for s in (FOX, TENCH)]
    )
    dataset = open_dataset(tmp_path).subset(split)
    assert [label[-9:] for label in dataset.classes] == [TENCH, FOX] and dataset.as_stored == as_stored
    (tmp_path / "list.csv").write_text(f"path,label\n{path.format(FOX)},{FOX}\n")
    assert open_dataset(tmp_path / "list.csv").as_stored == as_stored


def test_a_users_photos_under_synsets_follow_the_rules_for_any_folder(tmp_path):
    twice = tree(tmp_path / "twice", f"train/{FOX}/a.png", f"val/{FOX}/b.png", f"valid/{FOX}/c.png")
    assert [sample.split for sample in open_dataset(twice).samples] == ["train", "val", "val"]
    loose = tree(tmp_path / "loose", f"train/{FOX}/a.png", f"train/{TENCH}/b.png", "c.png")
    assert [sample.label for sample in open_dataset(loose).samples] == [None, TENCH, FOX]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("LOC_val_solution.csv", f"ImageId,PredictionString\n{VAL[0]},{FOX} 1 2 3\n", "row 2: its PredictionString"),
        ("LOC_val_solution.csv", f"ImageId,PredictionString\n{VAL[0]},{FOX} 1 2 3 x\n", "row 2: .* ymax"),
        ("LOC_val_solution.csv", "a,b\n", 'no column named "ImageId"'),
        ("ILSVRC2012_devkit_t12.tar.gz", "<html>Log in</html>", "Download it again"),
    ],
)
def test_damaged_labels_are_named(tmp_path, file, text, message):
    tree(tmp_path, f"val/{VAL[0]}.JPEG")
    (tmp_path / file).write_text(text)
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path)


def test_a_packed_archive_and_a_lone_table_get_their_fix(kaggle, tmp_path_factory):
    with pytest.raises(DataError, match="Give the folder"):
        open_dataset(kaggle / "LOC_val_solution.csv")
    (packed := tmp_path_factory.mktemp("packed") / "ILSVRC2012_img_val.tar").touch()
    with pytest.raises(DataError, match="Unpack it"):
        open_dataset(packed.parent)


def test_the_real_boxes_reach_each_edge_and_never_pass_it(real_data):
    dataset = open_dataset(real_data / "ilsvrc2012", boxes=True)
    boxes = np.array([sample.box for sample in dataset.samples])
    sizes = np.array([Image.open(dataset.file(sample)).size for sample in dataset.samples])
    assert len(boxes) == 155 and not boxes[:, :2].min(axis=0).any() and not (sizes - boxes[:, 2:]).min(axis=0).any()
