"""Layouts that are close to a known one must be read rightly or refused, never misread."""

import pytest
from PIL import Image

from vggzoo.data.datasets import open_dataset
from vggzoo.data.images import read_image
from vggzoo.errors import DataError

XML = "<annotation><object><name>cat</name><bndbox>{}</bndbox></object></annotation>".format(
    "<xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax>"
)


def lay_out(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".xml"):
            (root / name).write_text(XML)
        else:
            Image.new("RGB", (8, 8)).save(root / name, "JPEG")
    return root


@pytest.mark.parametrize(
    "folders",
    [
        "train_set/cat train_set/dog eval_set/cat eval_set/dog",
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_pred",
        "cat dog test",
        "train/n01440764 train/n01443537 holdout/n01440764",
    ],
)
def test_a_split_never_becomes_a_class_or_vanishes(tmp_path, folders):
    with pytest.raises(DataError, match="looks like a split"):
        open_dataset(lay_out(tmp_path, *(f"{folder}/a.jpg" for folder in folders.split())))


def test_a_folder_without_pictures_does_not_hide_ilsvrc(tmp_path):
    lay_out(tmp_path, "val/ILSVRC2012_val_00000001.JPEG", "val/runs/one/a.xml")
    (tmp_path / "LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\nILSVRC2012_val_00000001,n01440764 0 0 3 3\n"
    )
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.is_benchmark) == (("n01440764",), True)


def test_voc_lists_may_hold_spaces_and_be_called_valid(tmp_path):
    lay_out(tmp_path, "JPEGImages/IMG (2).jpg", "Annotations/IMG (2).xml", "ImageSets/Main/x.xml")
    (tmp_path / "ImageSets/Main/valid.txt").write_text("IMG (2)\r\n")
    assert [(row.label, row.split) for row in open_dataset(tmp_path, boxes=True).samples] == [("cat", "val")]


def test_annotations_are_found_inside_a_split_and_never_shared(tmp_path):
    inside = lay_out(tmp_path / "one", "train/images/a.jpg", "train/annotations/a.xml")
    assert open_dataset(inside, boxes=True).samples[0].box == (0, 0, 4, 4)
    with pytest.raises(DataError, match="could be about"):
        open_dataset(lay_out(tmp_path / "two", "train/1.jpg", "val/1.jpg", "annotations/1.xml"), boxes=True)


def test_a_box_of_zeros_is_no_object(tmp_path):
    (lay_out(tmp_path, "a.jpg") / "list.csv").write_text("path,label,xmin,ymin,xmax,ymax\na.jpg,cat,0,0,0,0\n")
    with pytest.raises(DataError, match=r"row 2.*empty"):
        open_dataset(tmp_path / "list.csv")


def test_a_dark_16_bit_pgm_stays_dark(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 65535 " + (257).to_bytes(2) + (2570).to_bytes(2))
    assert list(read_image(tmp_path / "a.pgm").tobytes()[::3]) == [1, 10]
