"""Folders as data sets are published: with lists in them, and with folders that are no classes."""

import numpy as np
import pytest

from tests.data.pictures import save, scene, tree
from tests.plain import noise
from vggzoo.data.datasets import ListOptions, open_dataset
from vggzoo.errors import DataError

BY_NAMES = ListOptions(label_column="none")


def rows(dataset):
    return {" ".join([sample.path, sample.label or "-", sample.split or "-"]) for sample in dataset.samples}


def lay_out(root, expected, tables):
    """`expected` gives each picture's path, label and split. A dash is none."""
    pictures = set(expected.split(", "))
    tree(root, *(picture.split()[0] for picture in pictures))
    for name, text in tables.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text.replace(" | ", "\n"))
    return pictures


PETS = "cat/1.jpg cat -, dog/1.jpg dog -"
LAYOUTS = {
    "shards": (
        "train/x/a.jpg cat train, train/y/b.jpg dog train, test/x/a.jpg dog test",
        {
            "train/metadata.csv": "file_name,label | x/a.jpg,cat | y/b.jpg,dog",
            "test/metadata.csv": "file_name,label | x/a.jpg,dog",
        },
    ),
    "json lines": (
        "x/a.jpg 0 -, y/b.jpg 1 -, y/c.jpg - -",
        {"metadata.jsonl": '{"file_name": "x/a.jpg", "label": 0} | {"label": 1, "file_name": "y/b.jpg"} | '},
    ),
    "ids": (
        "train_images/1.jpg ox train, train_images/2.jpg ant train, test_images/1.jpg - test",
        {"train.csv": "id,species | 1,ox | 2,ant", "test.csv": "id | 1", "sample_submission.csv": "id,species | 1,ox"},
    ),
    "one-hot": (
        "train/a.jpg ox train, train/b.jpg ant train",
        {"train/_classes.csv": "filename, ant, ox | a.jpg, 0, 1 | b.jpg, 1, 0"},
    ),
    "tiny imagenet": (
        "train/n01443537/images/n01443537_0.JPEG n01443537 train, train/n01629819/images/n01629819_0.JPEG n01629819 "
        "train, val/images/val_0.JPEG n01629819 val, test/images/test_0.JPEG - test",
        {"val/val_annotations.txt": "val_0.JPEG\tn01629819\t0\t0\t63\t63"},
    ),
    "a list for each split": (
        "images/a.jpg ox train, images/b.jpg ant val",
        {"annotations/train.csv": "image,label | a.jpg,ox", "annotations/val.csv": "image,label | images/b.jpg,ant"},
    ),
    "labels and splits apart": (
        "a.jpg ox train, b.jpg ant val",
        {"labels.csv": "path,label | a.jpg,ox | b.jpg,ant", "a.csv": "path,split | a.jpg,train | b.jpg,val"},
    ),
    "splits beside a stray": (
        "train/a.jpg ox train, val/b.jpg ant val, extra/c.jpg ox -",
        {"list.csv": "path,label | train/a.jpg,ox | val/b.jpg,ant | extra/c.jpg,ox"},
    ),
    "corrections": ("cat/1.jpg dog -, cat/2.jpg cat -, dog/1.jpg dog -", {"fixed.csv": "path,label | cat/1.jpg,dog"}),
    "namesakes": (PETS, {"list.csv": "file,label | 1.jpg,dog | 1.jpg,cat"}),
    "a stale list": (PETS, {"list.csv": "path,label | cat/1.jpg,cat | cat/gone.jpg,cat"}),
    "only splits": ("cat/1.jpg cat val, dog/1.jpg dog train", {"a.csv": "path,is_valid | cat/1.jpg,1 | dog/1.jpg,0"}),
    "unrelated tables": (
        PETS + ", dog/2.jpg dog -",
        {
            "predictions.csv": "path,label | cat/1.jpg,dog",
            "out.csv": "path,rank,label,probability | cat/1.jpg,1,dog,0.6",
            "sizes.csv": "path,camera,run_id | cat/1.jpg,a,1 | dog/1.jpg,a,1 | dog/2.jpg,b,2",
            "metadata.csv": "file_name,text | cat/1.jpg,a pet | dog/1.jpg,a pet | dog/2.jpg,a pug",
            "labels.csv": "id,name | 0,cat, tame | 1,dog",
            "other.csv": "path,label | elsewhere.jpg,ox",
            "empty.jsonl": "",
        },
    ),
    "shards alone": ("part_0/a.jpg - -, part_1/b.jpg - -", {}),
    "classes in shards": ("images_001/cat/a.jpg cat -, images_002/dog/b.jpg dog -", {}),
    "images as a class": ("images/1.jpg images -, labels/1.jpg labels -, tables/1.jpg tables -", {}),
    "masks as a class": ("hats/1.jpg hats -, masks/1.jpg masks -", {}),
    "mask as a class": ("train/mask/1.jpg mask train, train/no_mask/1.jpg no_mask train", {}),
    "letters": ("A/1.jpg A -, a/1.jpg a -, B/1.jpg B -", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_the_labels_that_its_maker_meant(tmp_path, layout):
    expected = lay_out(tmp_path, *LAYOUTS[layout])
    assert rows(open_dataset(tmp_path)) == expected


def test_the_list_that_was_read_and_the_pictures_that_it_omits_are_remarked_on(tmp_path):
    lay_out(tmp_path, *LAYOUTS["json lines"])
    dataset = open_dataset(tmp_path)
    assert dataset.source == tmp_path / "metadata.jsonl"
    assert dataset.remarks[0].startswith('Read metadata.jsonl. Columns used: "file_name" as the path')
    assert dataset.remarks[-1] == "Pictures that no list names have no label: 1, such as y/c.jpg."
    by_names = open_dataset(tmp_path, options=BY_NAMES)
    assert (by_names.classes, by_names.source) == (("x", "y"), None)


def test_class_folders_take_their_groups_from_a_list(tmp_path):
    lay_out(tmp_path, PETS, {"metadata.csv": "file_name,patient_id | cat/1.jpg,p | dog/1.jpg,q"})
    assert [(row.label, row.group) for row in open_dataset(tmp_path).samples] == [("cat", "p"), ("dog", "q")]


def test_a_list_of_ids_finds_its_pictures_and_never_guesses_between_namesakes(tmp_path):
    lay_out(tmp_path, "small/a.jpg - -, large/a.jpg - -", {"labels.csv": "id,species | a,ox"})
    with pytest.raises(DataError, match=r"could be large/a.jpg or small/a.jpg.*--images"):
        open_dataset(tmp_path / "labels.csv")
    for data in (tmp_path, tmp_path / "labels.csv"):
        dataset = open_dataset(data, options=ListOptions(images=tmp_path / "small"))
        assert [(dataset.file(row), row.label) for row in dataset.samples] == [(tmp_path / "small/a.jpg", "ox")]


@pytest.mark.parametrize(
    ("pictures", "tables", "message"),
    [
        (PETS, {"a.csv": "path,label | cat/1.jpg,cat", "b.csv": "path,label | cat/1.jpg,dog"}, "disagree on the label"),
        (PETS + ", dog/2.jpg dog -", {"a.csv": "path,label | cat/1.jpg,0"}, "labels only 1 of 3 pictures"),
        (PETS, {"metadata.csv": 'file_name,label | cat/1.jpg,"ox'}, "quotation marks"),
        ("Ant/1.jpg Ant -, ant/1.jpg ant -", {}, '"Ant" and "ant"'),
        ("1/1.jpg 1 -, 1.0/1.jpg 1.0 -", {}, '"1" and "1.0"'),
        ("part_0/a.jpg part_0 -, part_1/b.jpg part_1 -", {}, "has no class folders"),
    ],
)
def test_what_is_unclear_is_refused_and_the_folders_names_can_be_asked_for(tmp_path, pictures, tables, message):
    expected = lay_out(tmp_path, pictures, tables)
    with pytest.raises(DataError, match=f"{message}.*--label-column none"):
        open_dataset(tmp_path).require_classes()
    assert rows(open_dataset(tmp_path, options=BY_NAMES)) == expected


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("images/a.jpg - -", "annotations/trimaps/a.png"),
        ("JPEGImages/a.jpg - -", "SegmentationClass/a.png SegmentationObject/a.png"),
        ("ox/images/a.jpg ox -, ant/images/a.jpg ant -", "ox/masks/a.png ant/masks/a.png"),
        ("images/ox/a.jpg ox -, images/ant/a.jpg ant -", "labels/ox/a.png labels/ant/a.png"),
        ("train/ox/a.jpg ox train, test/ox/a.jpg ox test", "ground_truth/ox/a_mask.png"),
        ("train/a.jpg - train", "train_masks/a_mask.png"),
        ("ox/a.png ox -, ant/b.png ant -", "masks/a.png masks/b_mask.png"),
        ("ox/a.png ox -, ant/b.png ant -", "ox/GT/a.png ant/b_mask.png ant/b_mask_1.png"),
    ],
)
def test_masks_are_left_out_with_a_remark(tmp_path, pictures, masks):
    expected = lay_out(tmp_path, pictures, {})
    for name in masks.split():
        save(tmp_path / name, np.pad(np.ones((10, 10), np.uint8), 10))
    dataset = open_dataset(tmp_path)
    assert rows(dataset) == expected
    assert dataset.remarks[0].startswith(f"Masks and annotations left out: {len(masks.split())}, such as ")


def test_a_photo_of_someone_in_a_mask_is_kept(tmp_path):
    for name in ("a.png", "a_mask.png"):
        save(tmp_path / name, scene(seed=len(name)))
    assert len(open_dataset(tmp_path).samples) == 2


def test_images_beside_annotations_are_no_classes(tmp_path):
    with pytest.raises(DataError, match="has no class folders"):
        open_dataset(tree(tmp_path, "images/a.jpg", "annotations/a.png")).require_classes()


SHARDED = "0/a.jpg 1 -, 0/b.jpg 0 -, 1/c.jpg 1 -, 1/d.jpg 0 -"


def test_a_likely_label_column_outranks_numbered_folders(tmp_path):
    expected = lay_out(tmp_path, SHARDED, {"data.csv": "image_id,target | a,1 | b,0 | c,1 | d,0"})
    assert rows(open_dataset(tmp_path)) == expected


def test_a_possible_label_column_beside_numbered_folders_is_asked_about(tmp_path):
    expected = lay_out(tmp_path, SHARDED, {"data.csv": "image_id,disease | a,1 | b,0 | c,1 | d,0"})
    with pytest.raises(DataError, match=r"--label-column disease.*--label-column none"):
        open_dataset(tmp_path)
    assert rows(open_dataset(tmp_path, options=ListOptions(label_column="disease"))) == expected
    assert [sample.label for sample in open_dataset(tmp_path, options=BY_NAMES).samples] == list("0011")


@pytest.mark.parametrize("tops", [("fold_0", "fold_1"), ("original", "augmented")])
def test_folds_and_versions_above_class_folders_are_no_classes(tmp_path, tops):
    tree(tmp_path, *(f"{top}/{label}/1.jpg" for top in tops for label in ("cat", "dog")))
    assert open_dataset(tmp_path).classes == ("cat", "dog")


def test_original_beside_augmented_are_classes_if_they_hold_the_pictures(tmp_path):
    assert open_dataset(tree(tmp_path, "original/1.jpg", "augmented/1.jpg")).classes == ("augmented", "original")


def test_a_patients_folder_is_a_group(tmp_path):
    tree(tmp_path, "ill/patient_1/a.jpg", "ill/patient_1/b.jpg", "well/Patient 2/a.jpg", "well/2024/a.jpg")
    dataset = open_dataset(tmp_path)
    assert [sample.group for sample in dataset.samples] == ["patient_1", "patient_1", None, "Patient 2"]
    assert "patient_1" in dataset.remarks[0]
    assert not any(one.group for one in open_dataset(tmp_path, options=ListOptions(group_column="none")).samples)


@pytest.mark.parametrize(
    "name", ["{}_masks.png", "{}_cp_masks.png", "{}_labels.png", "mask_{}.png", "masks/mask_{}.png"]
)
def test_masks_are_left_out_under_the_names_that_tools_give_them(tmp_path, name):
    for number, label in enumerate("aabb"):
        (tmp_path / label / name).parent.mkdir(parents=True, exist_ok=True)
        save(tmp_path / label / f"{number}.png", noise(30, 40, number))
        save(tmp_path / label / name.format(number), np.zeros((30, 40), np.uint8))
    assert [sample.path for sample in open_dataset(tmp_path).samples] == ["a/0.png", "a/1.png", "b/2.png", "b/3.png"]


def test_a_table_without_plain_labels_is_named_where_the_one_folder_is_no_class(tmp_path):
    table = {"train.csv": "image,sex,boneage | a.jpg,F,10 | b.jpg,M,11 | c.jpg,F,12"}
    lay_out(tmp_path, "scans/a.jpg, scans/b.jpg, scans/c.jpg", table)
    with pytest.raises(DataError, match=r"train\.csv.*--label-column"):
        open_dataset(tmp_path).require_classes()
