import numpy as np
import pytest

from tests.data.pictures import STORE, exif, save, tree, write_xml
from vggzoo.boxes import NoBoxes
from vggzoo.data.datasets import open_dataset
from vggzoo.data.images import read_image
from vggzoo.errors import DataError


def rows(path):
    return [(row.path, row.label, row.split, row.box) for row in open_dataset(path, boxes=True).samples]


def lit(pixels):
    """The first and last white pixels, from 1."""
    ys, xs = np.nonzero(np.asarray(pixels)[..., 0])
    return xs.min() + 1, ys.min() + 1, xs.max() + 1, ys.max() + 1


@pytest.mark.parametrize("given", ["", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_voc_counts_from_1_includes_the_last_pixel_and_ignores_difficult_objects(tmp_path, given):
    root = tree(tmp_path / "VOCdevkit/VOC2007", *(f"JPEGImages/{name}.jpg" for name in "abcd"))
    write_xml(root / "Annotations/a.xml", (40, 30), ("cat", 1, 1, 40, 30), ("dog", 40, 30, 40, 30))
    write_xml(root / "Annotations/b.xml", (40, 30), ("cat", 1, 1, 1, 1), ("dog", 2, 2, 9, 9, 1))
    write_xml(root / "Annotations/d.xml", (40, 30), ("person", 1, 1, 9, 9))
    (lists := root / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"trainval": "a\nb\n", "val": "b\r\n", "test": "c"}.items():
        (lists / f"{name}.txt").write_text(text)
    assert rows(tmp_path / given) == [
        ("JPEGImages/a.jpg", "cat", "train", (0, 0, 40, 30)),
        ("JPEGImages/a.jpg", "dog", "train", (39, 29, 40, 30)),
        ("JPEGImages/b.jpg", "cat", "val", (0, 0, 1, 1)),
        ("JPEGImages/c.jpg", None, "test", None),
    ]


@pytest.mark.parametrize(
    ("picture", "xml", "split"),
    [
        ("a.1.png", "a.1.xml", None),
        ("images/a.png", "annotations/a.xml", None),
        ("train/a.png", "train/a.xml", "train"),
    ],
)
def test_xml_may_lie_beside_its_picture_and_be_about_a_resized_copy(tmp_path, picture, xml, split):
    tree(tmp_path, picture)
    with pytest.raises(NoBoxes):
        rows(tmp_path)
    write_xml(tmp_path / xml, (80, 60), ("cafe\u0301", 21, 1, 80, 60))
    assert rows(tmp_path) == [(picture, "caf\xe9", split, (10, 0, 40, 30))]


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
@pytest.mark.parametrize("tool_turns", [True, False])
def test_a_box_lands_on_its_object_whether_or_not_the_tool_turned_the_photo(tmp_path, orientation, tool_turns):
    upright = np.zeros((30, 40, 3), np.uint8)
    upright[0:7, 25:38] = 255
    stored = np.ascontiguousarray(STORE[orientation](upright))
    shown = upright if tool_turns else stored
    save(tmp_path / "a.png", stored, exif=exif(orientation))
    write_xml(tmp_path / "a.xml", shown.shape[1::-1], ("lamp", *lit(shown)))
    [(*_, box)] = rows(tmp_path)
    assert box == (25, 0, 38, 7) and np.asarray(read_image(tmp_path / "a.png").crop(box)).all()


@pytest.mark.parametrize(
    ("orientation", "size", "thing", "message"),
    [
        (3, (40, 30), ("cat", 1, 1, 9, 9), "before or after"),
        (6, None, ("cat", 1, 1, 9, 9), "before or after"),
        (1, (30, 40), ("cat", 1, 1, 9, 9), "about a picture of 30×40"),
        (1, (40, 30), ("cat", 1, 1, 90, 9), "leaves the picture"),
        (1, (40, 30), ("cat", 9, 9, 5, 5), "ends before it begins"),
        (1, (40, 30), ("cat", 1, 1, "", 9), "xmax"),
        (1, (40, 30), ("", 1, 1, 9, 9), "no <name>"),
        (1, (40, 30), ("cat & dog", 1, 1, 9, 9), "not well-formed"),
    ],
)
def test_a_doubtful_box_is_an_error_that_names_its_file(tmp_path, orientation, size, thing, message):
    save(tmp_path / "a.png", np.zeros((30, 40, 3), np.uint8), exif=exif(orientation))
    write_xml(tmp_path / "a.xml", size, thing)
    with pytest.raises(DataError, match=rf"a\.xml.*{message}"):
        rows(tmp_path)
