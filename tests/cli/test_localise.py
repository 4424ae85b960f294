import json

import numpy as np
import pytest
from PIL import Image

import vggzoo
from tests.data.pictures import exif
from tests.evaluation import plainly
from tests.localisation import runs
from vggzoo.localisation.run import ANSWER

SIMPLE = ("--run", "run", "--views", "single-crop", "--scales", "224", "--out", "out", "--precision", "fp32")


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    """In a crop, it always puts the cat on the left half, the dog on the top half and the fox on all of it."""
    monkeypatch.chdir(tmp_path)
    runs.made_up(tmp_path / "run", answer=[-1, 0, 0, 2, 0, -1, 2, 0, 0, 0, 2, 2])


def test_plain_pictures_get_boxes_in_their_upright_pixels_and_are_drawn(vggzoo_cli, tmp_path):
    plainly.picture(tmp_path / "a/photo.png", 400, 600)
    plainly.picture(tmp_path / "b/photo.png", 400, 600, exif=exif(6))
    (tmp_path / "b/broken.jpg").write_text("no picture")
    outcome = vggzoo_cli("localise", "a", "b", *SIMPLE, "--json")
    wide, tall = map(json.loads, outcome.out.splitlines())
    assert dict(zip(wide["labels"], wide["boxes"], strict=True)) == {
        "cat": [100, 0, 299, 399],
        "dog": [100, 0, 499, 199],
        "fox": [100, 0, 499, 399],
    }
    assert tall["boxes"][tall["labels"].index("fox")] == [0, 100, 399, 499]
    assert "Skipped b/broken.jpg" in outcome.err
    for line, size in ((wide, (600, 400)), (tall, (400, 600))):
        image, (xmin, _, _, ymax) = Image.open(tmp_path / "out" / line["drawn"]), line["boxes"][0]
        assert image.size == size and np.abs(np.subtract(image.getpixel((xmin + 1, ymax - 1)), ANSWER)).max() < 50
    assert "x 100–299    y 0–399      cat" in vggzoo_cli("localise", "a/photo.png", *SIMPLE).out
    assert len(list((tmp_path / "out/pictures").iterdir())) == 1


def test_labelled_data_is_scored_for_each_picture_and_class(vggzoo_cli, tmp_path):
    for name in "abc":
        plainly.picture(tmp_path / f"{name}.png", 100, 100, seed=ord(name))
    rows = [
        *("a.png,cat,0,0,49,99,val", "a.png,cat,90,90,99,99,val"),  # one of two is enough
        "a.png,dog,0,0,99,99,val",  # exactly half is not
        *("b.png,dog,0,0,99,98,val", "b.png,fox,0,0,9,9,val", "c.png,owl,0,0,9,9,train"),
    ]
    (tmp_path / "boxes.csv").write_text("\n".join(["path,label,xmin,ymin,xmax,ymax,split", *rows]))
    outcome = vggzoo_cli("localise", "boxes.csv", *SIMPLE)
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["metrics"] == {"localisation_error": 0.5, "mean_box_error": 0.5}
    lines = [json.loads(line)["found"] for line in (tmp_path / "out/boxes.jsonl").read_text().splitlines()]
    assert lines == [{"cat": True, "dog": False}, {"dog": True, "fox": False}]
    assert (
        "4 objects, with the true class given" in outcome.out
        and "dog: missed" in (tmp_path / "out/report.html").read_text()
    )

    vggzoo_cli("localise", "boxes.csv", *SIMPLE)
    assert json.loads((tmp_path / "out/results.json").read_text())["computed"] == 0
    assert "with five guesses" in vggzoo_cli("localise", "boxes.csv", "--run", "run").out
    assert 'such as "owl"' in vggzoo_cli("localise", "boxes.csv", *SIMPLE, "--split", "train").err


def test_its_own_drawings_are_never_taken_for_pictures(vggzoo_cli, tmp_path):
    plainly.picture(tmp_path / "a.png")
    for _ in range(2):
        assert len(vggzoo_cli("localise", ".", *SIMPLE, "--json").out.splitlines()) == 1
    assert vggzoo_cli("localise", "out/pictures", *SIMPLE).status == 2 and any((tmp_path / "out/pictures").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("localise", "--run", "run/stages/classifier"), "no finished run of `vggzoo train localise`"),
        (("localise", "--run", "run", "--views", "multi-crop"), "single-crop or dense"),
        (("localise", "--run", "run", "--scales", "128"), "Raise the scale"),
        (("localise", "--run", "run", "--out", "run"), "Choose a new or empty folder"),
        (("localise", "--run", "run", "--split", "val"), "There are no boxes"),
        (("predict", "--model", "run"), "gives boxes, not classes"),
    ],
)
def test_mistakes_get_a_message(vggzoo_cli, tmp_path, arguments, message):
    plainly.picture(tmp_path / "a.png")
    outcome = vggzoo_cli(*arguments, "a.png")
    assert outcome.status == 2 and message in outcome.err


def test_a_split_that_leaks_is_also_scored_without_its_leaks(vggzoo_cli, tmp_path):
    for name, seed in {"a": 1, "b": 2, "c": 1}.items():
        plainly.picture(tmp_path / f"{name}.png", 100, 100, seed)
    rows = ["a.png,cat,0,0,49,99,val", "b.png,fox,0,0,9,9,val", "c.png,cat,0,0,49,99,train"]
    (tmp_path / "boxes.csv").write_text("\n".join(["path,label,xmin,ymin,xmax,ymax,split", *rows]))
    vggzoo_cli("localise", "boxes.csv", *SIMPLE)
    results = vggzoo.open_run(tmp_path / "out").results
    assert (results.metrics["localisation_error"], results.without_leaks["metrics"]["localisation_error"]) == (0.5, 1)
