import math
import multiprocessing
import shutil
from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.data import create_transform, resolve_model_data_config

from tests.training.scenes import CLASSES, CPU, Heard, narrow_a, pictures_in, records
from vggzoo.errors import RunError
from vggzoo.training.loader import Loader
from vggzoo.training.loop import Silent
from vggzoo.training.recipe import read_recipe
from vggzoo.training.run import train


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
    assert model.pretrained_cfg["description"].startswith('Trained by the vggzoo recipe "finetune" on 18 pictures')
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
    with pytest.raises(RunError, match=r"did not write, such as config\.json"):
        train(narrow_a("steps=1"), pictures, out, machine=CPU)
    assert (out / "model.safetensors").read_bytes() == (narrow_model / "model.safetensors").read_bytes()


def test_a_stage_folder_that_is_no_longer_needed_may_be_deleted(pictures, tmp_path):
    changes = ["a.model=vgg_narrow_a", "stages=a,s256,s384", "init=glorot", "batch=2", "steps=1"]
    recipe = read_recipe("ilsvrc", changes, "vgg_narrow_b")
    train(recipe, pictures, tmp_path, machine=CPU)
    weights, metrics = load_file(tmp_path / "model.safetensors"), records(tmp_path, "val")
    shutil.rmtree(tmp_path / "stages/a")
    (tmp_path / "config.json").unlink()
    assert list(train(recipe, pictures, tmp_path, machine=CPU)) == ["s256", "s384"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), weights, rtol=0, atol=0)
    assert records(tmp_path, "val") == metrics


def test_another_tools_run_json_is_left_alone(pictures, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(RunError, match="another --out"):
        train(narrow_a("steps=1"), pictures, tmp_path, machine=CPU)
    assert (tmp_path / "run.json").read_text() == "{}"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_worker_ends_the_run_with_a_message(pictures, tmp_path, victim):
    class Killer(Silent):
        def recorded(self, record):
            if record["step"] == 8:
                sorted(multiprocessing.active_children(), key=lambda child: child.pid)[victim].kill()

    with pytest.raises(RunError, match="process died"):
        recipe = narrow_a("steps=200", "validate_every=100", "batch=1", "learning_rate=1e-6")
        train(recipe, pictures, tmp_path, machine=replace(CPU, workers=2), listener=Killer())


def test_a_net_as_shallow_as_a_is_trained_in_its_place():
    stages = read_recipe("ilsvrc", model="vgg_a_lrn_repro").stages
    assert [(stage.start, stage.model) for stage in stages[:2]] == [
        ("random", "vgg_a_lrn_repro"),
        ("previous", "vgg_a_lrn_repro"),
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("net", "tune"), [("a_lrn", "all"), ("d_bn", "all"), ("a", "fc8")])
def test_a_step_on_cuda_moves_the_weights_as_on_the_cpu(pictures, tmp_path, monkeypatch, net, tune):
    # The same crops for both: the GPU's differ by a level, which a random net with batch norm magnifies to 11%.
    monkeypatch.setattr("vggzoo.training.loop.Loader", partial(Loader, resize_on_device=False))
    steps = {"start": ("cpu", 0), "cpu": ("cpu", 1), "cuda": ("cuda", 1)}
    for name, (device, count) in steps.items():
        recipe = narrow_a(f"a.model=vgg_narrow_{net}", f"tune={tune}", "dropout=0", "epochs=0", f"steps={count}")
        train(recipe, pictures, tmp_path / name, machine=replace(CPU, device=device))
    start, cpu, cuda = (load_file(tmp_path / name / "model.safetensors")["head.fc.weight"] for name in steps)
    assert (cuda - cpu).norm() < 0.05 * (cpu - start).norm()
