import json
import os
import subprocess
import sys

import numpy as np
import pytest
from narrow_nets import seeded
from PIL import Image
from safetensors.torch import save_file

from tests import plain
from vggzoo import Weights
from vggzoo.engine import cache
from vggzoo.engine.net import Net
from vggzoo.machine import may_have_gpu
from vggzoo.registry import load_model, zoo

PICTURE = plain.noise(230, 260)


@pytest.fixture
def offered(tmp_path, monkeypatch):
    """A plugin's weights in a file, an empty cache, and a count of how often the model is really loaded."""
    file, loads = tmp_path / "weights.safetensors", []
    save_file(seeded("vgg_narrow_d").state_dict(), file)
    monkeypatch.setenv("VGGZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(zoo().weights, "vgg_narrow_d.x", Weights("vgg_narrow_d", "x", file, "random", "mit"))

    def load(name):
        loads.append(name)
        return load_model(name, pretrained_cfg_overlay={"file": str(file)})

    monkeypatch.setattr("vggzoo.engine.prepared.load_model", load)
    return file, loads


def relu7(layer=None):
    net = Net("vgg_narrow_d", layer, "cpu", "fp32")
    [[output]] = net.engine.run([PICTURE], lambda view: [view], flip=False, pooled=False)
    return output[0], net.record()


def test_the_second_start_reads_the_cache_and_gives_the_same(offered):
    (first, record), (second, again) = relu7(), relu7()
    assert relu7("fc8")[0].shape[-1] == 1000
    assert len(offered[1]) == 1
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(second, plain.relu7(seeded("vgg_narrow_d"), PICTURE), rtol=1e-3, atol=1e-3)
    assert json.dumps(record) == json.dumps(again)


def test_changed_weights_replace_their_entry(offered, tmp_path):
    relu7()
    other = seeded("vgg_narrow_d", seed=1)
    save_file(other.state_dict(), offered[0])
    np.testing.assert_allclose(relu7()[0], plain.relu7(other, PICTURE), rtol=1e-3, atol=1e-3)
    assert len(list(tmp_path.rglob("*.npz"))) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data[:-90000] + bytes(5000) + data[-85000:]])
def test_a_damaged_entry_is_made_again(offered, tmp_path, damage):
    expected, _ = relu7()
    [entry] = tmp_path.rglob("*.npz")
    entry.write_bytes(damage(entry.read_bytes()))
    np.testing.assert_array_equal(relu7()[0], expected)
    assert len(offered[1]) == 2


@pytest.mark.parametrize("place", ["off", "weights.safetensors/under-a-file"])
def test_it_works_without_a_cache(offered, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VGGZOO_CACHE", place)
    np.testing.assert_array_equal(relu7()[0], relu7()[0])
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.skipif(may_have_gpu() or not cache.kernel_precision("auto"), reason="torch does the work here")
def test_a_warm_start_imports_no_torch(tmp_path, vggzoo_cli):
    Image.fromarray(PICTURE).save(tmp_path / "photo.png")
    vggzoo_cli("predict", tmp_path / "photo.png")
    command = [sys.executable, "-X", "importtime", "-m", "vggzoo", "predict", os.fspath(tmp_path / "photo.png")]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " numba\n" in imports
    assert " torch\n" not in imports
