import csv
import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from narrow_nets import seeded
from PIL import Image

from tests import plain
from tests.pictures import class_folders
from vggzoo.cli.terminal import printable
from vggzoo.errors import RunError
from vggzoo.features.classifier import Classifier
from vggzoo.weights.folder import save_folder

NAMES = {"=1+1": 4, "[red]<b>\x1b[2J": 4}


@pytest.fixture
def run(vggzoo_cli, tmp_path):
    save_folder(seeded("vgg_narrow_a"), tmp_path / "model", origin="random", licence="mit")
    flags = ["--svm", "--model", tmp_path / "model", "--scales", 64, "--out", tmp_path / "run"]
    assert vggzoo_cli("extract", class_folders(tmp_path / "photos", NAMES), *flags).status == 0
    return tmp_path / "run"


def test_imagenet_names_and_probabilities_match_the_plain_net(vggzoo_cli, net_d, real_data):
    photo = real_data / "ilsvrc2012/ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_00000077.JPEG"
    answer = json.loads(vggzoo_cli("predict", photo, "--json", "--top", 3).out)
    x = plain.as_input(net_d, plain.rescaled(Image.open(photo), 256))
    with torch.no_grad():
        expected = net_d(torch.cat([x, x.flip(3)])).softmax(1).mean(0).topk(3).values
    assert (answer["path"], answer["labels"][0]) == (str(photo), "Rhodesian ridgeback")
    np.testing.assert_allclose(answer["scores"], expected, atol=5e-3)


def test_a_runs_classifier_gives_its_margins_best_first(vggzoo_cli, run, tmp_path):
    answers = [
        json.loads(line) for line in vggzoo_cli("predict", tmp_path / "photos", "--run", run, "--json").out.splitlines()
    ]
    saved = Classifier.load(run)
    margins = np.load(run / "features.npy") @ saved.weight.T + saved.bias
    assert [answer["labels"][0] for answer in answers] == [name for name in NAMES for _ in range(4)]
    np.testing.assert_allclose([answer["scores"] for answer in answers], -np.sort(-margins), atol=1e-2)


def test_names_stay_text_in_the_terminal_and_in_a_spreadsheet(vggzoo_cli, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "photos")
    shown = vggzoo_cli("predict", ".", "--run", run).out
    assert printable("10.00\u202fAM 猫\u3000.png") == "10.00\u202fAM 猫\u3000.png"
    assert "\x1b" not in shown
    assert r"[red]<b>\x1b[2J" in shown
    header, first, *_ = csv.reader(vggzoo_cli("predict", ".", "--run", run, "--csv").out.splitlines())
    assert (header, first[:3]) == (["path", "rank", "label", "margin"], ["'=1+1/0.png", "1", "'=1+1"])


def test_an_unreadable_picture_is_skipped_unless_strict_or_alone(vggzoo_cli, run, tmp_path):
    (broken := tmp_path / "photos/broken.jpg").write_text("no")
    outcome = vggzoo_cli("predict", tmp_path / "photos", "--run", run, "--json")
    assert (outcome.status, len(outcome.out.splitlines())) == (0, 8)
    assert "broken.jpg" in outcome.err
    assert vggzoo_cli("predict", tmp_path / "photos", "--run", run, "--strict").status == 2
    assert vggzoo_cli("predict", broken, "--run", run).status == 2


def test_other_weights_than_the_classifiers_are_refused(vggzoo_cli, run, tmp_path):
    save_folder(seeded("vgg_narrow_a", seed=1), tmp_path / "model", origin="random", licence="mit")
    outcome = vggzoo_cli("predict", tmp_path / "photos", "--run", run)
    assert (outcome.status, outcome.out) == (2, "")
    assert "no longer has the weights" in outcome.err


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(place=st.integers(0, 1500), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_classifier_is_our_own_error_or_unharmed(run, tmp_path, place, byte, cut):
    data = bytearray((run / "classifier.safetensors").read_bytes())
    data[place % len(data)] = byte
    (damaged := tmp_path / "damaged").write_bytes(data[: place % len(data)] if cut else data)
    try:
        loaded = Classifier.load(damaged)
    except RunError:
        return
    np.testing.assert_equal(vars(loaded), vars(Classifier.load(run)))
