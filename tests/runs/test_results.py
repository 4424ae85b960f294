"""`vggzoo.open_run`, on what the release wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vggzoo
from tests.pictures import lines, results
from vggzoo.errors import RunError

RUNS = Path(__file__).parents[1] / "released/project/runs"


def test_an_extraction_has_its_files_results_rows_and_index():
    run, stored = vggzoo.open_run(RUNS / "svm"), results(RUNS / "svm")
    assert (run.results.metrics, run.results.rows, run.results.without_leaks) == (
        stored["metrics"],
        len(run.rows),
        None,
    )
    np.testing.assert_array_equal(run.rows, np.load(RUNS / "svm/features.npy"))
    assert [(one.path, one.label) for one in run.index] == [
        (one["path"], one["label"]) for one in lines(RUNS / "svm/index.jsonl")
    ]


def test_an_evaluations_rows_are_the_probabilities_that_were_scored():
    run = vggzoo.open_run(RUNS / "evaluation")
    outputs = [line["output"] for line in lines(RUNS / "evaluation/index.jsonl")]
    np.testing.assert_allclose(run.rows.sum(axis=1), 1, rtol=1e-5)
    assert np.mean(run.rows.argmax(axis=1) != outputs) == pytest.approx(run.results.metrics["top1_error"])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "A later vggzoo"), ({"rows": "many"}, r"Cannot read.*rows"), ({"run": "other"}, "Cannot read")],
)
def test_results_that_cannot_be_trusted_are_refused(tmp_path, change, message):
    folder = shutil.copytree(RUNS / "svm", tmp_path / "run")
    (folder / "results.json").write_text(json.dumps(results(folder) | change))
    with pytest.raises(RunError, match=message):
        vggzoo.open_run(folder)


def test_a_folder_of_another_kind_is_named():
    with pytest.raises(RunError, match=r"no results\.json"):
        vggzoo.open_run(RUNS / "model")
