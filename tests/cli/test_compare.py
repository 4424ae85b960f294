"""`vggzoo compare`, with the real metrics on small pictures."""

import csv
import json
import shutil
import subprocess
import sys
from base64 import b64decode
from functools import cache
from io import BytesIO
from itertools import count
from re import findall

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image
from scipy import stats

import vggzoo
from tests.perceptual.references import authors_dists, authors_lpips
from tests.pictures import lines, results
from tests.plain import noise
from vggzoo.data.pair_reading import PairReading
from vggzoo.perceptual import compare as job

SIZES = {"0": (33, 47), "1": (33, 47), "2": (40, 32), "deep/3": (33, 47)}
METRICS = {name: cache(metric) for name, metric in job._METRICS.items()}


@pytest.fixture(autouse=True)
def each_metric_is_made_once(monkeypatch):
    monkeypatch.setattr(job, "_METRICS", METRICS)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


@pytest.fixture
def a(tmp_path):
    for seed, (name, size) in enumerate(SIZES.items()):
        save(tmp_path / f"renders/{name}.jpg", noise(*size, seed), quality=90 - 25 * seed)
    return tmp_path / "renders"


@pytest.fixture
def b(tmp_path):
    for seed, (name, size) in enumerate(SIZES.items()):
        save(tmp_path / f"gt/{name}.png", noise(*size, seed))
    return tmp_path / "gt"


@pytest.fixture
def compare(vggzoo_cli, a, b, out):
    def run(*flags, sides=(a, b), status=0):
        outcome = vggzoo_cli("compare", *sides, "--out", out, *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return run


def tensors(*files):
    return [torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255 for file in files]


def by_lpips(*files):
    return authors_lpips()(*tensors(*files), normalize=True).item()


def test_the_rows_are_the_authors_and_the_interval_is_students(compare, a, b, out):
    printed = compare("--metric", "DISTS", "--metric", "lpips", "--precision", "fp32").out
    run, expected = vggzoo.open_run(out), [by_lpips(a / f"{name}.jpg", b / f"{name}.png") for name in SIZES]
    assert [(one.path, one.against) for one in run.index] == [(f"{name}.jpg", f"{name}.png") for name in SIZES]
    np.testing.assert_allclose(run.rows[:, 1], expected, atol=1e-5)
    assert run.index[2].dists == pytest.approx(authors_dists()(*tensors(a / "2.jpg", b / "2.png")).item(), abs=1e-5)
    low, high = stats.ttest_1samp(expected, 0).confidence_interval()
    assert run.results.intervals["lpips"] == pytest.approx([max(low, 0), high], abs=1e-4)
    assert list(run.results.metrics.values()) == pytest.approx(run.rows.mean(axis=0))
    assert f"  LPIPS  {run.results.metrics['lpips']:.4f}  (95% interval " in printed and run.results.complete
    assert [pair["dists"] for pair in run.results.worst] == sorted(run.rows[:, 0], reverse=True)


def test_pairs_too_large_to_read_ahead_keep_their_place_among_the_others(compare, a, b, out, monkeypatch):
    monkeypatch.setattr(job, "_PIXELS_READ", 40 * 32)
    compare()
    expected = [by_lpips(a / f"{name}.jpg", b / f"{name}.png") for name in SIZES]
    np.testing.assert_allclose(vggzoo.open_run(out).rows[:, 0], expected, atol=2e-4)


def test_two_pictures_print_their_value_and_leave_no_folder(vggzoo_cli, a, b, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = vggzoo_cli("compare", a / "0.jpg", b / "1.png")
    assert float(outcome.out) == pytest.approx(by_lpips(a / "0.jpg", b / "1.png"), abs=3e-4)
    assert not outcome.err and sorted(tmp_path.iterdir()) == [b, a]
    outcome = vggzoo_cli("compare", a / "0.jpg", b / "2.png")
    assert (outcome.status, outcome.out) == (2, "") and "A is 47×33 and B is 32×40" in outcome.err


def test_what_is_left_out_is_named_in_every_form(compare, a, b, out, tmp_path):
    hostile = "=<script>&.png"
    save(a / hostile, noise(32, 32))
    save(b / "2.png", noise(32, 40))
    (b / "1.png").write_text("no")
    for side in a, b:
        save(side / "small.png", noise(31, 40))
    reasons = {"1.jpg": "B cannot be read", "2.jpg": "EXIF", "small.png": "need 32 pixels", hostile: "B has no picture"}

    outcome = compare()
    assert "LPIPS of only 2 pairs" in outcome.out and "without 3 skipped pairs and 1 unpaired file" in outcome.out
    assert all(name in outcome.out + outcome.err for name in reasons)
    stored, page = results(out), (out / "report.html").read_text()
    assert (stored["complete"], stored["pairs"], len(stored["skipped"]), len(stored["unpaired"])) == (False, 2, 3, 1)
    assert "LPIPS of only 2 pairs" in page and "=&lt;script&gt;&amp;.png" in page and "<script" not in page
    assert "Skipped pairs: 3" in page and tmp_path.name not in page + json.dumps(stored)

    outcome = compare("--json")
    left_out = {row["path"]: row["reason"] for row in map(json.loads, outcome.out.splitlines()) if row["lpips"] is None}
    assert left_out.keys() == reasons.keys() and all(reasons[name] in left_out[name] for name in reasons)
    assert "LPIPS of only 2 pairs" in outcome.err
    table = list(csv.DictReader(compare("--csv").out.splitlines()))
    assert [bool(row["lpips"]) for row in table] == [not row["reason"] for row in table] == [True] * 2 + [False] * 4
    assert table[-1]["path"] == f"'{hostile}"

    assert hostile in compare("--strict", status=2).err
    (a / hostile).unlink()
    assert "1.png: B cannot be read" in compare("--strict", status=2).err


def test_pictures_are_compared_as_they_are_seen(compare, tmp_path, out):
    x, y, pixels, turn = tmp_path / "x", tmp_path / "y", noise(33, 47), Image.Exif()
    turn[ExifTags.Base.Orientation] = 6
    grey, clear = pixels[..., :1].repeat(3, axis=2), np.arange(47)[None, :, None].repeat(33, axis=0) < 20
    save(x / "turned.png", np.rot90(pixels), exif=turn)
    save(x / "grey.png", grey[..., 0])
    save(x / "alpha.png", np.dstack([pixels, np.uint8(255) * ~clear]))
    save(x / "black.png", 0 * grey[..., 0])
    tifffile.imwrite(x / "deep.tif", pixels * np.uint16(257))
    seen = {"turned": pixels, "grey": grey, "alpha": np.where(clear, 255, pixels), "black": 0 * grey, "deep": pixels}
    for name, own in seen.items():
        save(y / f"{name}.bmp", own)
    assert "read from 0 (black) to 65535 (white)" in compare(sides=(x, y)).out
    assert [row["lpips"] for row in lines(out / "index.jsonl")] == pytest.approx([0] * 5, abs=1e-6)
    compare("--pixel-range", "0,30000", sides=(x, y))
    assert [row["path"] for row in lines(out / "index.jsonl") if row["lpips"] > 1e-3] == ["deep.tif"]


def test_the_map_and_the_details_show_where_a_pair_differs(compare, tmp_path, out):
    pixels = noise(64, 128)
    marked = pixels.copy()
    marked[44:56, 100:112] = 255, 0, 255
    sides = save(tmp_path / "marked.png", marked), save(tmp_path / "plain.png", pixels)
    assert "one pair has no interval" in compare("--metric", "dists", sides=sides).out
    heat = np.load(out / "maps.npy").reshape(256, 256)
    assert np.array(np.unravel_index(heat.argmax(), heat.shape)) / (4, 2) == pytest.approx((50, 106), abs=8)
    page = (out / "report.html").read_text()
    details = [np.array(Image.open(BytesIO(b64decode(one)))) for one in findall(r'image/png;base64,([^"]+)', page)]
    assert (details[0] != details[1]).any(axis=2).sum() == 12 * 12 and "DISTS has no map" in page


def test_it_resumes_and_notices_a_change_on_either_side(compare, a, b, out, monkeypatch):
    def stop_at_the_second_batch(*arguments, batches=count(), rows=job._rows):  # noqa: B008
        if next(batches):
            raise KeyboardInterrupt
        return rows(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(job, "_rows", stop_at_the_second_batch)
        compare(status=130)
    assert "2 distances reused" in compare().out
    outcome = compare()
    assert "4 distances reused" in outcome.out and "Mapping" not in outcome.err
    for row, file in enumerate([a / "0.jpg", b / "1.png"]):
        before = vggzoo.open_run(out).rows
        save(file, noise(33, 47, 99))
        assert "Mapping" in compare().err and results(out)["computed"] == 1
        assert np.flatnonzero(vggzoo.open_run(out).rows != before).tolist() == [row]
    assert "4 distances reused" in compare("--metric", "lpips", "--metric", "dists").out


def test_a_file_of_b_that_changes_while_it_is_read_ends_with_its_own_row(compare, a, b, out, monkeypatch):
    def read_then_change(reading, files, *least, turns=count(), pair=PairReading.pair):  # noqa: B008
        if files[1] == b / "0.png" and not next(turns):
            kept = files[1].read_bytes()
            save(files[1], noise(33, 47, 99))
            pictures = pair(reading, files, *least)
            files[1].write_bytes(kept)
            return pictures
        return pair(reading, files, *least)

    monkeypatch.setattr(PairReading, "pair", read_then_change)
    compare()
    assert lines(out / "index.jsonl")[0]["lpips"] == pytest.approx(by_lpips(a / "0.jpg", b / "0.png"), abs=1e-3)


def test_another_a_or_b_does_not_replace_the_results_but_a_move_resumes(compare, a, b, out, tmp_path):
    compare()
    for sides in (a, a), (b, b):
        assert f"other DATA, {a} against {b}." in compare(sides=sides, status=2).err
    moved = b.rename(tmp_path / "moved")
    assert "4 distances reused" in compare(sides=(a, moved)).out
    (out / ".vggzoo-compare").unlink()
    assert "other DATA, renders against moved." in compare(sides=(a, a), status=2).err
    assert "the same file, or copies of it: 4." in compare("--overwrite", sides=(a, a)).out


def test_two_ranks_equal_one_with_out_inside_a(compare, a, b, out):
    shutil.copy(b / "2.png", b / "1.png")
    alone = compare("--json").out.splitlines()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "vggzoo", "compare", a, b, "--json", "--out", a / "scores"]
    ranks = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout.splitlines()
    assert list(map(json.loads, ranks)) == [pytest.approx(json.loads(line), abs=1e-7) for line in alone]
    assert compare("--json").out.splitlines() == alone


def test_a_resumed_run_still_names_a_rotation_on_one_side(compare, b):
    turn = Image.Exif()
    turn[ExifTags.Base.Orientation] = 3
    save(b / "1.png", noise(33, 47), exif=turn)
    for _ in range(2):
        assert 'rotations differ, compared after turning them upright: 1 ("1.jpg")' in compare().out


def test_a_failed_overwrite_leaves_the_results_under_their_own_mark(compare, b, tmp_path):
    compare()
    other = save(tmp_path / "other/0.png", noise(50, 50)).parent
    compare("--overwrite", sides=(other, b), status=2)
    assert "4 distances reused" in compare().out


def test_folders_of_one_name_are_told_apart_and_a_twin_in_exr_is_ignored(compare, tmp_path, out):
    sides = [save(tmp_path / side / "test/0.png", noise(32, 32)).parent for side in ("ours", "data")]
    (sides[0] / "0.exr").write_bytes(b"v/1")
    assert "ours/test/0.png against data/test/0.png: 1 pair." in compare(sides=sides).out
    assert (results(out)["data"], results(out)["against"]) == ("ours/test", "data/test")
    (out / ".vggzoo-compare").unlink()
    assert "other DATA, ours/test against data/test" in compare(sides=sides[::-1], status=2).err


def test_the_help_speaks_of_pairs(vggzoo_cli):
    assert "DATA" not in vggzoo_cli("compare", "--help").out and "other DATA" in vggzoo_cli("extract", "--help").out


@pytest.mark.parametrize(
    ("flags", "message"), [("--metric ssim", 'lpips or dists, not "ssim"'), ("--json --csv", "either --json or --csv")]
)
def test_a_wrong_flag_is_named(compare, flags, message):
    assert message in compare(*flags.split(), status=2).err
