"""The `localise` recipe, on bright rectangles over a dark ground."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from timm.data import ImageNetInfo

from tests.data.pictures import STORE, exif, save
from tests.evaluation import plainly
from vggzoo.boxes import decode
from vggzoo.data.datasets import Dataset, Sample, open_dataset
from vggzoo.distributed import Ranks
from vggzoo.errors import SettingError
from vggzoo.training.forward import net_input
from vggzoo.training.init import starting_model
from vggzoo.training.learner import Regression, mean_scores
from vggzoo.training.loader import Loader, Sampler
from vggzoo.training.pictures import Colours, choose_pictures
from vggzoo.training.recipe import Stage, read_recipe

COLOURS = Colours([0.5] * 3, [0.25] * 3, np.zeros((3, 3)).tolist())
WIDTH, HEIGHT = 300, 120
BOXES = [
    (0, 0, 19, 14),
    (280, 100, 299, 119),
    (0, 0, 299, 119),
    (130, 40, 170, 75),
    (290, 0, 299, 119),
    (0, 90, 60, 119),
]


@pytest.fixture(scope="module")
def rectangles(tmp_path_factory):
    """A list of 12 training and 6 validation pictures, stored under every EXIF orientation."""
    root, rows = tmp_path_factory.mktemp("rectangles"), ["path,label,split,xmin,ymin,xmax,ymax"]
    for index, (xmin, ymin, xmax, ymax) in enumerate(BOXES * 3):
        upright, tag = np.zeros((HEIGHT, WIDTH, 3), np.uint8), index % 8 + 1
        upright[ymin : ymax + 1, xmin : xmax + 1] = 255
        save(root / f"{index}.png", STORE[tag](upright).copy(), exif=exif(tag))
        rows.append(f"{index}.png,{'ab'[index % 2]},{'train' if index < 12 else 'val'},{xmin},{ymin},{xmax},{ymax}")
    (root / "boxes.csv").write_text("\n".join(rows))
    return root / "boxes.csv"


@pytest.fixture(scope="module")
def batches(rectangles):
    """The pictures, a training batch at many scales, and the validation batch."""
    pictures = choose_pictures(open_dataset(rectangles, boxes=True), 0, "all")
    stage = Stage("boxes", short_side=(224, 400), batch=96)
    sampler = Sampler(stage, pictures, COLOURS, 0, Ranks(), micro_batch=96)
    with Loader(pictures, torch.device("cpu"), workers=1) as loader:
        return pictures, *loader.batches([*sampler.training(range(1)), *sampler.validation(pictures.val)])


def test_a_target_is_where_the_net_sees_the_object_after_rotation_rescale_crop_and_flip(batches):
    _, batch, _ = batches
    seen = net_input(batch.pixels, batch.flips, batch.shifts, torch.ones(3), torch.float32)[:, 0].numpy() > 127
    boxes = decode(batch.targets.numpy())
    assert 20 < batch.flips.sum() < 76 and len({frame.corner for frame in batch.frames}) > 48
    for lit, box in zip(seen, boxes, strict=True):
        ys, xs = np.nonzero(lit)
        np.testing.assert_allclose([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], box.clip(0, 224), atol=0.55)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    assert centres.min() >= 0 and centres.max() <= 224
    assert boxes.min() < 0 and boxes.max() > 224  # a box is not cut to its crop


def test_only_the_samples_own_class_is_scored_and_learns(batches):
    pictures, _, batch = batches
    assert len({frame.corner for frame in batch.frames}) == 1  # the central crop, wherever the box is
    outputs = torch.full((6, 2, 4), 9.0)
    outputs[range(6), batch.labels] = batch.targets
    outputs[3, batch.labels[3], 0] += 2
    outputs.requires_grad_()
    objective = Regression(pictures)
    scores = mean_scores(objective, objective.tally(outputs.detach().flatten(1), batch).tolist())
    assert scores == pytest.approx({"images": 6, "loss": 2 / 6, "localisation_error": 1 / 6})
    objective.loss(outputs.flatten(1), batch).backward()
    assert outputs.grad.nonzero().tolist() == [[3, 1, 0]]


def test_the_samples_are_all_boxes_or_each_classs_largest_and_one_class_is_enough(tmp_path):
    small, large = Sample("a", "cat", "train", box=(0, 0, 9, 1)), Sample("a", "cat", "train", box=(5, 5, 9, 9))
    val = [replace(sample, path="b", split="val") for sample in (small, large)]
    dataset = Dataset(tmp_path, (small, large, Sample("c", "cat", "train"), *val))
    assert choose_pictures(dataset, 0, "all").train == (small, large)
    pictures = choose_pictures(dataset, 0, "largest")
    assert (pictures.train, pictures.val) == ((large,), (val[1],))
    assert pictures.truths == {"b": {"cat": [small.box, large.box]}}


def test_pretrained_rows_of_fc8_are_kept_for_synsets(tmp_path):
    old = plainly.saved(tmp_path, names=None, outputs=1000).head.fc
    synsets = [ImageNetInfo().index_to_label_name(index) for index in (3, 700)]
    new = starting_model(Stage("head", str(tmp_path), "pretrained"), synsets, COLOURS, None, 0).head.fc
    assert torch.equal(new.weight, old.weight[[3, 700]]) and torch.equal(new.bias, old.bias[[3, 700]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("objects=none", "Set objects to largest or all"),
        ("shared.objects=all", "same samples"),
        ("classifier.regress=shared", "needs a classifier"),
        ("per-class.regress=none", "needs a classifier"),
        ("mixup=0.2", "no mixup"),
    ],
)
def test_a_recipe_that_cannot_localise_is_refused(change, message):
    with pytest.raises(SettingError, match=message):
        read_recipe("localise", [change])


def test_each_stage_tunes_its_layers_and_localise_agrees_with_its_validation(
    vggzoo_cli, rectangles, narrow_model, tmp_path
):
    run, changes = (
        tmp_path / "run",
        ["batch=6", "steps=2", "validate_every=100", "shared.steps=12", "per-class.tune=all"],
    )
    changes += ["short_side=224", "learning_rate=1e-4", "per-class.learning_rate=1e-7"]
    options = ["--model", narrow_model, "--precision", "fp32", *(f"--set={change}" for change in changes)]
    outcome = vggzoo_cli("train", "localise", rectangles, "--out", run, *options)
    assert outcome.status == 0, outcome.err
    assert "localisation error" in outcome.out and "localisation error" in (run / "report.html").read_text()

    folders = (run / "stages/classifier", run / "stages/shared", run)
    classifier, shared, last = (load_file(folder / "model.safetensors") for folder in folders)
    assert [len(state["head.fc.bias"]) for state in (classifier, shared, last)] == [2, 4, 8]
    torch.testing.assert_close(last["head.fc.weight"], shared["head.fc.weight"].repeat(2, 1), atol=1e-4, rtol=0)
    trunk, fc6 = "features.0.bias", "pre_logits.fc1.weight"
    assert torch.equal(classifier[trunk], shared[trunk]) and not torch.equal(classifier[fc6], shared[fc6])
    assert not torch.equal(shared[trunk], last[trunk])

    shutil.rmtree(run / "stages")
    assert vggzoo_cli("train", "localise", rectangles, "--out", run, *options).status == 0
    vggzoo_cli("localise", rectangles, "--run", run, "--views", "single-crop", "--out", tmp_path / "out", *options[2:4])
    ours = json.loads((tmp_path / "out/results.json").read_text())["metrics"]["localisation_error"]
    assert ours == json.loads((run / "config.json").read_text())["vggzoo"]["metrics"]["localisation_error"]
    means = json.loads((run / "localisation.json").read_text())["mean_boxes"]
    assert means["a"] == pytest.approx((np.mean(BOXES[::2], axis=0) + np.array([0, 0, 1, 1])) / ([WIDTH, HEIGHT] * 2))
