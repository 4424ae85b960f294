"""The two promises: programs that follow the released docs keep working, and what the release stored opens whole.

tests/released holds a user's folder as release 0.1.0 left it, and that release's answers. Its write.py made both.
"""

import inspect
import json
import pkgutil
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file

import vggzoo
from vggzoo.data.images import read_image
from vggzoo.localisation.localiser import Localiser
from vggzoo.training.recipe import read_recipe

RELEASED = Path(__file__).parent / "released"
ANSWERS = json.loads((RELEASED / "answers.json").read_bytes())
NEW = [f"new/{path.name}" for path in sorted(RELEASED.glob("project/new/*.png"))]
ROUNDING = 1e-4  # of fp32 on another processor, in margins, probabilities, descriptors and weights

# What the released README and docs/ name, with the parameters that they use or list, or else the attributes.
CALLS = {
    "vggzoo.Extractor": "model layer scales combine flip device precision",
    "vggzoo.Layers": "model names normalise frozen",
    "vggzoo.LinearSVM": "C balanced random_state",
    "vggzoo.RecipeFile": "name path",
    "vggzoo.Spec": "name blocks description widths hidden lrn batch_norm",
    "vggzoo.Weights": (
        "net tag source origin licence mean std interpolation short_side ceil_pooling class_names derived"
    ),
    "vggzoo.accelerate": "model device precision",
    "vggzoo.load_classifier": "run",
    "vggzoo.data.datasets.open_dataset": "path splits boxes",
    "vggzoo.data.images.read_image": "source as_stored",
    "vggzoo.data.images.read_scaled": "source short_sides as_stored draft",
    "vggzoo.evaluation.fusion.Fusion": "models views scales",
    "vggzoo.evaluation.run.Evaluation": "data out",
    "vggzoo.localisation.localiser.Localiser": "runs",
    "vggzoo.weights.folder.save_folder": "model folder origin licence class_names",
}
ATTRIBUTES = {
    "vggzoo.Extractor": "fit transform",
    "vggzoo.LinearSVM": "fit predict",
    "vggzoo.errors": "VggzooError DataError RunError SettingError WeightsError",
    "vggzoo.data.datasets.Dataset": "samples subset file as_stored",
    "vggzoo.data.datasets.Sample": "label box",
    "vggzoo.data.images": "UnreadableImage",
    "vggzoo.evaluation.run.Evaluation": "run",
    "vggzoo.localisation.localiser.Found": "guesses",
    "vggzoo.localisation.localiser.Guess": "label score box",
}
MODELS = {
    *(f"vgg_{net}{norm}_repro.tv_in1k" for net in "abde" for norm in ("", "_bn")),
    *(f"vgg_{net}_repro.derived_tv_in1k" for net in ("a_lrn", "c")),
    "vgg_b_5x5_repro",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the user's folder, as the working directory. It has moved from where the release wrote it."""
    folder = shutil.copytree(RELEASED / "project", tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run(project, vggzoo_cli):
    """Runs a command in the project, in fp32 on the CPU. It must succeed."""

    def run(command):
        outcome = vggzoo_cli(*command.split(), "--device", "cpu", "--precision", "fp32")
        assert outcome.status == 0, outcome.err
        return outcome

    return run


@pytest.fixture
def two_threads():
    """As in write.py. Batch norm's sums depend on the threads, enough to move a trained weight by 5e-4."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def as_if_written_in(project, out):
    """For the user whose folder has not moved."""
    results = project / out / "results.json"
    results.write_text(results.read_text().replace("/home/user/project", project.as_posix()))


def assert_holds(actual, expected, where="the answer"):
    """All of `expected` is in `actual`, within rounding. Objects may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), where
        for key, value in expected.items():
            assert_holds(actual[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(actual[index], value, f"{where}[{index}]")
    else:
        assert actual == (pytest.approx(expected, abs=ROUNDING) if isinstance(expected, float) else expected), where


@pytest.mark.parametrize("name", CALLS)
def test_a_documented_call_takes_its_parameters(name):
    wanted, signature = CALLS[name].split(), inspect.signature(pkgutil.resolve_name(name))
    signature.bind(**dict.fromkeys(wanted))  # raises if one has gone, or if a new one is required
    assert [parameter for parameter in signature.parameters if parameter in wanted] == wanted


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_documented_name_has_its_attributes(name):
    thing = pkgutil.resolve_name(name)
    assert set(ATTRIBUTES[name].split()) <= {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}


def test_timm_knows_the_documented_models():
    assert set(timm.list_models("vgg_*", include_tags=True)) >= MODELS


@pytest.mark.parametrize("command", ANSWERS["flags"])
def test_a_command_accepts_its_released_flags(command, vggzoo_cli):
    # All flags are parsed before --help takes effect, and their values are checked only after it.
    removed = {"--seed="} if command in ("predict", "evaluate", "localise") else set()  # as the changelog says
    for flag in set(ANSWERS["flags"][command]) - removed:
        outcome = vggzoo_cli(*command.split(), "--help", flag.replace("=", "=value"))
        assert outcome.status == 0, outcome.err
    assert vggzoo_cli(*command.split(), "--help", "--no-such-flag").status == 2


@pytest.mark.parametrize("command", [key for key in ANSWERS if key.startswith("predict ")])
def test_a_classifier_or_model_predicts_as_it_did(command, run):
    assert_holds(json_lines(run(command).out), ANSWERS[command])


def test_load_classifier_gives_the_same_margins(project):
    pipeline = vggzoo.load_classifier("runs/svm", device="cpu", precision="fp32")
    assert_allclose(pipeline.decision_function(NEW), ANSWERS["load_classifier"]["margins"], atol=ROUNDING)
    assert pipeline.predict(NEW).tolist() == ANSWERS["load_classifier"]["labels"]


def test_timm_loads_a_model_folder_with_its_preprocessing(project):
    model = timm.create_model("local-dir:runs/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classes = model.pretrained_cfg["label_names"]
    logits = model(torch.stack([transform(read_image(f"new/{label}.png")) for label in classes]))
    assert_allclose(logits.detach(), ANSWERS["local-dir"], atol=ROUNDING)


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "moved"])
def test_extract_runs_again_into_its_folder(moved, project, run):
    if not moved:
        as_if_written_in(project, "runs/svm")
    # The changelog's upgrade step. Without it the 12-bit pictures get their own range, and other rows.
    run("extract photos --svm --model runs/model --scales 224,256 --out runs/svm --pixel-range 0,65535")
    before, after = RELEASED / "project/runs/svm", project / "runs/svm"
    index, rows = json_lines((before / "index.jsonl").read_text()), np.load(before / "features.npy")
    assert_holds(json_lines((after / "index.jsonl").read_text()), index)
    assert_allclose(np.load(after / "features.npy"), rows, atol=ROUNDING)
    # The folds are drawn anew, so the score and C may differ. The new classifier must see what it learnt from.
    extractor = vggzoo.load_classifier(after, device="cpu", precision="fp32")[0]
    assert_allclose(extractor.transform([f"photos/{row['path']}" for row in index]), rows, atol=ROUNDING)


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "moved"])
def test_evaluate_runs_again_into_its_folder(moved, project, run):
    if not moved:
        as_if_written_in(project, "runs/evaluation")
    run("evaluate photos --model runs/model --out runs/evaluation")
    folders = project / "runs/evaluation", RELEASED / "project/runs/evaluation"
    results = [json.loads((folder / "results.json").read_bytes()) for folder in folders]
    assert_holds(*(own["metrics"] for own in results))
    assert_holds(*(json_lines((folder / "index.jsonl").read_text()) for folder in folders))
    views = [np.load(folder / own["views"][0]["file"]) for folder, own in zip(folders, results, strict=True)]
    assert_allclose(*views, atol=ROUNDING)


@pytest.mark.parametrize("command", [key for key in ANSWERS if key.startswith("localise ")])
def test_a_localiser_prints_the_same_boxes(command, run):
    for line, expected in zip(json_lines(run(command).out), ANSWERS[command], strict=True):
        assert_holds(line, {key: value for key, value in expected.items() if key != "boxes"})
        assert_allclose(line["boxes"], expected["boxes"], atol=1)  # they are rounded to whole pixels


def test_a_localiser_finds_the_same_edges_in_python(project):
    localiser = Localiser(["runs/finder"], device="cpu", precision="fp32")
    for found, expected in zip(localiser(NEW), ANSWERS["Localiser"], strict=True):
        for guess, then in zip(found.guesses, expected, strict=True):
            assert (guess.label, guess.score) == (then["label"], pytest.approx(then["score"], abs=ROUNDING))
            assert_allclose(guess.box, then["box"], atol=0.01)


@pytest.mark.parametrize("name", ANSWERS["recipes"])
def test_a_recipe_means_what_it_did(name, project):
    """A built-in one too, since a stopped run refuses a changed recipe."""
    stages = [asdict(stage) for stage in read_recipe(name).stages]
    for stage, expected in zip(json.loads(json.dumps(stages)), ANSWERS["recipes"][name]["stages"], strict=True):
        assert {key: stage[key] for key in expected} == expected


def test_a_stopped_run_ends_as_the_unbroken_one_did(project, run, two_threads):
    assert "Resuming at step 12." in run("train chain.toml photos --out runs/stopped --workers 1").err
    folders = project / "runs/stopped", RELEASED / "unbroken"
    curve, expected = (json_lines((folder / "metrics.jsonl").read_text()) for folder in folders)
    assert_holds(curve, [{key: line[key] for key in line.keys() - {"images_per_second"}} for line in expected])
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in folders), rtol=0, atol=ROUNDING)
    # Its 12-bit pictures were read from 0 to 65535 to the last step, so the model has to read them that way.
    command = "predict new --model runs/stopped --json"
    assert_holds(json_lines(run(command).out), ANSWERS["unbroken"])


def test_a_run_resumes_after_recipes_have_gained_keys(project, run):
    description = json.loads((file := project / "runs/stopped/run.json").read_bytes())
    for stage in description["recipe"]["stages"]:
        del stage["drop_at"], stage["regress"]
    file.write_text(json.dumps(description))
    assert "Resuming at step 12." in run("train chain.toml photos --out runs/stopped --workers 1").err


def test_a_finished_run_is_lengthened_and_keeps_the_pictures_that_it_held_out(project, run, vggzoo_cli):
    evaluate = "evaluate photos --model runs/model --split val --views single-crop"
    assert "repeat its `vggzoo train` command" in vggzoo_cli(*evaluate.split()).err
    command = "train model.toml photos --out runs/model --workers 1 --set steps=49"
    assert "Resuming at step 48." in run(command).err
    assert "is already finished" in run(command).err
    folders = RELEASED / "project/runs/model", project / "runs/model"
    before, after = (json_lines((folder / "metrics.jsonl").read_text()) for folder in folders)
    assert after[:-2] == before
    assert after[-1]["loss"] == pytest.approx(before[-1]["loss"], rel=0.1)  # one more step, at a rate of 3e-5
    assert "on 3 val pictures" in run(evaluate).out


def test_a_finished_run_is_known_as_finished(project, run):
    command = "train localise boxes.csv --model runs/model --set batch=4 --set steps=8 --out runs/finder --workers 1"
    assert run(command).err.count("is already finished") == 3
    after, before = project / "runs/finder", RELEASED / "project/runs/finder"
    assert (after / "model.safetensors").read_bytes() == (before / "model.safetensors").read_bytes()
    means = (json.loads((folder / "localisation.json").read_bytes())["mean_boxes"] for folder in (after, before))
    assert_holds(*means)
