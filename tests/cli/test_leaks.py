"""No score of `extract --svm` is flattered by pictures that were as good as trained on."""

import numpy as np
import pytest

from tests.pictures import THREE, lines, results, tinted
from tests.splits.copies import altered, caltech_photos, copies_with_random_labels
from vggzoo.svm.solver import Solver


@pytest.fixture
def parted(monkeypatch, out):
    """Of some sets of paths, those that any SVM was trained on a part of. The SVMs that choose C count too."""
    trained, path = [], Solver.path

    def watched(solver, targets, row_weights, costs):
        trained.append(row_weights > 0)
        return path(solver, targets, row_weights, costs)

    def among(sets):
        assert len(trained) > 10
        column = dict(zip((row["path"] for row in lines(out / "index.jsonl")), np.transpose(trained), strict=True))
        return [paths for paths in sets if any((column[path] != column[paths[0]]).any() for path in paths)]

    monkeypatch.setattr(Solver, "path", watched)
    return among


def test_altered_copies_with_random_labels_and_names_score_near_chance(vggzoo_cli, real_data, tmp_path, out, parted):
    sets = copies_with_random_labels(tmp_path / "photos", caltech_photos(real_data, 40))
    said = vggzoo_cli("extract", tmp_path / "photos", "--svm", "--scales", 128, "--out", out).out
    assert results(out)["metrics"]["accuracy"] < 0.65
    assert parted(sets) == []
    assert "kept on one side of each split: 120 files, in 40 sets" in said


def test_of_photos_that_look_alike_only_true_copies_are_merged(vggzoo_cli, real_data, tmp_path, out):
    photos = [
        photo for name in ("lotus", "sunflower") for photo in sorted(real_data.glob(f"caltech101/*/{name}/*"))[:25]
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *(f"{photo},{photo.parent.name}" for photo in photos)]))
    assert vggzoo_cli("extract", tmp_path / "list.csv", "--svm", "--scales", 128, "--out", out).status == 0
    one_photo_twice = [{"path": "lotus/image_0006.jpg"}, {"path": "lotus/image_0015.jpg"}]  # so in Caltech-101 itself
    assert (results(out)["rows"], results(out)["copies"]) == (
        50,
        {"pictures": 2, "sets": 1, "examples": [one_photo_twice]},
    )


def test_files_that_roboflow_made_from_one_picture_stay_on_one_side(extract, tmp_path, parted):
    sets = [[f"{'ab'[n % 2]}/p{n}_jpg.rf.{3 * n + copy:032x}.jpg" for copy in range(3)] for n in range(14)]
    for seed, path in enumerate(np.ravel(sets)):
        tinted(tmp_path / "export" / path, 0, seed)
    extract(tmp_path / "export", "--svm")
    assert parted(sets) == []


def test_no_patient_lies_on_both_sides(extract, photos, parted):
    patients = [[f"{name}/{visit}.png" for name in THREE] for visit in range(6)]
    rows = [f"{path},{path.split('/')[0]},P{number}" for number, paths in enumerate(patients) for path in paths]
    (photos / "list.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    extract(photos / "list.csv", "--svm")
    assert parted(patients) == []


def test_the_users_own_split_is_also_scored_without_its_leaks(extract, real_data, tmp_path, out):
    photos, clean = caltech_photos(real_data, 30), set()
    for number, photo in enumerate(photos):
        name = f"{'ab'[number % 2]}/{number}.jpg"
        if number < 20:
            altered(photo, "resized", tmp_path / "data/train" / name)
        else:
            clean.add(f"test/{name}")
        if number >= 10:
            altered(photo, "recompressed", tmp_path / "data/test" / name)
    said = extract(tmp_path / "data", "--svm").out
    right = {one["path"]: one["labels"][0] == one["label"] for one in lines(out / "predictions.jsonl")}
    without = np.mean([right[path] for path in clean])
    assert len(right) == 20
    assert results(out)["metrics"]["accuracy"] == pytest.approx(np.mean(list(right.values())))
    assert results(out)["metrics"]["accuracy"] > without
    assert f"Without the leaks       {without:.1%}  (mean class recall on 10 pictures)" in said
    assert "Without the leaks" in (out / "report.html").read_text()
    pairs = {pair["test"]: pair["train"] for pair in results(out)["duplicates"]["pairs"]}
    assert pairs == {path: path.replace("test", "train") for path in right.keys() - clean}


def test_a_test_split_that_is_all_leaks_is_called_so(extract, photos, out):
    rows = [f"{name}/{i}.png,{name},{'train' if i < 4 else 'test'},{name}{i % 2}" for name in THREE for i in range(6)]
    (photos / "list.csv").write_text("\n".join(["path,label,split,group", *rows]))
    assert "says nothing of new pictures" in extract(photos / "list.csv", "--svm").out
    assert results(out)["without_leaks"] == {"pictures": 0, "metrics": {}}
