import json
import shutil
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest
from narrow_nets import seeded
from sklearn.metrics import balanced_accuracy_score

import vggzoo
from tests.pictures import THREE, class_folders, lines, results, tinted
from vggzoo.features.classifier import Classifier
from vggzoo.files import exclusive
from vggzoo.weights.folder import save_folder


def test_one_command_gives_descriptors_a_score_and_a_classifier(extract, photos, out, narrow_model):
    said = extract(photos, "--svm")
    index, run = lines(out / "index.jsonl"), results(out)
    assert index[0] == {"path": "blue/0.png", "label": "blue", "split": None}
    files = [photos / row["path"] for row in index]
    expected = vggzoo.Extractor(narrow_model, scales=(64,)).transform(files)
    np.testing.assert_allclose(np.load(out / "features.npy", mmap_mode="r"), expected, atol=2e-3)
    assert (run["format"], run["metrics"]) == (1, {"mean_class_recall": 1, "accuracy": 1})
    assert run["weights"][0]["origin"] == "Seeded random numbers, for tests"
    assert "5-fold" in said.out
    assert "Describing" in said.err
    assert vggzoo.load_classifier(out).predict(files).tolist() == [row["label"] for row in index]


def test_labels_that_mean_nothing_score_near_chance_and_every_prediction_is_saved(extract, tmp_path, out):
    for index in range(90):
        tinted(tmp_path / "photos" / "aab"[index % 3] / f"{index}.png", 0, index)
    extract(tmp_path / "photos", "--svm")
    saved = lines(out / "predictions.jsonl")
    assert sorted(one["row"] for one in saved) == list(range(90))
    recall = balanced_accuracy_score([one["label"] for one in saved], [one["labels"][0] for one in saved])
    assert results(out)["metrics"]["mean_class_recall"] == pytest.approx(recall)
    assert recall < 0.7
    assert results(out)["spread"]["accuracy"] > 0


def test_the_datas_own_test_split_is_scored_and_never_learnt(extract, tmp_path, out):
    class_folders(tmp_path / "photos/train", THREE)
    class_folders(tmp_path / "photos/test", {"green": 20, "red": 20}, first_seed=100)  # the labels are swapped
    shutil.copy(tmp_path / "photos/train/blue/0.png", tmp_path / "photos/test/red/copy.png")
    said = extract(tmp_path / "photos", "--svm").out
    assert results(out)["metrics"]["accuracy"] == 0
    assert vggzoo.load_classifier(out).predict([tmp_path / "photos/test/green/0.png"]) == ["red"]
    assert "1 identical" in said
    assert "could be held out: blue" in said


def test_copies_and_groups_stay_on_one_side(extract, photos, out):
    shutil.copy(photos / "red/0.png", photos / "red/copy.png")
    files = sorted(path.relative_to(photos) for path in photos.glob("*/*.png"))
    rows = [
        f"{file},{file.parent},{'' if file.stem == 'copy' else f'{file.parent}{int(file.stem) // 2}'}" for file in files
    ]
    (photos / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    extract(photos / "list.csv", "--svm")
    fold = {one["path"]: one["fold"] for one in lines(out / "predictions.jsonl")}
    assert fold["red/copy.png"] == fold["red/0.png"]
    assert all(fold[f"{name}/{i}.png"] == fold[f"{name}/{i + 1}.png"] for name in THREE for i in (0, 2, 4))
    assert results(out)["duplicates"]["identical"] == 0


def test_the_classes_and_the_columns_used_are_printed(extract, photos, out):
    rows = [f"{name}/{i}.png,{name},{i > 3},cloudy" for name in THREE for i in range(6)]
    (photos / "list.csv").write_text("\n".join(["path,label,is_valid,weather", *rows]))
    said = extract(photos / "list.csv", "--svm")
    assert '3 classes: "blue", "green", "red"' in said.err
    assert '"is_valid" as the split. Not used: "weather".' in said.out
    assert results(out)["scheme"] == "trained on train, scored on val"


def test_tiny_classes_and_unlabelled_pictures(extract, tmp_path, out):
    photos = class_folders(tmp_path / "photos", {"many": 12, "two": 2, "one": 1})
    tinted(photos / "loose.png", 0, 77)
    said = extract(photos, "--svm").out
    assert {one["name"]: one["score"] for one in results(out)["classes"]} == {"many": 1, "two": 1, "one": None}
    assert "could be held out: one" in said
    assert "without a label, described but neither learnt nor scored: 1" in said
    assert vggzoo.load_classifier(out).predict([photos / "one/0.png"]) == ["one"]


def test_a_picture_listed_under_two_labels_makes_the_task_multi_label(extract, photos, out):
    rows = [
        f"{name}/{i}.png,{label}" for name in THREE for i in range(6) for label in {name, name.replace("red", "warm")}
    ]
    (photos / "list.csv").write_text("\n".join(["path,label", *rows]))
    extract(photos / "list.csv", "--svm")
    assert results(out)["metrics"] == {"mean_average_precision": 1}
    assert [row["label"] for row in lines(out / "index.jsonl")][::6] == [["red", "warm"], ["green"], ["blue"]]


def test_a_broken_picture_is_skipped_and_named_or_stops_a_strict_run(extract, photos, out):
    extract(photos)
    clean = np.load(out / "features.npy")
    (photos / "green/2.png").write_bytes((photos / "green/2.png").read_bytes()[:200])
    assert "green/2.png" in extract(photos, "--strict", status=2).err
    np.testing.assert_array_equal(np.load(out / "features.npy"), clean)
    assert "Skipped green/2.png" in extract(photos, "--svm").err
    assert [one["path"] for one in results(out)["skipped"]] == ["green/2.png"]
    np.testing.assert_array_equal(np.load(out / "features.npy"), np.delete(clean, 8, axis=0))
    assert lines(out / "index.jsonl")[8]["path"] == "green/3.png"


def test_a_rerun_computes_only_new_or_changed_pictures(extract, photos, out):
    extract(photos)
    tinted(photos / "red/new.png", 0, 50)
    tinted(photos / "blue/0.png", 2, 51)
    (photos / "green/0.png").rename(photos / "green/renamed.png")
    assert "2 computed, 17 reused" in extract(photos).out
    reused = np.load(out / "features.npy")
    shutil.rmtree(out)
    extract(photos)
    np.testing.assert_allclose(reused, np.load(out / "features.npy"), atol=2e-3)


@pytest.mark.parametrize(
    "change",
    [["--scales", 65], ["--layer", "fc7"], ["--precision", "bf16"], ["--no-flip"], "weights", "decoding"],
    ids=str,
)
def test_no_change_of_settings_reuses_a_row(extract, photos, out, tmp_path, monkeypatch, change):
    def run(*flags, seed=0):
        save_folder(seeded("vgg_narrow_a", seed), tmp_path / "model", origin="random", licence="mit")
        extract(photos, "--precision", "fp32", *flags, model=tmp_path / "model")
        return results(out)["computed"]

    assert (run(), run()) == (18, 0)
    if change == "decoding":
        monkeypatch.setattr("vggzoo.engine.engine.DECODING_RULES", -1)
    assert run(*change if isinstance(change, list) else (), seed=int(change == "weights")) == 18


@pytest.mark.parametrize(("precision", "computed"), [("auto", 18), ("fp32", 0)])
def test_other_rules_for_drafts_spare_runs_that_take_none(extract, photos, out, monkeypatch, precision, computed):
    extract(photos, "--precision", precision)
    monkeypatch.setattr("vggzoo.engine.engine.DRAFT_RULES", -1)
    extract(photos, "--precision", precision)
    assert results(out)["computed"] == computed


def test_a_killed_run_resumes_and_two_ranks_equal_one(vggzoo_cli, narrow_model, tmp_path):
    photos = class_folders(tmp_path / "photos", {"red": 70, "green": 71})
    (photos / "red/broken.png").write_text("no")
    command = ["extract", photos, "--model", narrow_model, "--device", "cpu", "--svm", "--out"]
    with subprocess.Popen([sys.executable, "-m", "vggzoo", *command, tmp_path / "killed"]) as process:
        while process.poll() is None and not any(file.stat().st_size for file in tmp_path.glob("killed/.*.journal")):
            time.sleep(0.005)
        process.kill()
    for name in ("killed", "unbroken"):
        assert vggzoo_cli(*command, tmp_path / name).status == 0
    assert 0 < results(tmp_path / "killed")["computed"] < 141
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*torchrun, "-m", "vggzoo", *command, tmp_path / "ranks"], check=True)
    for name in ("killed", "ranks"):
        np.testing.assert_allclose(*(np.load(tmp_path / one / "features.npy") for one in (name, "unbroken")), atol=2e-3)
        assert results(tmp_path / name)["skipped"] == results(tmp_path / "unbroken")["skipped"] != []


def test_a_score_stays_exactly_as_long_as_its_rows_and_labels(extract, photos, out):
    extract(photos, "--svm")
    extract(photos)
    assert results(out)["metrics"]
    assert (out / "predictions.jsonl").exists()
    (photos / "red").rename(photos / "rouge")
    extract(photos)
    assert (results(out)["metrics"], results(out)["computed"]) == ({}, 0)
    assert not (out / "predictions.jsonl").exists()


def test_an_interruption_never_leaves_an_index_of_other_rows(extract, photos, out, monkeypatch):
    extract(photos)
    (photos / "blue/0.png").rename(photos / "red/moved.png")
    monkeypatch.setattr("vggzoo.features.extract.write_lines", lambda *_, **__: sys.exit(9))
    extract(photos, status=9)
    assert not (out / "index.jsonl").exists()


def test_a_file_in_two_classes_and_a_class_lost_to_damage_are_named(extract, photos):
    shutil.copy(photos / "red/0.png", photos / "blue/same.png")
    assert "blue/same.png and red/0.png" in extract(photos, "--svm").out
    for file in photos.glob("[rg]*/*"):
        file.write_text("no")
    assert "Skipped green/5.png" in extract(photos, "--svm", status=2).err


def test_the_sample_neither_replaces_a_run_nor_becomes_data(vggzoo_cli, extract, narrow_model, photos, out):
    flags = ["--model", narrow_model, "--scales", 32, "--out"]
    assert vggzoo_cli("extract", *flags, photos / "runs/sample").status == 0
    extract(photos)
    assert results(out)["rows"] == 18
    assert "Give DATA" in vggzoo_cli("extract", *flags, out).err


def test_someone_elses_folder_and_a_second_process_are_refused(extract, photos, out):
    out.mkdir()
    (out / "results.json").write_text("my thesis")
    assert "did not write" in extract(photos, status=2).err
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("results.json", "my thesis")]
    (out / "results.json").unlink()
    with exclusive(out):
        assert "Another process" in extract(photos, status=2).err


def test_different_jobs_get_different_default_folders(vggzoo_cli, narrow_model, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for data, scale in [(photos, 64), ("photos", 64), (photos, 65), (class_folders(tmp_path / "b/photos", THREE), 64)]:
        assert vggzoo_cli("extract", data, "--model", narrow_model, "--scales", scale).status == 0
    assert len(list(tmp_path.glob("runs/photos-*/features.npy"))) == 3


def test_mistakes_get_a_short_message_and_leave_nothing(extract, photos, out, tmp_path):
    (tmp_path / "empty").mkdir()
    for data, flags, words in [
        (tmp_path / "empty", [], "no pictures"),
        (class_folders(tmp_path / "one", {"cat": 3}), ["--svm"], 'one class, "cat"'),
        (photos / "red", ["--svm"], "no labels"),
        (photos, ["--model", "vgg_d_repr"], "Did you mean vgg_d_repro?"),
        (photos, ["--scales", "big"], "256,384"),
        (photos, ["--scales", "8"], "at least 32"),
        (photos, ["--scales", "99999"], "short side from"),
        (photos, ["--protocol", "mnist"], "caltech101"),
        (photos, ["--protocol", "caltech101", "--svm"], "trains on 30"),
        (photos, ["--box"], "no boxes"),
    ]:
        [message] = extract(data, *flags, status=2).err.splitlines()
        assert words in message
        assert not out.exists()


def test_without_data_it_says_that_it_uses_the_sample(vggzoo_cli, narrow_model, out):
    outcome = vggzoo_cli("extract", "--svm", "--model", narrow_model, "--scales", 64, "--out", out)
    assert "built-in sample" in outcome.err
    assert (results(out)["rows"], len(results(out)["classes"])) == (200, 10)
    assert results(out)["metrics"]["accuracy"] > 0.3


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from vggzoo.cli.main import main\ntry: main(['extract', '--help'])\nfinally: print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "--svm" in words
    assert not {"torch", "numpy", "numba"} & set(words)


def test_a_classifier_in_format_1_opens(tmp_path):
    """Written here byte by byte, so that no change to the writer can hide a change to the format."""
    settings = {"models": ["m"], "layer": None, "scales": [256], "combine": "stack", "flip": True, "box": False}
    about = {"format": 1, "classes": ["a", "b"], "multi_label": False, "settings": settings, "sha256": ["0"]}
    data = np.float32([1, 2, 3, 4]).tobytes()
    header = json.dumps({
        "__metadata__": {"vggzoo": json.dumps(about), "crc32": str(zlib.crc32(json.dumps(about).encode() + data))},
        "weight": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "bias": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]},
    }).encode()  # fmt: skip
    (tmp_path / "classifier.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    loaded = Classifier.load(tmp_path)
    assert (loaded.weight.tolist(), loaded.bias.tolist(), loaded.classes) == ([[1], [2]], [3, 4], ["a", "b"])
    assert loaded.settings.scales == (256,)
