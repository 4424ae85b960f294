"""What a list's columns and cells mean. Where that is unclear, the fix that the message gives must work."""

import re
import shlex

import pytest

from tests.data.pictures import tree
from vggzoo.data.datasets import ListOptions, find_images, open_dataset
from vggzoo.data.samples import describe_classes
from vggzoo.errors import DataError

PETS = ["cat", "cat", "cat", "dog", "dog", "dog"]
T, V, X = "train", "val", "test"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tree(tmp_path_factory.mktemp("columns"), *(f"{n}.png" for n in range(12)))


def write(root, **columns):
    """A list with these columns, of which a string is parted at its slashes."""
    cells = {heading: column.split("/") if isinstance(column, str) else column for heading, column in columns.items()}
    rows = [[f"{n}.png", *row] for n, row in enumerate(zip(*cells.values(), strict=True))]
    (root / "list.tsv").write_text("\n".join("\t".join(row) for row in [["path", *cells], *rows]))
    return root / "list.tsv"


def column(path, field, **options):
    return [getattr(sample, field) for sample in open_dataset(path, options=ListOptions(**options)).samples]


def labels_by_picture(path):
    found = {}
    for sample in open_dataset(path).samples:
        found.setdefault(sample.path, []).append(sample.label or "-")
    return "/".join("+".join(sorted(labels)) for labels in found.values())


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        ({"is_valid": "False/False/True/False/TRUE/"}, [T, T, V, T, V, None]),
        ({"Is Test": "no/no/yes/no/no/yes"}, [T, T, X, T, T, X]),
        ({"is_training_image": "1.0/1.0/0.0/1/1/0"}, [T, T, X, T, T, X]),
        ({"is_train": "1/0/0/1/0/0", "is_val": "0/1/0/0/1/0"}, [T, V, X, T, V, X]),
        ({"is_valid": "0/1/0/0/1/0", "is_test": "0/0/1/0/0/1"}, [T, V, X, T, V, X]),
        ({"Usage": "Training/PublicTest/PrivateTest/Training/Training/Training"}, [T, V, X, T, T, T]),
        ({"data set": "train/valid/test/train/valid/test"}, [T, V, X, T, V, X]),
        ({"partition": "train/val/test/train/val/test", "fold": "0/1/2/0/1/2"}, [T, V, X, T, V, X]),
        ({"usage": "casual/sports/casual/casual/formal/sports", "dataset": "a/a/b/a/b/b"}, [None] * 6),
    ],
)
def test_a_column_that_plainly_means_a_split_is_used(root, columns, splits):
    assert column(write(root, label=PETS, **columns), "split") == splits


@pytest.mark.parametrize(
    ("columns", "groups"),
    [
        ({"patient_id": "1/1.0/2/2/3/"}, ["1", "1", "2", "2", "3", None]),
        ({"Subject": "a/b/c/a/b/c"}, list("abcabc")),
        ({"lesion_id": "1/2/3/3/4/5", "PatientID": "a/a/b/b/c/c"}, list("aabbcc")),
        ({"video_id": "1/2/2/3/4/5", "subject_id": "a/a/b/c/c/d"}, list("aaaccd")),
        ({"patient_id": "a/a/b/b/c/c", "site_id": "1/2/1/2/1/2"}, list("aabbcc")),
    ],
)
def test_a_column_that_plainly_means_a_group_is_used(root, columns, groups):
    assert column(write(root, label=PETS, **columns), "group") == groups


def test_ordinary_columns_are_named_in_one_line_and_not_asked_about(root):
    others = {"width": "4/4/5/5/4/4", "age": "1/2/1/2/1/2", "label_id": "0/0/0/1/1/1", "id": "1/2/3/4/5/6"}
    dataset = open_dataset(write(root, Class=PETS, is_valid="0/0/1/0/0/1", grid="a/a/b/b/c/c", **others))
    assert dataset.source == root / "list.tsv"
    assert dataset.remarks == (
        'Columns used: "path" as the path; "Class" as the label; "is_valid" as the split. '
        'Not used: "grid", "width", "age", "label_id", "id".',
    )


@pytest.mark.parametrize(
    ("columns", "field", "values"),
    [
        ({"fold": "0/1/2/0/1/2"}, "group", list("012012")),
        ({"partition": "0/1/2/0/1/2"}, "group", list("012012")),
        ({"farm_id": "a/a/b/b/c/c"}, "group", list("aabbcc")),
        ({"person_id": "a/a/a/b/b/b"}, "group", list("aaabbb")),
        ({"my use": "train/train/test/train/train/test"}, "split", [T, T, X, T, T, X]),
        ({"set": "train/train/val/train/train/val", "use": "test/train/test/train/train/test"}, "split", [T, T, V] * 2),
        ({"valid": "0/0/1/0/0/1"}, "split", [T, T, V, T, T, V]),
        ({"split": "train/train/val/train/train/val", "is_valid": "1/0/0/0/0/1"}, "split", [T, T, V, T, T, V]),
        ({"lesion_id": "1/2/1/2/1/2", "patient_id": "a/a/b/b/c/c"}, "group", list("121212")),
    ],
)
def test_an_unclear_column_is_asked_about_and_each_flag_offered_settles_it(root, columns, field, values):
    path = write(root, label=PETS, **columns)
    with pytest.raises(DataError, match='Its columns are "path", "label", ') as caught:
        open_dataset(path)
    offers = re.findall(r"--(\w+)-column ('.*?'|\w+)", str(caught.value))
    results = [column(path, field, **{f"{role}_column": shlex.split(name)[0]}) for role, name in offers]
    assert len(results) == 2 and results[0] == values != results[1]
    assert find_images([path]) == [root / f"{n}.png" for n in range(6)]


def test_flags_name_the_columns_and_the_folder(root, tmp_path):
    (path := tmp_path / "list.csv").write_text("shot,file,kind,label,who\n0.png,x,a,z,p\n1.png,y,b,z,q\n")
    options = {"images": root, "path_column": "shot", "label_column": "Kind", "group_column": "who"}
    dataset = open_dataset(path, options=ListOptions(**options))
    assert [(dataset.file(row), row.label, row.group) for row in dataset.samples] == [
        (root / "0.png", "a", "p"),
        (root / "1.png", "b", "q"),
    ]
    assert find_images([path], ListOptions(root, "shot")) == [root / "0.png", root / "1.png"]
    assert column(path, "label", **{**options, "label_column": "none"}) == [None, None]
    with pytest.raises(DataError, match=r'no column named "sort".*"shot", "file".*--label-column'):
        column(path, "label", **{**options, "label_column": "sort"})


def test_a_flag_without_a_list_is_an_error(tmp_path):
    tree(tmp_path, "cat/a.png", "dog/a.png")
    with pytest.raises(DataError, match="--group-column is for a list"):
        open_dataset(tmp_path, options=ListOptions(group_column="patient"))
    with pytest.raises(DataError, match="--images is for a list"):
        find_images([tmp_path / "cat/a.png"], ListOptions(images=tmp_path))


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"Tier": "a/b/a", "width": "4/4/5"}, "a/b/a"),
        ({"breed": "a/b/a", "sex": "m/m/f"}, "a/b/a"),
        ({"car": "1/0/0", "train": "0/1/0", "bus": "0/0/1"}, "car/train/bus"),
        ({"rust": "1.0/0.0/1.0", "scab": "0.0/1.0/1.0", "is_valid": "0/0/1"}, "rust/scab/rust+scab"),
        ({"label": "1/1.0/2.0/007/7/NA/1.1/1.10"}, "1/1/2.0/007/7/NA/1.1/1.10"),
        ({"label": "A/a/B/b/1_11/11_1"}, "A/a/B/b/1_11/11_1"),
        ({"label": "rust/scab/rust scab/scab  rust"}, "rust/scab/rust+scab/rust+scab"),
        ({"labels": "rust/scab/rust scab"}, "rust/scab/rust+scab"),
        ({"label": "rust|leaf spot/healthy/"}, "leaf spot+rust/healthy/-"),
        ({"label": "rust/leaf spot/rust; leaf spot"}, "rust/leaf spot/leaf spot+rust"),
        ({"label": "rust,scab/scab, rust/healthy"}, "rust+scab/rust+scab/healthy"),
        ({"label": """['hot dog', "cat's toy"]/['hot']/[]"""}, "cat's toy+hot dog/hot/-"),
        ({"label": "[1, 2]/[2]/[3 1]"}, "1+2/2/1+3"),
        ({"label": r'["cr\u00e8me", " ant "]/ant'}, "ant+cr\xe8me/ant"),
        ({"species_id": "0/1", "species": "a/b"}, "a/b"),
        ({"tags": "a b/a b c/a c/a d/a b d/a c d/a b c d"}, "a+b/a+b+c/a+c/a+d/a+b+d/a+c+d/a+b+c+d"),
    ],
)
def test_labels_are_read_as_people_write_them(root, columns, labels):
    assert labels_by_picture(write(root, **columns)) == labels


@pytest.mark.parametrize(
    "cells",
    [
        "golden retriever/labrador retriever/pug",
        "hot dog/dog/cat",
        "tench, Tinca tinca/goldfish, Carassius auratus/hen",
        "red shirt/blue shirt/red dress/blue dress/green shirt/green dress/other",
        "tiger/cat/tiger cat/tiger shark/sea lion/polar bear",
        "Aves|Corvus/Aves|Pica/Mammalia|Felis",
        "Lyon, France/Paris, France/Rome, Italy",
    ],
)
@pytest.mark.parametrize("heading", ["label", "labels"])
def test_a_name_of_several_words_is_one_class(root, heading, cells):
    assert labels_by_picture(write(root, **{heading: cells})) == cells


@pytest.mark.parametrize("cell", ["rust scab", "rust, mould"])
def test_an_unclear_cell_is_asked_about_and_both_spellings_offered_work(root, cell):
    with pytest.raises(DataError, match="one class or several labels") as caught:
        open_dataset(write(root, label=["rust", "scab", cell]))
    one, several = re.findall(r'"(\S+)" for', str(caught.value))
    assert labels_by_picture(write(root, label=["rust", "scab", one])) == f"rust/scab/{one}"
    assert labels_by_picture(write(root, label=["rust", "scab", several])).count("+") == 1


@pytest.mark.parametrize(
    "names",
    [("Ant", "ant"), ("sea lion", "sea_lion"), ("T-shirt", "tshirt"), ("A", "a"), ("ant", "ant."), ("ant", "\uff41nt")],
)
def test_one_class_spelt_twice_is_refused_with_both_spellings(root, names):
    with pytest.raises(DataError, match='"{}" and "{}"'.format(*names)):
        open_dataset(write(root, label=[*names, "crab"]))


def test_a_list_without_plain_labels_shows_its_columns_when_labels_are_needed(root):
    dataset = open_dataset(write(root, colour="a/b/a", shape="c/c/d"))
    with pytest.raises(DataError, match=r'"colour", "shape".*--label-column'):
        dataset.require_classes()


def test_classes_are_described_by_their_count_and_first_names():
    assert describe_classes(["ant", "crab"]) == '2 classes: "ant", "crab"'
    assert describe_classes(list("abcdefghij")) == '10 classes: "a", "b", "c", "d", "e", "f", "g", "h" and 2 more'


@pytest.mark.parametrize("heading", ["patient_nbr", "pid", "MRN", "subj", "slide", "mouse", "userid"])
def test_a_column_that_may_name_a_source_is_asked_about(root, heading):
    listed = write(root, label=PETS, **{heading: "11/11/12/12/13/13"})
    with pytest.raises(DataError, match=f"--group-column {heading}"):
        open_dataset(listed)


@pytest.mark.parametrize("heading", ["is_eval", "train_test"])
def test_a_flag_that_may_be_a_split_is_asked_about(root, heading):
    with pytest.raises(DataError, match="may be a split"):
        open_dataset(write(root, label=PETS, **{heading: "0/0/1/0/0/1"}))


def test_dev_is_val(root):
    assert column(write(root, label=PETS, split="train/train/dev/train/train/dev"), "split") == [T, T, V] * 2
