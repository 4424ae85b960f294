import json
import shutil

import pytest
import timm
import torch
from narrow_nets import seeded
from safetensors import SafetensorError

from vggzoo.errors import RunError, SettingError, WeightsError
from vggzoo.models.load import load_model
from vggzoo.paper import crop_share
from vggzoo.weights import tensors
from vggzoo.weights.folder import read_config, save_folder, short_side_of

X = torch.randn(1, 3, 229, 240, generator=torch.Generator().manual_seed(0))
WHOSE = {"origin": "Mine", "licence": "mit"}


def test_a_saved_folder_gives_the_same_model_to_us_and_to_timm(tmp_path):
    model = seeded("vgg_narrow_d_bn", num_classes=2, ceil_pooling=True).to(memory_format=torch.channels_last)
    preprocessing = {"mean": [0.1, 0.2, 0.3], "std": [1.0, 2.0, 3.0], "interpolation": "bicubic"}
    save_folder(model, tmp_path, **WHOSE, **preprocessing, class_names=["a", "ß"], short_side=384, metrics={"m": 0.5})
    expected = preprocessing | {"label_names": ["a", "ß"], "description": "Mine", "license": "mit"}
    for loaded in load_model(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval():
        torch.testing.assert_close(loaded(X), model(X))
        assert short_side_of(loaded) == 384
        assert {key: loaded.pretrained_cfg[key] for key in expected} == expected
    assert read_config(tmp_path)["vggzoo"]["metrics"] == {"m": 0.5}


def test_saving_a_loaded_model_keeps_what_its_folder_said(tmp_path):
    model = seeded("vgg_narrow_a", num_classes=2, ceil_pooling=True)
    save_folder(model, tmp_path / "a", **WHOSE, class_names=["a", "b"], mean=[0, 0, 0], short_side=300)
    save_folder(load_model(tmp_path / "a"), tmp_path / "b", **WHOSE)
    assert read_config(tmp_path / "a") == read_config(tmp_path / "b")


def test_how_pictures_were_read_stays_with_the_model(tmp_path, narrow_model):
    assert not hasattr(load_model(narrow_model), "reading")
    reading = {"as_stored": True, "range": [0, 4095]}
    save_folder(load_model(narrow_model), tmp_path / "a", **WHOSE, reading=reading)
    save_folder(load_model(tmp_path / "a"), tmp_path / "b", **WHOSE)
    assert read_config(tmp_path / "b")["vggzoo"]["reading"] == reading
    assert load_model(tmp_path / "b").reading == reading
    timm.models.save_for_hf(load_model(tmp_path / "b"), tmp_path / "c", safe_serialization=True)
    assert timm.create_model(f"local-dir:{tmp_path / 'c'}").num_classes == 1000


@pytest.mark.parametrize("classes", [0, 2])
def test_the_stored_arguments_leave_the_number_of_classes_to_the_caller(tmp_path, classes):
    """transformers builds the net by the first of these calls."""
    save_folder(seeded("vgg_narrow_a", num_classes=classes, ceil_pooling=True), tmp_path, **WHOSE)
    config = json.loads((tmp_path / "config.json").read_text())
    model = timm.create_model(config["architecture"], num_classes=config["num_classes"], **config["model_args"])
    for each in model, load_model(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True):
        assert (each.num_classes, each.features[-1].ceil_mode) == (classes, True)


def test_new_classes_lose_the_old_names(tmp_path):
    save_folder(seeded("vgg_narrow_a", num_classes=2), tmp_path, **WHOSE, class_names=["a", "b"])
    assert "label_names" not in load_model(tmp_path, num_classes=3).pretrained_cfg
    with pytest.raises(SettingError, match="2 outputs, and 3 class names"):
        save_folder(load_model(tmp_path), tmp_path, **WHOSE, class_names="abc")


def test_timm_resizes_to_exactly_the_short_side():
    assert all(int(224 / crop_share(side)) == side for side in range(32, 2000))
    assert short_side_of(timm.create_model("vgg_d_repro.tv_in1k", device="meta")) == 256


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    def full_disk(state, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    save_folder(seeded("vgg_narrow_a"), tmp_path, **WHOSE)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(tensors, "save_file", full_disk)
    with pytest.raises(RunError, match="No space left"):
        save_folder(seeded("vgg_narrow_d"), tmp_path, **WHOSE)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_weights_beside_another_models_preprocessing_are_refused(tmp_path, narrow_model):
    save_folder(seeded("vgg_narrow_d"), tmp_path, **WHOSE, mean=[0, 0, 0])
    shutil.copy(narrow_model / "model.safetensors", tmp_path)
    with pytest.raises(WeightsError, match="belongs to another model"):
        load_model(tmp_path)


def test_a_later_format_is_refused(tmp_path, narrow_model):
    (tmp_path / "config.json").write_text(json.dumps(read_config(narrow_model) | {"vggzoo": {"format": 2}}))
    with pytest.raises(WeightsError, match="Upgrade vggzoo"):
        load_model(tmp_path)
