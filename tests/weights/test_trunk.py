"""A net that is used only up to its convolutions fetches and reads only those."""

import hashlib
import json
import shutil
import subprocess
import sys
import time
import zlib
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from narrow_nets import seeded
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from torch.testing import assert_close

import vggzoo
from tests import plain
from vggzoo.engine.load import load_engine
from vggzoo.errors import SettingError, WeightsError
from vggzoo.features.classifier import Classifier
from vggzoo.models.layers import input_statistics, named_layers
from vggzoo.models.load import load_model, load_trunk
from vggzoo.models.registry import zoo
from vggzoo.weights.folder import save_folder

NET = "vgg_narrow_d_bn"  # its counters lie apart from its weights in a file
X = torch.linspace(-2, 2, 3 * 70 * 90).view(1, 3, 70, 90)
HEADERS = 15_000  # bytes, with config.json. The convolutions and the fc layers are each over 200 kB.


def size_of(part):
    return sum(tensor.nbytes for tensor in part.state_dict().values())


def assert_is_trunk_of(trunk, model):
    assert all(key.startswith("features.") for key in trunk.state_dict())
    assert_close(trunk.features(X), model.features(X))


def assert_served_only_the_trunk(hub, model):
    assert 0 < hub.served - size_of(model.features) < HEADERS


def saved(folder, model):
    save_folder(model, folder, origin="Mine", licence="mit")
    return folder


def flip_a_bit(file, tensor):
    content = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[start + json.loads(content[8:start])[tensor]["data_offsets"][0]] ^= 1
    file.write_bytes(content)


def features_only(hub_id, **options):
    """As a plugin's weights load."""
    overlay = {"hf_hub_id": hub_id}
    return timm.create_model(NET, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True, **options).eval()


@pytest.fixture
def model(hub, tmp_path):
    """It is me/net on the Hub, which is private."""
    model = seeded(NET)
    hub.commit_folder("me/net", saved(tmp_path / "model", model))
    hub.private.add("me/net")
    return model


@pytest.fixture
def released(tmp_path):
    """A folder as 0.1.0 wrote it, with one checksum of all tensors."""
    state = seeded(NET).state_dict()
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in state.items()}
    covered = json.dumps([layout, {}], sort_keys=True).encode()
    crc = zlib.crc32(covered + b"".join(state[name].numpy().tobytes() for name in sorted(state)))
    save_file(state, saved(tmp_path / "old", seeded(NET)) / "model.safetensors", {"vggzoo_crc32": f"{crc:08x}"})
    return tmp_path / "old"


def test_a_trunk_keeps_what_its_folder_says(tmp_path):
    model = seeded(NET, in_chans=1, ceil_pooling=True)
    save_folder(model, tmp_path, origin="Mine", licence="mit", mean=[0.25], std=[0.5])
    trunk = load_trunk(tmp_path)
    assert list(named_layers(trunk)) == list(named_layers(model))[:-5]
    assert (input_statistics(trunk), trunk.pretrained_cfg["license"]) == (((0.25,), (0.5,)), "mit")
    assert_close(trunk(X[:, :1]), model.features(X[:, :1]))


def test_timms_own_and_derived_nets_have_trunks(hub, net_d):
    parent = timm.create_model("vgg13", device="meta").features.to_empty(device="cpu")
    real = named_layers(net_d)
    for name, layer in named_layers(torch.nn.ModuleDict({"features": parent})).items():
        layer.load_state_dict(real[name].state_dict())
    save_file(parent.state_dict(prefix="features.") | {"head.fc.weight": torch.ones(HEADERS)}, hub.store / "b")
    hub.commit("timm/vgg13.tv_in1k", {"model.safetensors": hub.store / "b"})
    for name in "vgg13", "vgg_b_repro", "vgg_c_repro":
        assert_close(load_trunk(name)(X), parent(X))
    assert 0 < hub.served - size_of(parent) < HEADERS


def test_what_is_no_vgg_or_has_no_weights_is_refused(tmp_path):
    with pytest.raises(SettingError, match="need a whole VGG, not a ResNet"):
        load_trunk(saved(tmp_path, timm.create_model("test_resnet")))
    with pytest.raises(WeightsError, match="has no weights"):
        load_trunk("vgg_b_5x5_repro")


def test_the_trunk_is_fetched_once_and_travels_with_the_cache(hub, model, tmp_path, monkeypatch):
    for _ in range(2):
        assert_is_trunk_of(load_trunk("hf-hub:me/net"), model)
        assert_served_only_the_trunk(hub, model)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(shutil.copytree(hub.home / "hub", tmp_path / "elsewhere")))
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert_is_trunk_of(load_trunk("hf-hub:me/net"), model)


@pytest.mark.parametrize("kind", ["list", "getter", "fx"])
def test_features_only_fetches_the_trunk_into_its_cache_dir(kind, hub, model, tmp_path):
    def last():
        return features_only("me/net", cache_dir=tmp_path / "mine", feature_cls=kind)(X)[-1]

    assert_close(last(), model.features(X))
    assert_served_only_the_trunk(hub, model)
    scan = scan_cache_dir(tmp_path / "mine")
    assert not scan.warnings and scan.size_on_disk > size_of(model.features)
    hub.stop()
    assert_close(last(), model.features(X))


def test_the_trunk_never_stands_in_for_the_whole(hub, model, monkeypatch):
    load_trunk("hf-hub:me/net")
    assert not list(hub.home.rglob("*.safetensors"))
    with monkeypatch.context() as patch, pytest.raises(WeightsError, match=r"is set\)\. Only its convolutions are"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        load_model("hf-hub:me/net")
    assert_close(load_model("hf-hub:me/net")(X), model(X))


def test_a_cached_whole_file_serves_even_for_a_later_commit(hub, model, tmp_path):
    hf_hub_download("me/net", "model.safetensors")
    hub.served = 0
    for _ in range(2):
        assert_close(features_only("me/net")(X)[-1], model.features(X))
        hub.commit("me/net", {"README.md": tmp_path / "model/config.json"})
    assert not hub.served


def test_a_push_is_seen_and_a_cached_pinned_commit_asks_nothing(hub, model, tmp_path):
    [first] = hub.history["me/net"]
    features_only("me/net")
    hub.commit_folder("me/net", saved(tmp_path / "newer", newer := seeded(NET, 1)))
    assert_close(features_only("me/net")(X)[-1], newer.features(X))
    hub.requests.clear()
    assert_close(features_only(f"me/net@{first}")(X)[-1], model.features(X))
    assert not hub.requests
    hub.stop()
    assert_close(features_only("me/net")(X)[-1], newer.features(X))


@pytest.mark.parametrize("why", ["no ranges", "a pickle", "one checksum"])
def test_the_whole_file_comes_where_a_part_cannot(why, hub, released):
    model, name = seeded(NET), "pytorch_model.bin" if why == "a pickle" else "model.safetensors"
    if why != "one checksum":
        (torch.save if why == "a pickle" else save_file)(model.state_dict(), released / name)
    hub.takes_ranges = why != "no ranges"
    hub.commit("me/net", {file: released / file for file in (name, "config.json")})
    assert_is_trunk_of(load_trunk("hf-hub:me/net"), model)
    assert {file.name for file in hub.home.glob("hub/*/snapshots/*/*")} == {name, "config.json"}


@pytest.mark.filterwarnings("ignore:The Hub is limiting")
def test_a_rate_limit_is_waited_out_and_a_refusal_explained(hub, model, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    hub.refuse("GET", 403)
    with pytest.raises(WeightsError, match=r"403\. .*may read it"):
        features_only("me/net")
    hub.refuse("GET", 429, {"Retry-After": "7"}, times=2)
    features_only("me/net")
    assert waits == [7, 7]
    assert_served_only_the_trunk(hub, model)


def test_a_truncated_download_leaves_nothing_and_can_be_repeated(hub, model):
    hub.truncating = True
    with pytest.raises(WeightsError, match="from me/net did not finish"):
        load_trunk("hf-hub:me/net")
    hub.truncating = False
    assert_is_trunk_of(load_trunk("hf-hub:me/net"), model)


@pytest.mark.parametrize("damage", ["bit", "cut", "header"])
def test_a_damaged_file_on_the_hub_is_refused(damage, hub, model, tmp_path):
    file = tmp_path / "model/model.safetensors"
    if damage == "bit":
        flip_a_bit(file, "features.0.weight")
    else:
        file.write_bytes(file.read_bytes()[:-100] if damage == "cut" else b"<html>Sign in</html>")
    with pytest.raises(WeightsError, match="damaged"):
        load_trunk("hf-hub:me/net")
    assert not list(hub.home.rglob("*.trunk"))


@pytest.mark.parametrize("cut", [False, True])
def test_deleting_a_damaged_trunk_mends_the_cache(cut, hub, tmp_path):
    model = seeded(NET)
    save_file(model.state_dict(), tmp_path / "unchecked")
    hub.commit("me/net", {"model.safetensors": tmp_path / "unchecked"})
    features_only("me/net")
    [file] = hub.home.rglob("*.trunk")
    file.write_bytes(file.read_bytes()[:-100]) if cut else flip_a_bit(file, "features.0.weight")
    with pytest.raises(WeightsError, match=f"{file} is cut short or damaged"):
        features_only("me/net")
    file.unlink()
    assert_close(features_only("me/net")(X)[-1], model.features(X))


def test_a_trunk_is_not_paired_with_another_models_config(hub, model, tmp_path):
    save_folder(model, tmp_path / "other", origin="Mine", licence="mit", mean=[0, 0, 0])
    hub.commit("me/net", {"config.json": tmp_path / "other/config.json"})
    with pytest.raises(WeightsError, match="belongs to another model"):
        load_trunk("hf-hub:me/net")


def test_ranks_that_start_together_fetch_it_once(hub, model):
    script = """
import os
import vggzoo.weights.tensors
from vggzoo.weights.trunk import fetch_trunk
os.fork(), os.fork()
os.write(1, b"%d " % len(vggzoo.weights.tensors.read_state(fetch_trunk("me/net"))))
"""
    counts = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert counts == [str(len(model.features.state_dict()))] * 4
    assert_served_only_the_trunk(hub, model)


def test_a_local_file_is_checked_as_far_as_it_is_read(tmp_path, released):
    model = seeded(NET)
    for folder in saved(tmp_path / "new", model), released:
        assert_is_trunk_of(load_trunk(folder), model)
        flip_a_bit(folder / "model.safetensors", "head.fc.weight")
    assert_is_trunk_of(load_trunk(tmp_path / "new"), model)
    flip_a_bit(tmp_path / "new/model.safetensors", "features.0.bias")
    for folder in tmp_path / "new", released:
        with pytest.raises(WeightsError, match="checksum"):
            load_trunk(folder)


@pytest.mark.parametrize("name", ["hf-hub:me/net", f"{NET}.x"])
def test_the_engine_fetches_the_trunk_and_knows_it_again_in_the_whole(name, hub, model, monkeypatch):
    monkeypatch.setitem(zoo().weights, f"{NET}.x", vggzoo.Weights(NET, "x", "me/net", "Mine", "mit"))
    registered = timm.models._registry._model_pretrained_cfgs
    monkeypatch.setitem(registered, f"{NET}.x", replace(registered[NET], hf_hub_id="me/net", tag="x"))
    monkeypatch.setattr("vggzoo.models.load._architecture", lambda _: NET)
    engine, picture = load_engine(name, "pool5", "cpu", "fp32"), plain.noise(64, 96)
    assert_served_only_the_trunk(hub, model)
    [[output]] = engine.run([picture], lambda view: [view], flip=False, pooled=False)
    mean, std = torch.tensor(input_statistics(model))
    expected = model.features(((torch.tensor(picture) / 255 - mean) / std).permute(2, 0, 1)[None])
    np.testing.assert_allclose(output, expected.detach().permute(0, 2, 3, 1), rtol=1e-3, atol=1e-3)
    assert load_engine(name, None, "cpu", "fp32").sha256 != engine.sha256
    assert load_engine(name, "pool5", "cpu", "fp32").sha256 == engine.sha256


def test_exporting_convolutions_fetches_the_trunk(hub, model, vggzoo_cli, tmp_path):
    outcome = vggzoo_cli("weights", "export", "hf-hub:me/net", "--layer", "relu3_3", "--out", tmp_path / "net.onnx")
    assert outcome.status == 0, outcome.err
    assert_served_only_the_trunk(hub, model)


@pytest.mark.parametrize("version", [2, 3])
def test_a_classifier_of_a_convolution_knows_its_weights(version, vggzoo_cli, tmp_path):
    """Up to format 2 it holds the hash of the whole net."""
    model, photos, run = seeded(NET), tmp_path / "photos", tmp_path / "run"
    for index in range(8):
        (photos / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(plain.noise(40 + index, 50 + 3 * index)).save(photos / f"{index % 2}/{index}.png")
    options = "--layer", "relu5_3", "--scales", 64, "--model", saved(tmp_path / "model", model), "--out", run
    assert vggzoo_cli("extract", photos, "--svm", *options).status == 0
    if version == 2:
        whole = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
        replace(Classifier.load(run), format=2, sha256=[whole.hexdigest()]).save(run)
    with safe_open(run / "classifier.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["vggzoo"])["format"] == version
    assert vggzoo_cli("predict", photos, "--run", run).status == 0
    saved(tmp_path / "model", seeded(NET, 1))
    assert "no longer has the weights" in vggzoo_cli("predict", photos, "--run", run).err
