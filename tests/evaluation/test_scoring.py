import numpy as np
import pytest
from scipy.stats import binomtest

from tests.data.pictures import tree
from vggzoo.convert.importing import _OXFORD, _TORCHVISION
from vggzoo.data.datasets import pictures_to_score
from vggzoo.errors import DataError
from vggzoo.metrics import interval, ranks_of
from vggzoo.paper import departures, nearest_row


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 100), (25, 100), (7, 7), (13_500, 50_000)])
def test_the_interval_is_wilsons(count, total):
    assert interval(count, total) == pytest.approx(binomtest(count, total).proportion_ci(method="wilson"), abs=1e-6)


def test_ties_do_not_flatter():
    assert ranks_of(np.arange(7), np.full((7, 7), 1 / 7)).tolist() == list(range(7))
    assert ranks_of(np.array([0, 2]), np.array([[0.2, 0.5, 0.3]] * 2)).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("paths", "asked", "scored"),
    [
        (["train/a/1.png", "val/a/2.png", "test/a/3.png"], None, "test/a/3.png"),
        (["train/a/1.png", "val/a/2.png", "test/3.png"], None, "val/a/2.png"),
        (["train/a/1.png", "val/a/2.png"], "train", "train/a/1.png"),
        (["a/1.png", "2.png"], None, "a/1.png"),
    ],
)
def test_held_out_pictures_are_scored_unless_others_are_asked_for(tmp_path, paths, asked, scored):
    dataset = pictures_to_score(tree(tmp_path, *paths), asked)
    remarks = dataset.remarks
    assert [sample.path for sample in dataset.samples] == [scored]
    assert ("Pictures left out for want of a label: 1." in remarks) == ("2.png" in paths)
    assert any("flattered" in remark for remark in remarks) != scored.startswith(("val", "test"))


@pytest.mark.parametrize(
    ("path", "fix"),
    [("train/a/1.png", "--split"), ("1.png", "a folder for each class"), ("ILSVRC2012_val_00000001.JPEG", "devkit")],
)
def test_without_labels_the_error_says_where_they_come_from(tmp_path, path, fix):
    with pytest.raises(DataError, match=fix):
        pictures_to_score(tree(tmp_path, path))


@pytest.mark.parametrize(
    ("nets", "views", "scales", "errors"),
    [
        (["vgg_d_repro"], "dense", [256], (0.270, 0.088)),
        (["vgg_d_repro"], "single-crop", [256], (0.270, 0.088)),
        (["vgg19"], "dense", [384], (0.255, 0.080)),
        (["vgg_a_lrn_repro"], "multi-crop", [256], (0.297, 0.105)),
        (["vgg_d_repro"], "multi-crop", [256], (0.246, 0.075)),
        (["vgg_e_repro", "vgg_d_repro"], "dense+multi-crop", [512, 256, 384], (0.237, 0.068)),
        (["vgg_d_bn_repro"], "dense", [256], None),
    ],
)
def test_the_nearest_row_of_the_paper_is_quoted(nets, views, scales, errors):
    row = nearest_row(nets, views, scales)
    assert (row and (row["top1_error"], row["top5_error"])) == errors


def test_only_oxfords_release_on_the_whole_set_passes_without_remark():
    def remarks(release, pictures):
        net = {"name": "d", "origin": release[0]}
        return list(departures(nearest_row(["vgg16"], "dense", [384]), [net], "dense", [384], pictures))

    assert remarks(_OXFORD, 50_000) == []
    weights, count = remarks(_TORCHVISION, 100)
    assert "not the paper's" in weights and "scores 100" in count
