import json
import math
import os
import shutil
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.training.scenes import CPU, Heard, records
from vggzoo.errors import RunError
from vggzoo.models.load import load_model
from vggzoo.training import loop
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.run import train

# All that has state: momentum, dropout, mixup, an average, batch norm, and a plateau that drops the rate at step 4.
STAGE = Stage(
    "one", "vgg_tiny", init="kaiming", batch=2, mixup=0.2, average=0.9, patience=1, min_gain=1, validate_every=2 / 9
)


def stages(*lengths, **settings):
    named = zip(("one", "two", "three"), ("random", "previous", "previous"), lengths, strict=False)
    return Recipe("r", tuple(replace(STAGE, name=n, start=start, steps=steps, **settings) for n, start, steps in named))


@pytest.fixture(scope="module")
def loader(pictures):
    with loop.Loader(pictures, torch.device("cpu"), 1) as shared:
        yield shared


@pytest.fixture
def run(pictures, loader, tmp_path, monkeypatch):
    """Trains in `tmp_path / out`, and returns the remarks. Starting a worker each time would take most of the time."""
    monkeypatch.setattr(loop, "Loader", lambda *_: nullcontext(loader))

    def run(recipe, out="run", listener=None):
        listener = listener or Heard()
        train(recipe, pictures, tmp_path / out, machine=CPU, listener=listener)
        return " ".join(listener.remarks)

    return run


def assert_same_model(one, other):
    torch.testing.assert_close(*(load_file(out / "model.safetensors") for out in (one, other)), rtol=0, atol=0)
    ours, theirs = (json.loads((out / "config.json").read_bytes()) for out in (one, other))
    ours["vggzoo"]["recipe"].pop("lengthened", None)
    assert ours == theirs


def rates(out):
    return [record["learning_rate"] for record in records(out, "train")]


def model_files(out):
    return [(out / name).read_bytes() for name in ("config.json", "model.safetensors")]


class StopsAt(Heard):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def recorded(self, record):
        if (record["kind"], record["step"]) == ("train", self.step - 1):
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("schedule", [{}, {"schedule": "fixed", "drop_at": (0.9,)}], ids=["plateau", "fixed"])
def test_a_lengthened_run_equals_one_that_was_long_from_the_start(run, tmp_path, schedule):
    run(stages(1, 7, **schedule), "long")
    run(stages(1, 3, **schedule))  # it ends between two of the long run's validations
    shutil.rmtree(tmp_path / "run/stages")
    assert "Stage two now has 7 steps in place of 3" in run(stages(1, 7, **schedule))
    assert_same_model(tmp_path / "run", tmp_path / "long")
    assert rates(tmp_path / "run") == rates(tmp_path / "long")
    assert rates(tmp_path / "run")[-1] < 0.002
    recipe = json.loads((tmp_path / "run/config.json").read_bytes())["vggzoo"]["recipe"]
    assert recipe["lengthened"] == [{"stage": "two", "step": 3, "length": 3}]


def test_cosine_joins_the_longer_curve_without_warming_up_again(run, tmp_path):
    run(stages(2, schedule="cosine", warmup=0.5))
    assert "At step 2 its learning rate goes from 0.005 to 0.0085" in run(stages(8, schedule="cosine", warmup=0.5))
    assert rates(tmp_path / "run")[2:] == pytest.approx([0.005 * (1 + math.cos(math.pi * n / 8)) for n in range(2, 8)])


def test_the_finished_model_outlasts_a_stop_at_any_write_and_the_run_ends_the_same(run, tmp_path, monkeypatch):
    run(stages(2), "short")
    longer, whole, move = stages(3, 1), shutil.copytree(tmp_path / "short", tmp_path / "whole"), Path.replace
    writes = []

    def counted(source, target):
        writes.append(target)
        if len(writes) == last:
            raise KeyboardInterrupt
        return move(source, target)

    monkeypatch.setattr(Path, "replace", counted)
    last = None
    run(longer, "whole")
    run(longer, "long")
    assert_same_model(whole, tmp_path / "long")
    for number in range(1, writes.index(whole / "config.json") + 2):
        out, writes, last = shutil.copytree(tmp_path / "short", tmp_path / f"{number}"), [], number
        with pytest.raises(KeyboardInterrupt):
            run(longer, out)
        left, *models = (load_model(folder).head.fc.weight.tolist() for folder in (out, tmp_path / "short", whole))
        assert left in models
        run(longer, out)
        assert_same_model(out, tmp_path / "long")
        assert rates(out) == rates(whole)


def test_an_unfinished_run_is_lengthened_and_a_slip_can_be_put_right(run, tmp_path):
    run(stages(6), "long")
    with pytest.raises(loop.Stopped):
        run(stages(3), listener=StopsAt(2))
    with pytest.raises(loop.Stopped):
        run(stages(6000), listener=StopsAt(4))
    with pytest.raises(RunError, match=r"cannot be shortened to 3\. Give at least --set one.steps=5,"):
        run(stages(3))
    run(stages(6))
    assert_same_model(tmp_path / "run", tmp_path / "long")


def test_a_slip_in_a_stage_that_has_not_begun_can_be_taken_back(run, tmp_path):
    for lengths, step in (((6, 1), 2), ((6, 6000), 4)):
        with pytest.raises(loop.Stopped):
            run(stages(*lengths), listener=StopsAt(step))
    assert "Stage two now has 1 steps in place of 6,000" in run(stages(6, 1))


def test_an_added_stage_that_diverged_can_be_put_right_until_it_has_saved(run, tmp_path):
    run(stages(2))
    first, second = stages(2, 3).stages
    with pytest.raises(RunError, match="not finite"):
        run(wild := Recipe("r", (first, replace(second, learning_rate=1e30))))
    run(stages(2, 3))
    run(stages(2, 3), "long")
    assert_same_model(tmp_path / "run", tmp_path / "long")
    assert rates(tmp_path / "run") == rates(tmp_path / "long")
    with pytest.raises(RunError, match=r"two\.learning_rate was 0\.01"):
        run(wild)


def test_a_stage_that_another_follows_keeps_its_length_and_none_is_shortened(run, tmp_path):
    run(stages(1, 2))
    before = model_files(tmp_path / "run"), (tmp_path / "run/run.json").read_bytes()
    for lengths, message in [((2, 2), "keeps its 1 steps"), ((2, 1), "cannot be shortened"), ((1,), "stages were")]:
        with pytest.raises(RunError, match=message):
            run(stages(*lengths))
    assert (model_files(tmp_path / "run"), (tmp_path / "run/run.json").read_bytes()) == before
    for _ in range(2):
        assert "Stage one is finished and the next starts from it" in run(stages(3, 3))
    run(stages(1, 3), "long")
    assert_same_model(tmp_path / "run", tmp_path / "long")


def test_without_its_checkpoint_a_run_goes_on_from_its_model_and_its_plateau(run, tmp_path):
    plain = {"momentum": 0.0, "average": 0.0}  # so that the model is the whole state
    run(stages(7, **plain), "long")
    run(stages(5, **plain))
    (tmp_path / "run/checkpoint.safetensors").unlink()
    assert "momentum starts at zero" in run(stages(7, **plain))
    assert_same_model(tmp_path / "run", tmp_path / "long")


def test_a_stage_that_its_last_plateau_ended_says_so(run, tmp_path):
    run(stages(5, drops=0))
    assert "The last plateau ended stage one at step 4" in run(stages(9, drops=0))
    assert len(rates(tmp_path / "run")) == 4
