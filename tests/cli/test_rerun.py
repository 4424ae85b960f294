"""A command that is run again on its --out goes on with the same DATA, and destroys nothing of another job's."""

import shutil

import pytest

import vggzoo
from tests.evaluation import plainly
from tests.localisation import runs
from tests.pictures import THREE, class_folders, lines, results, tinted
from vggzoo.features.classifier import Classifier


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_list(file, paths, box=""):
    header = "path,label" + ",xmin,ymin,xmax,ymax" * bool(box)
    file.write_text("\n".join([header, *(f"{path},{path.parent.name}{box}" for path in paths)]))
    return file


def pictures_in(folder):
    return sorted(path.relative_to(folder) for path in folder.glob("*/*.png"))


@pytest.mark.parametrize("flags", [["--svm"], []], ids=str)
def test_other_data_is_refused_and_nothing_is_lost(extract, photos, out, tmp_path, flags):
    extract(photos, "--svm")
    before = files_in(out)
    others = class_folders(tmp_path / "elsewhere/photos", THREE, first_seed=100)  # only the contents differ
    [message] = extract(others, *flags, status=2).err.splitlines()
    assert str(photos) in message and "--overwrite" in message
    assert files_in(out) == before


def test_overwrite_leaves_nothing_of_the_other_job(extract, photos, out, tmp_path):
    others = class_folders(tmp_path / "pets", {"cat": 3, "dog": 3}, first_seed=100)
    extract(photos, "--svm")
    extract(others, "--svm", "--overwrite")
    assert Classifier.load(out).classes == ["cat", "dog"]
    extract(others)
    extract(photos, status=2)
    extract(photos, "--overwrite")
    assert (results(out)["rows"], results(out)["metrics"]) == (18, {})
    assert not (out / "classifier.safetensors").exists()


def test_another_list_of_the_same_pictures_is_other_data(extract, photos):
    extract(write_list(photos / "colours.csv", pictures_in(photos)), "--svm")
    assert "colours.csv" in extract(write_list(photos / "other.csv", pictures_in(photos)), status=2).err


@pytest.mark.parametrize("data", ["photos", "photos/list.csv"])
def test_a_copy_of_a_run_without_its_hidden_files_still_knows_its_data(extract, photos, out, tmp_path, data):
    if data.endswith(".csv"):
        write_list(tmp_path / data, pictures_in(photos))
    extract(tmp_path / data, "--svm")
    for hidden in out.glob(".*"):
        hidden.unlink()
    assert "--overwrite" in extract(class_folders(tmp_path / "pets", THREE, first_seed=100), status=2).err
    assert "--overwrite" in extract(class_folders(tmp_path / "b/photos", {"cat": 3, "dog": 3}), status=2).err
    extract(tmp_path / data)


@pytest.mark.parametrize("kind", ["mount point", "link"])
def test_a_class_on_an_unmounted_disk_is_refused(extract, photos, out, tmp_path, kind):
    red, disk = photos / "red", tmp_path / "disk"
    if kind == "link":
        red.symlink_to(red.rename(disk))
    extract(photos, "--svm")
    before = files_in(out)
    if kind == "link":
        disk.rename(tmp_path / "unmounted")
    else:
        red.rename(disk)
        red.mkdir()
    message = extract(photos, "--svm", status=2).err
    assert str(red) in message and "mount" in message
    assert files_in(out) == before
    extract(photos, "--svm", "--overwrite")
    assert Classifier.load(out).classes == ["blue", "green"]


def merge_red_into_blue(photos):
    for file in list(photos.glob("red/*")):
        file.rename(photos / f"blue/red{file.name}")


@pytest.mark.parametrize(
    ("change", "counts", "computed"),
    [
        (lambda photos: class_folders(photos, {"pink": 30}, 100), {**THREE, "pink": 30}, 30),
        (lambda photos: [file.unlink() for file in photos.glob("*/[0-3].png")], dict.fromkeys(THREE, 2), 0),
        (lambda photos: shutil.rmtree(photos / "red"), {"green": 6, "blue": 6}, 0),
        (lambda photos: (photos / "red").rename(photos / "rouge"), {"rouge": 6, "green": 6, "blue": 6}, 0),
        (merge_red_into_blue, {"green": 6, "blue": 12}, 0),
    ],
    ids=["adding", "removing", "removing a class", "renaming a class", "relabelling a whole class"],
)
def test_a_change_within_the_same_data_is_an_ordinary_rerun(extract, photos, out, change, counts, computed):
    extract(photos, "--svm")
    change(photos)
    extract(photos, "--svm")
    assert {one["name"]: one["pictures"] for one in results(out)["classes"]} == counts
    assert results(out)["computed"] == computed


def test_moved_data_is_the_same_data(extract, photos, out, tmp_path):
    extract(photos, "--svm")
    moved = photos.rename(tmp_path / "archive")
    new = tinted(moved / "red/new.png", 0, 50)
    assert "1 computed, 18 reused" in extract(moved, "--svm").out
    assert vggzoo.load_classifier(out).predict([new]) == ["red"]


@pytest.mark.parametrize("command", ["evaluate", "localise"])
def test_scores_are_kept_from_other_data_too(vggzoo_cli, tmp_path, out, command):
    def run(folder, *flags):
        data = write_list(folder / "list.csv", pictures_in(folder), ",0,0,20,20")
        return vggzoo_cli(command, data, *net, "--views", "single-crop", "--precision", "fp32", "--out", out, *flags)

    runs.made_up(tmp_path / "run")
    plainly.saved(tmp_path / "model", runs.CLASSES)
    net = ("--run", tmp_path / "run") if command == "localise" else ("--model", tmp_path / "model")
    pets = class_folders(tmp_path / "pets", {"cat": 3, "dog": 3})
    others = class_folders(tmp_path / "others", {"cat": 1, "dog": 1}, first_seed=100)
    assert run(pets).status == 0
    before, refused = files_in(out), run(others)
    assert refused.status == 2 and "--overwrite" in refused.err
    assert files_in(out) == before

    tinted(pets / "fox/0.png", 2, 50)
    (pets / "cat/0.png").rename(pets / "dog/3.png")
    (pets / "cat/1.png").unlink()
    assert run(pets).status == 0
    moved = pets.rename(tmp_path / "moved")
    assert (run(moved).status, results(out)["pictures"]) == (0, 6)
    (moved / "fox/0.png").unlink()
    assert "mount" in run(moved).err
    assert (run(others, "--overwrite").status, results(out)["pictures"]) == (0, 2)


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_localise_replaces_its_own_drawings_and_no_other_file(vggzoo_cli, tmp_path, out, hidden_files):
    def localise(name):
        flags = ["--run", tmp_path / "run", "--views", "single-crop", "--precision", "fp32", "--out", out]
        assert vggzoo_cli("localise", tinted(tmp_path / f"{name}.png", 0, ord(name)), *flags).status == 0
        return out / lines(out / "boxes.jsonl")[0]["drawn"]

    runs.made_up(tmp_path / "run")
    localise("a")
    own = {out / "pictures" / name: b"mine" for name in ("notes.txt", "best.jpg", "1-b.jpg", "kept/1-a.jpg")}
    for file, content in own.items():
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    for hidden in out.glob(".*") if hidden_files == "lost" else ():
        hidden.unlink()
    drawing = localise("b")
    assert files_in(out / "pictures") == own | {drawing: drawing.read_bytes()}
    assert drawing not in own


def test_results_without_their_hidden_files_or_index_still_refuse_other_data(extract, photos, out, tmp_path):
    extract(photos, "--svm")
    for file in (*out.glob(".*"), out / "index.jsonl"):
        file.unlink()
    assert "--overwrite" in extract(class_folders(tmp_path / "pets", {"cat": 3, "dog": 3}), status=2).err


def test_another_data_set_that_has_taken_the_path_is_other_data(extract, photos, out):
    extract(photos, "--svm")
    shutil.rmtree(photos)
    class_folders(photos, {"cat": 3, "dog": 3}, first_seed=100)
    assert "--overwrite" in extract(photos, "--svm", status=2).err
    assert Classifier.load(out).classes == sorted(THREE)
