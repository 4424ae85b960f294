"""Each benchmark, on a small tree made from its published description."""

import numpy as np
import pytest
from PIL import Image

import vggzoo
from tests import plain
from tests.pictures import class_folders, lines, results, tinted
from tests.splits.copies import caltech_photos, copies_with_random_labels
from vggzoo.metrics import average_precision
from vggzoo.paper import _LETTERS, transfer_result


@pytest.fixture
def run(vggzoo_cli, narrow_model, tmp_path):
    def extract(protocol, *flags, status=0):
        common = ["--svm", "--protocol", protocol, "--model", narrow_model, "--out", tmp_path / "out"]
        outcome = vggzoo_cli("extract", tmp_path / "data", *common, *flags)
        assert outcome.status == status, outcome.err
        return outcome.err if status else (results(tmp_path / "out"), outcome.out)

    return extract


@pytest.mark.parametrize(
    ("protocol", "folder", "trained", "tested", "paper"),
    [
        ("caltech101", "101_ObjectCategories", 30, 50, "92.7% ± 0.5"),
        ("caltech256", "256_ObjectCategories", 60, 55, "86.2% ± 0.3"),
    ],
)
def test_caltech(run, tmp_path, protocol, folder, trained, tested, paper):
    root = class_folders(tmp_path / "data" / folder, {"001.a": 115, "002.b": trained + 1})
    (root / "001.a/RENAME2").write_text("#!/usr/bin/perl")
    found, said = run(protocol, "--scales", 32)
    splits = [row["split"] for row in lines(tmp_path / "out/index.jsonl")]
    assert (splits.count("train"), splits.count("test")) == (2 * trained, tested + 1)
    assert len(lines(tmp_path / "out/predictions.jsonl")) == 3 * (tested + 1)
    assert found["metrics"]["mean_class_recall"] == pytest.approx(
        np.mean([one["mean_class_recall"] for one in found["by_split"]])
    )
    assert paper in said
    assert "departs from the paper: scales is 32, not 256,384,512" in said
    (root / "001.a/0.png").write_text("broken")
    assert "0.png" in run(protocol, "--scales", 32, status=2)


def test_the_papers_figure_follows_the_nets():
    nets = ["vgg_d_repro"], ["vgg_e_repro"], ["vgg19", "vgg16"]
    assert [transfer_result("Caltech-101", names)["score"] for names in nets] == [0.918, 0.923, 0.927]


def test_a_model_folder_of_net_d_is_set_beside_ds_figure(run, tmp_path, monkeypatch):
    monkeypatch.setitem(_LETTERS, "vgg_narrow_d", "D")
    class_folders(tmp_path / "data", {"red": 31, "green": 31})
    assert "91.8% ± 1.0  (D," in run("caltech101", "--scales", 32)[1]


def test_a_protocol_keeps_the_papers_splits_and_also_scores_without_the_copies(run, tmp_path, real_data):
    copies_with_random_labels(tmp_path / "data", caltech_photos(real_data, 30))
    found, said = run("caltech101", "--scales", 64)
    assert sum(row["split"] == "train" for row in lines(tmp_path / "out/index.jsonl")) == 2 * 30
    assert len(lines(tmp_path / "out/predictions.jsonl")) == 3 * 2 * 15
    assert found["duplicates"]["near"] > found["without_leaks"]["pictures"] > 0
    assert "Without the leaks" in said


def voc_tree(root, lists, sizes, public_test=True):
    """Even pictures are red and odd ones green. The first of each split is difficult for red."""
    (sets := root / "ImageSets" / lists).mkdir(parents=True)
    (root / "Annotations").mkdir()
    person = " 2" if lists == "Action" else ""
    for offset, (split, count) in enumerate(sizes.items()):
        names = [f"2008_{100 * offset + index:06}" for index in range(count)]
        for index, name in enumerate(names):
            tinted(root / f"JPEGImages/{name}.jpg", index % 2, 100 * offset + index)
            edges = "<xmin>{}</xmin><ymin>1</ymin><xmax>50</xmax><ymax>30</ymax>"
            box = f"<object><name>person</name><bndbox>{edges}</bndbox></object>"
            size = "<size><width>50</width><height>40</height></size>"
            (root / f"Annotations/{name}.xml").write_text(
                f"<annotation>{size}{box.format(1)}{box.format(11)}</annotation>"
            )
        (sets / f"{split}.txt").write_text("\n".join(names))
        for tint, colour in enumerate(["red", "leaf_green"]):
            flags = [1 if index % 2 == tint else -1 for index in range(count)]
            flags = [0] * count if split == "test" and not public_test else [0 if tint == 0 else -1, *flags[1:]]
            (sets / f"{colour}_{split}.txt").write_text(
                "".join(f"{n}{person} {f:2}\n" for n, f in zip(names, flags, strict=True))
            )


def test_voc2007_trains_on_trainval_at_five_averaged_scales(run, tmp_path):
    voc_tree(tmp_path / "data/VOCdevkit/VOC2007", "Main", {"train": 3, "val": 3, "test": 4})
    found, said = run("voc2007")
    assert (found["settings"]["scales"], found["settings"]["combine"], found["width"]) == (
        [256, 384, 512, 640, 768],
        "mean",
        64,
    )
    assert found["scheme"] == "trained on train and val, scored on test"
    assert [(one["name"], one["predictions"]) for one in found["classes"]] == [("leaf_green", 2), ("red", 1)]
    assert found["metrics"] == {"mean_average_precision": 1}
    assert "departs" not in said


def test_voc2012_without_public_test_labels_is_scored_on_val(run, tmp_path):
    voc_tree(tmp_path / "data/VOC2012", "Main", {"train": 6, "val": 4, "test": 4}, public_test=False)
    found, said = run("voc2012", "--scales", 64)
    assert (found["rows"], found["scheme"]) == (10, "trained on train, scored on val")
    assert "no test labels" in said


def test_actions_stack_the_persons_box_unless_told_not_to(run, tmp_path, narrow_model, vggzoo_cli):
    voc_tree(tmp_path / "data", "Action", {"train": 6, "val": 4})
    found, _ = run("voc2012-action", "--scales", 64)
    image = Image.open(tmp_path / "data/JPEGImages/2008_000000.jpg")
    expected = vggzoo.Extractor(narrow_model, scales=(64,)).transform([image, image.crop((10, 0, 50, 30))])
    np.testing.assert_allclose(np.load(tmp_path / "out/features.npy")[0], plain.unit(expected.ravel()), atol=1e-3)
    assert found["paper"]["score"] == 0.84
    assert vggzoo_cli("predict", image.filename, "--run", tmp_path / "out", "--top", 1).out.endswith("red\n")
    found, _ = run("voc2012-action", "--scales", 64, "--no-box")
    assert (found["width"], found["paper"]["score"]) == (64, 0.792)


@pytest.mark.parametrize(("protocol", "eleven_points"), [("voc2007", True), ("voc2012", False)])
def test_real_voc_lists_give_each_years_average_precision(run, tmp_path, real_data, protocol, eleven_points):
    (tmp_path / "data").symlink_to(real_data / "voc2007/VOC2007")
    found, _ = run(protocol, "--scales", 32)
    saved = {
        one["path"][11:-4]: dict(zip(one["labels"], one["margins"], strict=True))
        for one in lines(tmp_path / "out/predictions.jsonl")
    }
    assert (len(saved), len(found["classes"])) == (150, 20)
    for one in found["classes"]:
        truth = [
            line.split() for line in (tmp_path / f"data/ImageSets/Main/{one['name']}_val.txt").read_text().splitlines()
        ]
        pairs = [(flag == "1", saved[name][one["name"]]) for name, flag in truth if flag != "0"]
        assert one["score"] == pytest.approx(average_precision(*map(np.array, zip(*pairs, strict=True)), eleven_points))
