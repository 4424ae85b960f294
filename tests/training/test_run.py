import math
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.data import create_transform, resolve_model_data_config

from tests.training.scenes import CLASSES, CPU, narrow_a, pictures_in, records
from vggzoo.errors import RunError
from vggzoo.training.recipe_file import read_recipe
from vggzoo.training.run import train
from vggzoo.training.session import Listener


class Heard(Listener):
    def __init__(self):
        self.remarks = []

    def remark(self, text):
        self.remarks.append(text)


def test_finetuning_leaves_a_folder_that_timm_scores_as_validation_did(pictures, narrow_model, tmp_path):
    recipe = read_recipe("finetune", ["batch=6", "steps=3", "head.learning_rate=0.02"], str(narrow_model))
    scores = train(recipe, pictures, tmp_path, machine=CPU)["all"]

    start, head, tuned = (
        load_file(f / "model.safetensors") for f in (narrow_model, tmp_path / "stages/head", tmp_path)
    )
    for key in (key for key in start if not key.startswith("head.")):
        assert torch.equal(head[key], start[key])
        assert not torch.equal(tuned[key], start[key])

    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert (model.pretrained_cfg["label_names"], model.pretrained_cfg["license"]) == (list(CLASSES), "mit")
    prepare = create_transform(**resolve_model_data_config(model))
    outputs = model(torch.stack([prepare(Image.open(pictures.root / sample.path)) for sample in pictures.val]))
    labels = torch.tensor([CLASSES.index(sample.label) for sample in pictures.val])
    assert scores["loss"] == pytest.approx(torch.nn.functional.cross_entropy(outputs, labels).item(), rel=0.01)
    assert scores["top1_error"] == pytest.approx((outputs.argmax(1) != labels).float().mean().item())


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(pictures, tmp_path):
    with pytest.raises(RunError, match=r"not finite.*last good checkpoint is kept"):
        train(narrow_a("learning_rate=1e6"), pictures, tmp_path, machine=replace(CPU, checkpoint_seconds=0))
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())
    assert not (tmp_path / "model.safetensors").exists()


def test_a_loss_that_sits_at_ln_classes_is_reported(pictures, tmp_path):
    heard = Heard()
    recipe = narrow_a("init=normal", "learning_rate=1e-4", "batch=1", "steps=101", "validate_every=100", "tune=fc8")
    train(recipe, pictures, tmp_path, machine=CPU, listener=heard)
    [warning] = heard.remarks
    assert f"ln 3 = {math.log(3):.3f}" in warning


def test_unreadable_pictures_are_named_once_and_never_counted(pictures, tmp_path):
    data, broken = shutil.copytree(pictures.root, tmp_path / "data"), ["train/red/0.jpg", "val/red/0.jpg"]
    for path in broken:
        (data / path).write_bytes(b"damaged")
    scores = train(narrow_a("epochs=2"), pictures_in(data), tmp_path / "out", machine=CPU)
    assert sorted(record["path"] for record in records(tmp_path / "out", "skipped")) == broken
    assert scores["a"]["images"] == 8


def test_a_plateau_ends_the_stage_after_its_drops(pictures, tmp_path):
    recipe = narrow_a("min_gain=1", "patience=1", "drops=1", "validate_every=0.2")
    assert train(recipe, pictures, tmp_path, machine=CPU)["a"]["steps"] == 3
    assert [record["learning_rate"] for record in records(tmp_path, "train")] == pytest.approx([0.01, 0.01, 0.001])


def test_a_folder_that_holds_another_model_is_left_alone(pictures, narrow_model, tmp_path):
    out = shutil.copytree(narrow_model, tmp_path / "out")
    with pytest.raises(RunError, match="something else"):
        train(narrow_a("steps=1"), pictures, out, machine=CPU)
    assert (out / "model.safetensors").read_bytes() == (narrow_model / "model.safetensors").read_bytes()
