"""Every way in which a name or a folder can be wrong gets a short message."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from narrow_nets import seeded
from safetensors.torch import load_file, save_file

from vggzoo.errors import VggzooError
from vggzoo.models.load import load_model
from vggzoo.weights.folder import save_folder


def refusal(name, **options):
    with pytest.raises(VggzooError) as caught:
        load_model(name, **options)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vgg_d_repo", "Did you mean vgg_d_repro?"),
        ("ResNet50", "Did you mean resnet50?"),
        ("", "no model or folder"),
        ("x" * 300, "no model or folder"),
        ("vgg_d_repro.oxford", 'no weights tagged "oxford". Its tags: tv_in1k.'),
        ("resnet18.nope", "a1_in1k"),
        ("vgg_b_5x5_repro", "has no weights"),
        ("vgg_b_5x5_repro.tv_in1k", "It has none"),
        ("resnet50t", "has no weights"),
        ("timm/vgg16.tv_in1k", "write hf-hub:owner/repo"),
        ("empty", "has no config.json"),
        ("vgg16.pth", "vggzoo weights import vgg16.pth"),
        ("local-dir:missing", "Cannot read missing/config.json"),
        ("hf-hub:", "owner/repo"),
        ("hf-hub:a/b/c", "owner/repo"),
        ("hf-hub:nobody/nothing", "hf auth login"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_name(name, message, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("vgg16.pth").touch()
    assert message in refusal(name)


def test_a_folder_never_silently_takes_a_models_name(narrow_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(narrow_model, "vgg_d_repro")
    shutil.copytree(narrow_model, "vgg_d_repro.mine")
    assert "Write ./vgg_d_repro" in refusal("vgg_d_repro")
    for name in "./vgg_d_repro", "vgg_d_repro.mine":
        assert load_model(name).pretrained_cfg["architecture"] == "vgg_narrow_d"


def with_config(**changes):
    def spoil(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return spoil


def test_class_names_given_by_index_come_in_order(tmp_path):
    save_folder(seeded("vgg_narrow_a", num_classes=2), tmp_path, origin="Mine", licence="mit")
    with_config(label_names={"1": "dog", "0": "cat"})(tmp_path)
    assert load_model(tmp_path).pretrained_cfg["label_names"] == ["cat", "dog"]


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def with_weights_of(name):
    return lambda folder: save_file(seeded(name).state_dict(), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (cut_short, "cut short or damaged"),
        (lambda folder: (folder / "config.json").write_text("{"), "does not describe a timm model"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "not describe a timm model"),
        (with_config(architecture="vgg_theirs"), "Install the plugin"),
        (with_config(model_args={"colour": 1}), "colour"),
        (with_config(pretrained_cfg={"colour": 1}), "colour"),
        (with_weights_of("vgg_narrow_b"), "not for vgg_narrow_d: they lack features.14.weight"),
        (with_weights_of("vgg_narrow_c"), "their features.14.weight has shape (16, 16, 1, 1), not (16, 16, 3, 3)"),
        (with_config(architecture="resnet18"), "Cannot load"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"num_classes": 5}])
def test_a_spoilt_folder(spoil, message, options, narrow_model, tmp_path):
    folder = shutil.copytree(narrow_model, tmp_path / "model")
    spoil(folder)
    assert message in refusal(str(folder), **options)


def test_any_timm_model_loads_whole_or_not_at_all(tmp_path):
    model = timm.create_model("test_resnet", num_classes=4).eval()
    save_folder(model, tmp_path, origin="Mine", licence="mit")
    tuned = load_model(tmp_path, num_classes=9)
    assert tuned(torch.ones(1, 3, 64, 64)).shape == (1, 9)
    assert torch.equal(tuned.layer4[0].conv1.weight, model.layer4[0].conv1.weight)

    state = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    del state["layer4.0.conv1.weight"]
    save_file(state, tmp_path / "model.safetensors")
    assert "Cannot load" in refusal(tmp_path, num_classes=9)
