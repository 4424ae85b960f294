import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

from tests.data.pictures import exif
from tests.evaluation import plainly
from tests.training.scenes import CLASSES, paint
from vggzoo.evaluation.fusion import View

QUICK = ("--precision", "fp32", "--device", "cpu")


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Twelve pictures of three of the two models' seven classes."""
    monkeypatch.chdir(tmp_path)
    paths = [f"{name}/{index}.png" for name in ("bee", "dog", "gnu") for index in range(4)]
    images = [plainly.picture(tmp_path / "pets" / path, seed=seed) for seed, path in enumerate(paths)]
    return images, [plainly.saved(tmp_path / name, seed=seed) for seed, name in enumerate(("one", "two"))]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def computed(folder):
    return [view["computed"] for view in results(folder)["views"]]


@pytest.mark.parametrize(("views", "top1", "top5"), [("single-crop", 28, 8), ("dense", 25, 6)])
def test_net_d_on_real_pictures_has_a_plain_scripts_errors(vggzoo_cli, real_data, tmp_path, views, top1, top5):
    outcome = vggzoo_cli("evaluate", real_data / "ilsvrc2012", "--views", views, "--out", tmp_path, *QUICK)
    run = results(tmp_path)
    assert run["pictures"] == 100
    assert abs(round(100 * run["metrics"]["top1_error"]) - top1) <= 2
    assert abs(round(100 * run["metrics"]["top5_error"]) - top5) <= 2
    assert all(words in outcome.out for words in ("95% interval", "27.0% / 8.8%", "are not the paper's"))


def test_errors_are_those_of_the_plain_fusion_and_no_view_is_computed_twice(vggzoo_cli, pets, tmp_path):
    images, models = pets
    assert vggzoo_cli("evaluate", "pets", "--model", "one", "--scales", "224", *QUICK).status == 0
    assert vggzoo_cli("evaluate", "pets", "--model", "one", "--model", "two", "--scales", "224,256", *QUICK).status == 0
    [folder] = (tmp_path / "runs").iterdir()
    assert computed(folder) == [0, 12, 12, 12]

    each = np.array([[plainly.dense(m, image, q) for image in images] for m in models for q in (224, 256)])
    for view, expected in zip(results(folder)["views"], each, strict=True):
        np.testing.assert_allclose(np.load(folder / view["file"]), expected, atol=1e-4)
    hits = np.argsort(-each.mean(axis=0)) == np.repeat([1, 3, 6], 4)[:, None]
    expected = {"top1_error": 1 - hits[:, 0].mean(), "top5_error": 1 - hits[:, :5].any(axis=1).mean()}
    assert results(folder)["metrics"] == pytest.approx(expected)
    index = [json.loads(line) for line in (folder / "index.jsonl").read_text().splitlines()]
    assert [row["rank"] for row in index] == (hits.argmax(axis=1) + 1).tolist()

    plainly.saved(tmp_path / "two", seed=5)
    plainly.picture(tmp_path / "pets/bee/0.png", seed=99)
    vggzoo_cli("evaluate", "pets", "--model", "two", "--model", "one", "--scales", "256", *QUICK)
    assert computed(folder) == [12, 1]


def test_an_interrupted_run_resumes(vggzoo_cli, pets, tmp_path, monkeypatch):
    def interrupted(view, sources, whole=View.__call__):
        yield from whole(view, sources[:5])
        raise KeyboardInterrupt

    command = ("evaluate", "pets", "--model", "one", "--scales", "64", "--out", "out", *QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(View, "__call__", interrupted)
        assert vggzoo_cli(*command).status == 130
    assert vggzoo_cli(*command).status == 0 and computed(tmp_path / "out") == [7]


def test_two_ranks_equal_one(vggzoo_cli, pets, tmp_path):
    (tmp_path / "pets/dog/broken.jpg").write_text("no picture")
    command = ("evaluate", "pets", "--model", "one", "--scales", "64,96", *QUICK)
    vggzoo_cli(*command, "--out", "alone")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ran = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "vggzoo", *command, "--out", "ranks"], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("Top-1 error") == 1
    alone, ranks = results(tmp_path / "alone"), results(tmp_path / "ranks")
    assert all(alone[key] == ranks[key] for key in ("views", "skipped", "metrics"))
    for view in alone["views"]:
        np.testing.assert_allclose(*(np.load(tmp_path / run / view["file"]) for run in ("alone", "ranks")), atol=1e-6)


def test_a_few_synsets_map_to_their_outputs_and_ignore_rotation(vggzoo_cli, tmp_path):
    model = plainly.saved(tmp_path / "net", names=None, outputs=1000)
    image = plainly.picture(tmp_path / "scratch.png")
    order = np.argsort(-plainly.dense(model, image, 224))
    for number, rank in enumerate((0, 3, 700), start=1):
        folder = tmp_path / "val" / ImageNetInfo().index_to_label_name(order[rank])
        plainly.picture(folder / f"ILSVRC2012_val_{number:08}.png", exif=exif(6))
    vggzoo_cli(
        "evaluate", tmp_path / "val", "--model", tmp_path / "net", "--scales", 224, "--out", tmp_path / "out", *QUICK
    )
    run = results(tmp_path / "out")
    assert run["metrics"] == pytest.approx({"top1_error": 2 / 3, "top5_error": 1 / 3})
    np.testing.assert_allclose(
        np.load(tmp_path / "out" / run["views"][0]["file"])[0], plainly.dense(model, image, 224), atol=1e-5
    )


@pytest.mark.parametrize(
    ("names", "outputs", "message"),
    [
        (None, 1000, 'does not know 3 of the 3 classes, such as "bee". It knows ILSVRC\'s'),
        (("Bee", "dog", "gnu"), 3, "Did you mean Bee?"),
        (None, 3, "does not say what its classes are"),
        (("bee", "dog", "gnu", "dog"), 4, "one name"),
    ],
)
def test_a_mismatch_of_classes_is_an_error(vggzoo_cli, pets, tmp_path, names, outputs, message):
    plainly.saved(tmp_path / "other", names, outputs=outputs)
    outcome = vggzoo_cli("evaluate", "pets", "--model", "other")
    assert outcome.status == 2 and message in outcome.err and not (tmp_path / "runs").exists()


def test_a_list_counts_each_picture_once_and_with_one_class(vggzoo_cli, pets, tmp_path):
    rows = "path,label\npets/bee/0.png,bee\npets/bee/0.png,bee\npets/dog/0.png,dog\npets/dog/1.png,\n"
    (tmp_path / "list.csv").write_text(rows)
    outcome = vggzoo_cli("evaluate", "list.csv", "--model", "one", "--scales", "64")
    assert "on 2 pictures" in outcome.out and "want of a label: 1" in outcome.out
    assert '2 classes: "bee", "dog"' in outcome.out and '"label" as the label' in outcome.out
    (tmp_path / "list.csv").write_text(f"{rows}pets/dog/0.png,cat\n")
    assert 'is both "dog" and "cat"' in vggzoo_cli("evaluate", "list.csv", "--model", "one").err


def test_a_picture_that_one_view_cannot_read_is_left_out_of_all(vggzoo_cli, pets, tmp_path, monkeypatch):
    command = ("evaluate", "pets", "--model", "one", "--scales", "64,96", "--out", "out", *QUICK)
    vggzoo_cli(*command)
    before = results(tmp_path / "out")["metrics"], (tmp_path / "out/index.jsonl").read_text()
    monkeypatch.setattr("vggzoo.data.header.MAX_RESCALED_PIXELS", 41_000)
    plainly.picture(tmp_path / "pets/bee/<b>long.png", 20, 100)
    assert "Skipped bee/<b>long.png" in vggzoo_cli(*command).err
    assert (results(tmp_path / "out")["metrics"], (tmp_path / "out/index.jsonl").read_text()) == before
    assert "&lt;b&gt;long" in (tmp_path / "out/report.html").read_text()
    assert vggzoo_cli(*command, "--strict").status == 2


def test_predict_takes_the_same_views(vggzoo_cli, pets):
    (image, *_), (model, _) = pets
    outcome = vggzoo_cli("predict", "pets/bee/0.png", "--model", "one", "--views", "single-crop", "--json", *QUICK)
    expected = plainly.single_crop(model, image, 256)
    assert json.loads(outcome.out)["labels"] == [plainly.PETS[index] for index in np.argsort(-expected)[:5]]
    assert json.loads(outcome.out)["scores"] == pytest.approx(np.sort(expected)[::-1][:5], abs=1e-4)


def test_a_stopped_run_leaves_results_only_if_their_views_are_unchanged(vggzoo_cli, pets, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    command = ("evaluate", "pets", "--model", "one", "--out", "run", *QUICK)
    assert vggzoo_cli(*command, "--scales", "224").status == 0
    monkeypatch.setattr("vggzoo.evaluation.run.Evaluation._finish", stop)
    assert vggzoo_cli(*command, "--scales", "224,256").status
    assert computed(tmp_path / "run") == [12]
    plainly.picture(tmp_path / "pets/bee/0.png", seed=99)
    assert vggzoo_cli(*command, "--scales", "224").status
    assert not (tmp_path / "run/results.json").exists()


def test_a_split_that_leaks_is_also_scored_without_its_leaks(vggzoo_cli, tmp_path):
    data = paint(tmp_path / "data")
    plainly.saved(tmp_path / "net", CLASSES)
    command = ["evaluate", data, "--model", tmp_path / "net", "--scales", 64, "--out", tmp_path / "out", *QUICK]
    vggzoo_cli(*command)
    clean = results(tmp_path / "out")
    for name in ("0.jpg", "1.jpg"):
        Image.open(data / "train/red" / name).reduce(2).save(data / "val/red" / f"small {name}")
    assert "2 pictures have a copy or their group in train" in vggzoo_cli(*command).out
    leaky = results(tmp_path / "out")
    assert (clean["without_leaks"], leaky["pictures"]) == (None, 11)
    assert leaky["without_leaks"] == {"pictures": 9, "metrics": clean["metrics"]}
