import csv
import re
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.pictures import exif, save, scene, tree
from vggzoo.data.datasets import ListOptions, Sample, open_dataset
from vggzoo.data.table import read_table
from vggzoo.errors import DataError

CLEAN = "path,label,split\nimg/a.png,007,train\nimg/b c.png,NA,val\n"
BOXED = "path,xmin,ymin,xmax,ymax\n"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tree(tmp_path_factory.mktemp("list"), "img/a.png", "img/b c.png", "cafe\u0301.png")


def listed(root, text, encoding="utf-8"):
    (root / "list.CSV").write_bytes(text.encode(encoding))
    return open_dataset(root / "list.CSV").samples


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("007", "007\0").replace("NA", "\u200bNA\xa0"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("img/", "./img/"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("path,label,split", ' Path, "LABEL",Split '),
        CLEAN.replace("path,label", "File name,Class"),
        CLEAN.replace("train", "Training").replace("val", "VALID"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My pictures, by path;;\n;;\n" + CLEAN.replace(",", ";"),
        ',split,notes,label,path\n0,train,"two\nlines",007,img/a.png\n1,val,,NA,img/b c.png',
    ],
)
def test_a_list_is_read_as_spreadsheets_save_it(root, text):
    assert listed(root, text) == (Sample("img/a.png", "007", "train"), Sample("img/b c.png", "NA", "val"))


def test_blank_cells_are_none_and_groups_are_kept(root):
    assert listed(root, "path,label,split,group\nimg/a.png,,,01\nimg/b c.png") == (
        Sample("img/a.png", group="01"),
        Sample("img/b c.png"),
    )


def test_a_path_is_relative_to_the_list_where_it_can_be(root, tmp_path):
    outside = tree(tmp_path, "x.png") / "x.png"
    samples = listed(root, f"path\n{root / 'img/a.png'}\n{outside}\n")
    assert [sample.path for sample in samples] == ["img/a.png", outside.as_posix()]


def test_accents_match_however_they_are_composed(root):
    (sample,) = listed(root, "path,label\ncaf\u00e9.png,the\u0301\n")
    assert (root / sample.path).is_file()
    assert sample.label == "th\u00e9"


@pytest.mark.parametrize(
    ("row", "box"),
    [
        ("0;0;39;29", (0, 0, 40, 30)),
        ("5;6;5;6", (5, 6, 6, 7)),
        ("1,5;2.25;20;21", (1.5, 2.25, 21, 22)),
        ("-1;0;40;30", (0, 0, 40, 30)),
        (";;;", None),
    ],
)
def test_a_box_of_first_and_last_pixels_becomes_edges_within_the_picture(root, row, box):
    assert listed(root, f"path;x_min;y_min;x_max;y_max\nimg/a.png;{row}")[0].box == box


def test_a_box_refers_to_the_upright_picture(tmp_path):
    save(tmp_path / "a.jpg", scene(60, 20), exif=exif(6))
    assert listed(tmp_path, BOXED + "a.jpg,0,0,19,59")[0].box == (0, 0, 20, 60)
    with pytest.raises(DataError, match="20×60 when upright"):
        listed(tmp_path, BOXED + "a.jpg,0,0,59,19")


def test_an_unreadable_picture_with_a_box_is_left_for_the_reader_to_report(tmp_path):
    (tmp_path / "a.jpg").touch()
    assert listed(tmp_path, BOXED + "a.jpg,0,0,9,9")[0].box == (0, 0, 10, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", 'no column named "path"'),
        ("img/a.png,cat\n", 'no column named "path"'),
        ("path,label\n\n", "lists no pictures"),
        ("path,label,Label\nimg/a.png,a,b", "two label columns"),
        ("Title\n\npath\n\nimg/a.png\nimg/z.png", "row 6: there is no file"),
        ("path,label\n,cat", "row 2: the path is empty"),
        ("path,label\nimg/a.png,cat, tabby", "row 2: it has more cells"),
        ('path,label\nimg/a.png,"cat\nimg/b c.png,dog', "row 2: unexpected end of data"),
        ("path,split\nimg/a.png,later", "row 2: the split must be"),
        (CLEAN + "./img/a.png,007,test", "row 4: img/a.png is in test, but in train in row 2"),
        (BOXED + "img/a.png,1,2,3,", "row 2: the box needs a number of pixels for ymax"),
        (BOXED + "img/a.png,1,2,nan,4", "row 2: the box needs a number of pixels for xmax"),
        (BOXED + 'img/a.png,"1,234",2,3,4', "row 2: the box needs a number of pixels for xmin"),
        (BOXED + "img/a.png,20,20,5,5", "row 2: the box ends before it begins"),
        (BOXED + "img/a.png,0.1,0.1,0.9,1", "row 2: the box seems to be in fractions"),
        (BOXED + "img/a.png,0,0,400,300", "row 2: the box leaves the picture"),
    ],
)
def test_a_fault_is_reported_with_its_row(root, text, message):
    with pytest.raises(DataError, match=re.escape(message)):
        listed(root, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_not_guessed_at(root, encoding):
    with pytest.raises(DataError, match="CSV UTF-8"):
        listed(root, "path,label\nimg/a.png,thé", encoding)


LABELS = st.lists(st.text(""",;|\t\n"' =07aé猫""").map(str.strip), min_size=1, max_size=5)


@given(LABELS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), st.permutations([0, 1]))
def test_any_labels_written_by_the_csv_module_come_back(root, labels, delimiter, quoting, order):
    rows = [("Path", "Label"), *(("img\\a.png", label) for label in labels)]
    with (root / "written.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([row[i] for i in order] for row in rows)
    table = read_table(root / "written.csv", ListOptions().worth)
    assert (table.find("path").cells, table.find("label").cells) == (["img\\a.png"] * len(labels), labels)


CELLS = st.sampled_from(["img/a.png", "", "0", "9", "1e400", "-3", "0.5", '"', "\0", "..", "x" * 5000])


@given(st.lists(st.lists(CELLS, min_size=3, max_size=5), max_size=2))
def test_any_rows_give_boxes_within_the_picture_or_our_error(root, rows):
    with suppress(DataError):
        for sample in listed(root, BOXED + "\n".join(",".join(["img/a.png", *row]) for row in rows)):
            x0, y0, x1, y1 = sample.box or (0, 0, 40, 30)
            assert 0 <= x0 < x1 <= 40
            assert 0 <= y0 < y1 <= 30


def test_the_boxes_of_voc_2007_load_a_row_an_object(real_data):
    dataset = open_dataset(real_data / "voc2007/boxes.csv")
    dataset.require_classes()
    assert len(dataset.classes) == 20
    assert Counter(sample.split for sample in dataset.samples) == {"train": 878, "val": 515}
    assert dataset.samples[1] == Sample("VOC2007/JPEGImages/000042.jpg", "train", "train", box=(262, 31, 500, 295))
