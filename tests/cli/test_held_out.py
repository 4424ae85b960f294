"""The pictures that training holds out, in its report and in `evaluate`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from timm.data import create_transform, resolve_model_data_config

from tests.training.scenes import paint
from vggzoo.cli.main import main

ON_CPU = ("--device", "cpu", "--precision", "fp32")
MARKUP = "<i>red"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, narrow_model):
    """Three classes of 15 pictures, of which six are held out, and a run whose new head has learnt next to nothing."""
    root = tmp_path_factory.mktemp("held_out")
    data = (paint(root / "painted", train=15, val=0) / "train").rename(root / "data")
    (data / "red").rename(data / MARKUP)
    changes = ["--set=steps=1", "--set=batch=2", "--set=learning_rate=1e-6", "--workers=1", f"--model={narrow_model}"]
    with pytest.raises(SystemExit, match="0"):
        main(["train", "finetune", str(data), *changes, *ON_CPU, f"--out={root / 'run'}"])
    return root


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """A copy, so the data has moved. Returns the paths that were held out."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project"))
    return [line["path"] for line in json_lines(Path("run/pictures.jsonl")) if line["split"] == "val"]


@pytest.fixture
def evaluate(vggzoo_cli):
    return lambda *given, model="run", data="data": vggzoo_cli(
        "evaluate", data, "--model", model, "--views", "single-crop", "--out", "out", *ON_CPU, *given
    )


def json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_the_report_shows_what_timm_makes_of_the_held_out_pictures(project):
    model = timm.create_model("local-dir:run", pretrained=True).eval()
    prepare, names = create_transform(**resolve_model_data_config(model)), model.pretrained_cfg["label_names"]
    logits = model(torch.stack([prepare(Image.open(f"data/{path}")) for path in project])).detach()
    truth, said = [names.index(path.partition("/")[0]) for path in project], logits.argmax(1).tolist()
    leads = dict(zip(project, (logits.amax(1) - logits[range(6), truth]).tolist(), strict=True))

    page = Path("run/report.html").read_text()
    cells = [int(count or 0) for count in re.findall(r'<td style="background: #\w+">(\d*)</td>', page)]
    assert cells == confusion_matrix(truth, said).ravel().tolist()
    mistakes = json.loads(Path("run/validation.json").read_bytes())["mistakes"]
    assert {one["path"]: one["lead"] for one in mistakes} == pytest.approx(
        {path: lead for path, lead in leads.items() if lead}, abs=1e-3
    )
    assert page.count('src="data:image/jpeg') == len(mistakes) > 0
    assert ("&lt;i&gt;red" in page, MARKUP in page, "top-5" in page.lower()) == (True, False, False)


def test_evaluate_scores_the_held_out_pictures_as_training_did(project, evaluate):
    shutil.copyfile("data/blue/0.jpg", "data/blue/added.jpg")
    said = evaluate("--split", "val").out
    assert ("on 6 val pictures" in said, "flatter" in said) == (True, False)
    assert [line["path"] for line in json_lines(Path("out/index.jsonl"))] == project
    then = json.loads(Path("run/config.json").read_bytes())["vggzoo"]["metrics"]
    now = json.loads(Path("out/results.json").read_bytes())["metrics"]
    assert now == {"top1_error": then["top1_error"], "top5_error": 0}

    renamed = Path("data", project[0]).rename(Path("data", project[0]).with_stem("renamed"))
    assert evaluate("--split", "val", "--model", "run/stages/head").status == 0
    assert json_lines(Path("out/index.jsonl"))[0]["path"] == renamed.relative_to("data").as_posix()
    assert "top-5" not in Path("out/report.html").read_text().lower()


def test_evaluate_warns_of_the_pictures_that_were_trained_on(project, evaluate):
    assert "run was trained on 39 of these 45 pictures, so this score flatters it. Add --split val" in evaluate().out


@pytest.mark.parametrize("fault", ["is missing", "has changed", "has another label"])
def test_a_held_out_picture_that_is_not_what_it_was_is_refused(project, evaluate, fault):
    file = Path("data", project[0])
    if fault == "has changed":
        Image.open(file).rotate(90).save(file)
    else:
        file.rename("gone.jpg" if fault == "is missing" else "data/green/moved.jpg")
    outcome = evaluate("--split", "val")
    assert outcome.status == 2
    assert f"lacks 1 of the 6 pictures that run held out: {project[0]} {fault}" in outcome.err


def test_records_that_are_missing_or_disagree_are_refused(project, evaluate):
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("run.json", "pictures.jsonl"))
    assert "run.json and pictures.jsonl beside it, which bare lacks" in evaluate("--split", "val", model="bare").err
    other = shutil.copytree("run", "other")
    Path(other, "pictures.jsonl").write_text(Path("run/pictures.jsonl").read_text().replace('"val"', '"train"', 1))
    assert "run and other held out different pictures" in evaluate("--split", "val", "--model", other).err
