"""Files that change while `extract` runs, or that are no files."""

import os
import subprocess
import sys
from itertools import count

import numpy as np
import pytest

import vggzoo
from tests.pictures import lines, results, tinted
from vggzoo.engine.engine import Engine


def before_reading(monkeypatch, file, action):
    def read(net, source, *others, read=Engine.read):
        if source == file:
            action()
        return read(net, source, *others)

    monkeypatch.setattr(Engine, "read", read)


@pytest.mark.parametrize("swapped_back", [False, True])
def test_swapped_files_end_with_their_own_rows(extract, photos, out, narrow_model, monkeypatch, swapped_back):
    one, other, turns = photos / "blue/0.png", photos / "red/5.png", count()

    def swap():
        spare = one.rename(photos / "spare")
        other.rename(one)
        spare.rename(other)

    with monkeypatch.context() as patch:
        before_reading(patch, one, lambda: next(turns) or swap())
        extract(photos)
    assert next(turns)
    if swapped_back:
        swap()
    extract(photos)
    files = [photos / row["path"] for row in lines(out / "index.jsonl")]
    expected = vggzoo.Extractor(narrow_model, scales=(64,)).transform(files)
    np.testing.assert_allclose(np.load(out / "features.npy"), expected, atol=2e-3)
    assert (results(out)["rows"], results(out)["computed"]) == (18, 0)


def test_a_file_that_keeps_changing_is_named_and_the_other_rows_are_kept(extract, photos, out, monkeypatch):
    file, seeds = photos / "red/0.png", count(100)
    with monkeypatch.context() as patch:
        before_reading(patch, file, lambda: tinted(file, 0, next(seeds)))
        assert "red/0.png keeps changing" in extract(photos, status=2).err
    assert "1 computed, 17 reused" in extract(photos).out


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_with_a_pictures_name_is_skipped(photos, out, narrow_model):
    """In a process of its own, since a thread that waits on a pipe would keep the tests from ending."""
    os.mkfifo(photos / "red/x.jpg")
    flags = ["--svm", "--model", narrow_model, "--scales", "64", "--out", out]
    subprocess.run([sys.executable, "-m", "vggzoo", "extract", photos, *flags], check=True, timeout=300)
    assert results(out)["skipped"] == [{"path": "red/x.jpg", "reason": "it is not a file"}]
