import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.plain import noise
from tests.training.scenes import CLASSES, paint, records
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.weights.folder import read_config

# Two stages, with everything that has state: momentum, dropout, mixup, an average, batch norm and a plateau.
CHAIN = """
model = "vgg_narrow_d_bn"
init = "glorot"
batch = 4
mixup = 0.2
average = 0.9
patience = 1
min_gain = 1
[stages.first]
model = "vgg_narrow_a"
steps = 2
[stages.second]
start = "shallower"
steps = 18
"""
ON_CPU = ("--device", "cpu", "--precision", "fp32", "--workers", "1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return paint(tmp_path_factory.mktemp("tints"))


@pytest.fixture
def chain(data, tmp_path):
    (tmp_path / "chain.toml").write_text(CHAIN)
    return ["train", tmp_path / "chain.toml", data, *ON_CPU]


def interrupt(arguments, out, step, number):
    """Run the command in a process group of its own, and signal the group once the second stage has passed `step`."""
    command = [sys.executable, "-m", "vggzoo", *map(str, arguments), "--out", str(out)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        metrics, mark = out / "metrics.jsonl", f'"stage": "second", "kind": "train", "step": {step},'
        while process.poll() is None and not (metrics.exists() and mark in metrics.read_text()):
            time.sleep(0.01)
        os.killpg(process.pid, number)
        return process.communicate()[1], process.returncode


def test_a_run_killed_and_terminated_ends_exactly_as_an_unbroken_one(chain, vggzoo_cli, tmp_path):
    whole, broken, chain = tmp_path / "whole", tmp_path / "broken", [*chain, "--precision", "auto"]
    assert vggzoo_cli(*chain, "--out", whole).status == 0

    assert interrupt([*chain, "--checkpoint-minutes", 0], broken, 6, signal.SIGKILL)[1] == -signal.SIGKILL
    said, status = interrupt(chain, broken, 12, signal.SIGTERM)
    assert (status, "Resuming at step" in said, "Traceback" in said) == (143, True, False)
    reached = records(broken, "train")[-1]["step"]
    last = vggzoo_cli(*chain, "--out", broken)
    assert "Stage first is already finished" in last.err
    assert f"Resuming at step {reached}." in last.err

    torch.testing.assert_close(*(load_file(out / "model.safetensors") for out in (whole, broken)), rtol=0, atol=0)
    for kind in ("train", "val"):
        curves = [[(r["stage"], r["step"], r["loss"]) for r in records(out, kind)] for out in (whole, broken)]
        assert curves[0] == curves[1]
    assert {record["precision"] for record in records(broken, "train")} == {this_processor().formats["auto"].name}


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 1e-5), ("auto", 1e-4)])
def test_two_ranks_with_accumulation_lengthen_a_run_as_one_does(data, vggzoo_cli, tmp_path, precision, rounding):
    changes = [f"--set={change}" for change in ("batch=10", "steps=5", "dropout=0", "learning_rate=0.01")]
    arguments = ["train", "modern", str(data), "--model", "vgg_narrow_a", *changes, *ON_CPU, "--precision", precision]
    one, two = tmp_path / "one", tmp_path / "two"
    assert vggzoo_cli(*arguments, "--set=steps=1", "--out", one).status == 0
    shutil.copytree(one, two)
    assert vggzoo_cli(*arguments, "--out", one).status == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "vggzoo", *arguments, "--micro-batch=4", f"--out={two}"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("The model is in") == 1
    torch.testing.assert_close(*(load_file(out / "model.safetensors") for out in (one, two)), rtol=0, atol=rounding)
    for alone, shared in zip(records(one, "val"), records(two, "val"), strict=True):
        assert shared["images"] == 9
        assert shared["loss"] == pytest.approx(alone["loss"], abs=rounding)
    alone, shared = (json.loads((out / "validation.json").read_bytes()) for out in (one, two))
    assert (shared["step"], shared["confusion"]) == (5, alone["confusion"])
    assert [{**own, "lead": 0} for own in shared["mistakes"]] == [{**own, "lead": 0} for own in alone["mistakes"]]


def test_a_changed_recipe_seed_or_data_set_is_refused_by_name(chain, vggzoo_cli, tmp_path):
    data = chain[2] = shutil.copytree(chain[2], tmp_path / "data")
    command = [*chain, "--set", "steps=1", "--out", tmp_path / "out"]
    assert vggzoo_cli(*command).status == 0
    changed = vggzoo_cli(*command, "--set", "second.momentum=0.8", "--seed", 1)
    assert changed.status == 2
    assert "second.momentum was 0.9, and is now 0.8; the seed was 0, and is now 1" in changed.err
    (data / "train/red/0.jpg").rename(data / "train/blue/new.jpg")
    assert "files or labels have changed" in vggzoo_cli(*command).err


def test_a_finished_run_is_refused_once_a_picture_has_changed_but_not_once_they_have_moved(chain, vggzoo_cli, tmp_path):
    data = chain[2] = shutil.copytree(chain[2], tmp_path / "data")
    options = ["--set", "steps=1", "--out", tmp_path / "out"]
    assert vggzoo_cli(*chain, *options).status == 0
    moved = chain[2] = shutil.copytree(data, tmp_path / "moved")
    assert "Stage second is already finished" in vggzoo_cli(*chain, *options).err
    shutil.copyfile(data / "train/blue/0.jpg", moved / "train/red/0.jpg")
    changed = vggzoo_cli(*chain, *options)
    assert changed.status == 2
    assert "1 of its pictures has changed, such as train/red/0.jpg" in changed.err


def test_a_stopped_run_resumes_once_its_unreadable_pictures_are_put_right(chain, data, vggzoo_cli, tmp_path):
    chain[2] = shutil.copytree(data, tmp_path / "data")
    for file in chain[2].glob("val/*/*"):
        file.write_bytes(file.read_bytes()[:500])
    command = [*chain, "--set", "steps=1", "--checkpoint-minutes", 0, "--out", tmp_path / "out"]
    assert "Put them right" in vggzoo_cli(*command).err
    shutil.copytree(data, chain[2], dirs_exist_ok=True)
    resumed = vggzoo_cli(*command)
    assert (resumed.status, "Resuming at step 1" in resumed.err) == (0, True)


def test_a_split_that_leaks_is_also_scored_without_its_leaks(chain, data, vggzoo_cli, tmp_path):
    options = ["--set", "stages=first", "--out"]
    assert vggzoo_cli(*chain, *options, tmp_path / "clean").status == 0
    chain[2] = shutil.copytree(data, tmp_path / "data")
    for name in CLASSES:
        Image.open(data / "train" / name / "0.jpg").resize((200, 160)).save(chain[2] / "val" / name / "small.jpg")
    outcome = vggzoo_cli(*chain, *options, tmp_path / "leaky")
    clean, leaky = (read_config(tmp_path / out)["vggzoo"]["metrics"] for out in ("clean", "leaky"))
    assert (leaky["images"], leaky["images_without_leaks"]) == (12, 9)
    assert leaky["loss_without_leaks"] == pytest.approx(clean["loss"], rel=1e-5)
    assert f"top-1 error {clean['top1_error']:.1%} on the 9 without a copy" in outcome.out
    assert "top-1 error without leaks" in (tmp_path / "leaky/report.html").read_text()


def test_a_model_reads_deep_pictures_in_the_range_that_it_learnt(narrow_model, vggzoo_cli, tmp_path):
    for index in range(8):
        (folder := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(40, 50, index)[..., 0] * np.uint16(16)).save(folder / f"{index}.png")
    Image.fromarray(noise(40, 50, 9)[..., 0] * np.uint16(4)).save(tmp_path / "dim.png")
    out = tmp_path / "out"
    changes = ["--set=stages=head", "--set=steps=1", "--set=batch=2"]
    vggzoo_cli("train", "finetune", tmp_path / "data", "--model", narrow_model, *changes, *ON_CPU, "--out", out)

    def scores(*options):
        outcome = vggzoo_cli("predict", tmp_path / "dim.png", "--model", out, "--json", *ON_CPU[:4], *options)
        return json.loads(outcome.out)

    assert scores() == scores("--pixel-range", "0,4095") != scores("--pixel-range", "0,1023")
    for name in ("config.json", "report.html"):
        assert str(narrow_model.parent) not in (out / name).read_text()


def test_a_lists_columns_are_named_and_used(chain, data, vggzoo_cli, tmp_path):
    rows = [f"{file},{file.parent.name},{file.stem == '0'},x" for file in data.glob("train/*/*")]
    (listed := tmp_path / "list.csv").write_text("\n".join(["path,kind,is_valid,notes", *rows]))
    chain[2] = listed
    said = vggzoo_cli(*chain, "--label-column", "kind", "--set", "stages=first", "--out", tmp_path / "out")
    assert all(part in said.err for part in ('"is_valid"', '"notes"', "15 training pictures and 3 for validation"))


def test_the_report_draws_each_stage_and_shows_names_as_text(chain, vggzoo_cli, tmp_path):
    data = chain[2] = shutil.copytree(chain[2], tmp_path / "data")
    (data / "val/red/<script>.jpg").write_bytes(b"damaged")
    assert vggzoo_cli(*chain, "--set", "steps=2", "--out", tmp_path / "out").status == 0
    page = (tmp_path / "out/report.html").read_text()
    assert (page.count("<svg"), page.count("<td>finished</td>")) == (6, 2)
    assert "&lt;script&gt;.jpg" in page
    assert "<script>" not in page


def test_a_dry_run_prints_the_plan_and_writes_nothing(chain, vggzoo_cli, tmp_path):
    outcome = vggzoo_cli(*chain, "--set", "second.epochs=10", "--out", tmp_path / "out", "--dry-run")
    assert '3 classes: "blue", "green", "red". 18 training pictures and 9 for validation' in outcome.out
    assert "at most 45 steps of 4" in outcome.out
    assert outcome.out.count("images/s") == 2
    assert not (tmp_path / "out").exists()
