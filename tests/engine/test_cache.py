import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from narrow_nets import seeded
from PIL import Image
from safetensors.torch import save_file

import vggzoo
from tests import plain
from vggzoo import Weights
from vggzoo.data.images import AS_SEEN
from vggzoo.engine import load as cache
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.load import load_engine, may_have_gpu
from vggzoo.errors import SettingError
from vggzoo.models.load import load_model, load_trunk
from vggzoo.models.registry import zoo
from vggzoo.weights.folder import save_folder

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

    monkeypatch.setattr("vggzoo.engine.load.load_model", load)
    return file, loads


def relu7(layer=None, name="vgg_narrow_d"):
    net = load_engine(str(name), layer, "cpu", "fp32")
    [[output]] = net.run([PICTURE], lambda view: [view], flip=False, pooled=False)
    return output[0], net.record(AS_SEEN)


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
    assert len(list(tmp_path.rglob("*.vggzoo"))) == 1


@pytest.mark.parametrize(
    ("what", "other"),
    [
        ("version", lambda _: "0.9"),
        ("source_checksum", str),
        ("this_processor", lambda: replace(this_processor(), name="another")),
    ],
)
def test_environments_that_share_a_cache_keep_their_own_entries(offered, monkeypatch, what, other):
    for _ in range(2):
        relu7()
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(cache, what, other)
            relu7()
    assert len(offered[1]) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:1000],
        lambda data: data[:-90000] + bytes(5000) + data[-85000:],
    ],
)
def test_a_damaged_entry_is_made_again(offered, tmp_path, damage):
    expected, _ = relu7()
    [entry] = tmp_path.rglob("*.vggzoo")
    entry.write_bytes(damage(entry.read_bytes()))
    np.testing.assert_array_equal(relu7()[0], expected)
    assert len(offered[1]) == 2


@pytest.mark.parametrize("place", ["off", "weights.safetensors/under-a-file"])
def test_it_works_without_a_cache(offered, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VGGZOO_CACHE", place)
    np.testing.assert_array_equal(relu7()[0], relu7()[0])
    assert not list(tmp_path.rglob("*.vggzoo"))


def saved(folder, net="vgg_narrow_d", seed=0, **options):
    model = seeded(net, seed, **options)
    save_folder(model, folder, origin="random", licence="mit")
    return plain.relu7(model, PICTURE)


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """An empty cache, and the names of the models that are really loaded."""
    names = []
    monkeypatch.setenv("VGGZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "load_model", lambda name: names.append(name) or load_model(name))
    monkeypatch.setattr(cache, "load_trunk", lambda name: names.append(name) or load_trunk(name))
    return names


@pytest.mark.parametrize("net", ["vgg_narrow_a_lrn", "vgg_narrow_b_5x5", "vgg_narrow_c", "vgg_narrow_d_bn"])
def test_a_folder_of_any_net_is_loaded_once_and_kept_private(tmp_path, loads, net):
    expected = saved(tmp_path / "model", net, ceil_pooling=True)
    for _ in range(2):
        np.testing.assert_allclose(relu7(name=tmp_path / "model")[0], expected, rtol=1e-3, atol=1e-3)
    [entry] = tmp_path.rglob("*.vggzoo")
    assert (len(loads), entry.parent.stat().st_mode & 0o077) == (1, 0)


def test_each_other_layer_has_its_own_entry(tmp_path, loads):
    saved(tmp_path / "model")
    shapes = [relu7(layer, tmp_path / "model")[0].shape for layer in ["pool5", "relu3_3", "pool5", "relu3_3"]]
    assert (shapes, len(loads)) == ([(7, 8, 32), (57, 65, 16)] * 2, 2)


def test_any_keys_in_a_config_are_kept(tmp_path, loads):
    saved(tmp_path / "model")
    file, described = tmp_path / "model/config.json", {"label_descriptions": {"class": "a room", "array": "a row"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | described))
    configs = [load_engine(str(file.parent), None, "cpu", "fp32").config for _ in range(2)]
    assert (configs[1]["label_descriptions"], len(loads)) == (described["label_descriptions"], 1)


def test_weights_copied_over_others_with_their_dates_are_noticed(tmp_path, loads, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))  # people keep their own models there
    saved(tmp_path / "model")
    expected = saved(tmp_path / "other", seed=1)
    for file in tmp_path.glob("*/*"):
        os.utime(file, (0, 0))
    relu7(name=tmp_path / "model")
    shutil.copytree(tmp_path / "other", tmp_path / "model", dirs_exist_ok=True)
    np.testing.assert_allclose(relu7(name=tmp_path / "model")[0], expected, rtol=1e-3, atol=1e-3)


def test_a_folder_named_like_a_model_stays_ambiguous(tmp_path, loads, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("vgg16")
    relu7(name="./vgg16")
    with pytest.raises(SettingError, match="both a model and a folder"):
        relu7(name="vgg16")


def test_a_full_cache_drops_the_entry_unused_the_longest_and_nothing_else(tmp_path, loads, monkeypatch):
    for name in "abc":
        saved(tmp_path / name)
    relu7(name=tmp_path / "a")
    [entry] = tmp_path.rglob("*.vggzoo")
    monkeypatch.setattr(cache, "MOST_BYTES", 2.5 * entry.stat().st_size)
    bystander = shutil.copytree(tmp_path / "a", tmp_path / "cache" / "mine")
    for name in "bacab":
        relu7(name=tmp_path / name)
    assert [Path(name).name for name in loads] == list("abcb")
    assert len(list(bystander.iterdir())) == 2


def test_an_install_that_can_write_nowhere_works(tmp_path):
    """A file where each cache folder would go stops even root."""
    expected = saved(tmp_path / "model", "vgg_narrow_a")
    np.save(tmp_path / "picture.npy", PICTURE)
    package = shutil.copytree(vggzoo.__path__[0], tmp_path / "vggzoo", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in [tmp_path / "home", *(file.with_name("__pycache__") for file in package.rglob("__init__.py"))]:
        blocked.touch()
    script = """
import numpy, vggzoo.engine.load as net
[[mean]] = net.load_engine("model", None, "cpu").run([[numpy.load("picture.npy")]], list, flip=False)
print(net.__file__, *mean[0])
"""
    homeless = {name: value for name, value in os.environ.items() if not name.endswith(("CACHE", "CACHE_DIR"))}
    homeless |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home")) | {"VGGZOO_NO_AUTOLOAD": "1"}
    used, *mean = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=homeless, text=True).split()
    assert Path(used).is_relative_to(package)
    assert plain.cosine(np.array(mean, float), expected.mean(axis=(0, 1))) > 0.999
    assert not [*tmp_path.rglob("*.nbi"), *tmp_path.rglob("*.vggzoo")]


@pytest.mark.skipif(may_have_gpu() or "auto" not in this_processor().formats, reason="torch does the work here")
@pytest.mark.parametrize("own", [False, True])
def test_a_warm_start_imports_no_torch(tmp_path, vggzoo_cli, narrow_model, own):
    Image.fromarray(PICTURE).save(tmp_path / "photo.png")
    arguments = ["predict", tmp_path / "photo.png", *["--model", narrow_model] * own]
    vggzoo_cli(*arguments)
    command = [sys.executable, "-X", "importtime", "-m", "vggzoo", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " numba\n" in imports
    assert " torch\n" not in imports
    assert " scipy.linalg\n" not in imports  # as it would be with the rest of Numba's compiler
