"""A run can be moved and passed on: it still predicts, and says nothing of the folders on its machine."""

import json
import shutil

import pytest

import vggzoo
from tests.evaluation import plainly
from tests.localisation import runs
from tests.pictures import class_folders, results, tinted

SHARED = "results.json", "report.html", "classifier.safetensors"


@pytest.fixture
def project(tmp_path):
    """With a copy, a file under two labels, a broken file and a mask, each of which a run has something to say of."""
    project = tmp_path / "alice-private/project"
    photos = class_folders(project / "photos", {"cat": 4, "dog": 4})
    shutil.copy(photos / "cat/0.png", photos / "dog/same.png")
    (photos / "dog/broken.png").write_text("no")
    tinted(photos / "cat/masks/0.png", 2, 0)
    plainly.saved(project / "model", runs.CLASSES)
    return project


@pytest.mark.parametrize("data", ["folder", "list", "list and --images"])
@pytest.mark.parametrize("command", ["extract", "evaluate", "localise"])
def test_what_people_share_holds_no_absolute_path(vggzoo_cli, project, tmp_path, command, data):
    photos, listed, out = project / "photos", project / "lists/list.csv", project / "out"
    rows = [f"{file},{file.parent.name},0,0,20,20" for file in sorted(photos.glob("*/*.png"))]
    listed.parent.mkdir()
    listed.write_text("\n".join(["path,label,xmin,ymin,xmax,ymax", *rows]))
    runs.made_up(project / "run")
    sources = {"folder": [photos], "list": [listed], "list and --images": [listed, "--images", photos]}[data]
    flags = {
        "extract": ["--svm", "--model", project / "model", "--scales", 64],
        "evaluate": [f"--model={project / 'model'}", "--scales", 64],
        "localise": ["--run", project / "run", "--views", "single-crop"],
    }[command]
    outcome = vggzoo_cli(command, *sources, *flags, "--precision", "fp32", "--out", out)
    assert outcome.status == 0, outcome.err
    for name in SHARED[: 3 if command == "extract" else 2]:
        text = (out / name).read_text("latin-1")
        assert [line for line in text.splitlines() if "alice-private" in line or tmp_path.name in line] == []
    assert results(out)["skipped"][0]["path"].endswith("dog/broken.png")
    assert "data:image/jpeg" in (out / "report.html").read_text()


def test_neither_a_missing_file_nor_a_model_in_the_home_gives_the_home_away(extract, project, out, monkeypatch):
    monkeypatch.setenv("HOME", str(project.parent))
    files = [*sorted(project.glob("photos/*/*.png")), project / "photos/cat/gone.png"]
    rows = (f"{file},{file.parent.name}" for file in files)
    (project / "photos/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    assert "gone.png" in extract(project / "photos", "--svm", model=f"local-dir:{project / 'model'}").out
    assert not any(b"alice-private" in (out / name).read_bytes() for name in SHARED)


@pytest.mark.parametrize(
    "moves",
    [
        {"project": "moved"},
        {"project/runs/first": "moved/runs/first"},
        {"project/runs/first": "moved/runs/first", "project/model": "moved/runs/model"},
        {"project/runs/first": "moved/runs/first", "project/model": "moved/runs/first/model"},
    ],
    ids=["together", "the run alone", "side by side", "the model into the run"],
)
def test_a_run_made_with_a_model_folder_predicts_after_a_move(vggzoo_cli, project, tmp_path, moves):
    def predict(run):
        outcome = vggzoo_cli("predict", picture, "--run", run, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    picture, home = tinted(tmp_path / "new.png", 1, 77), project.parent
    flags = ["--svm", "--model", project / "model", "--scales", 64, "--out", project / "runs/first"]
    assert vggzoo_cli("extract", project / "photos", *flags).status == 0
    before = predict(project / "runs/first")
    for old, new in moves.items():
        (home / new).parent.mkdir(parents=True, exist_ok=True)
        (home / old).rename(home / new)
    assert predict(home / "moved/runs/first") == before
    assert vggzoo.load_classifier(home / "moved/runs/first").predict([picture]) == ["dog"]


def test_a_moved_model_reuses_its_rows_and_a_lost_one_is_named(extract, vggzoo_cli, project, out):
    extract(project / "photos", "--svm", model=project / "model")
    moved = project.rename(project.with_name("moved"))
    outcome = vggzoo_cli("predict", moved / "photos", "--run", out)
    assert outcome.status == 2 and 'needs the model folder "model"' in outcome.err
    extract(moved / "photos", model=moved / "model")
    assert results(out)["computed"] == 0
