import hashlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from narrow_nets import seeded
from sklearn.datasets import load_sample_image
from torchvision.transforms.functional import normalize, resize, to_tensor

from tests.weights.layouts import caffe_layers, keras_layers, run_caffe, run_keras, write_caffe, write_keras
from vggzoo.convert.importing import _OXFORD, _RELEASES, _torchvision_sums
from vggzoo.models.load import load_model
from vggzoo.weights.folder import read_config, save_folder, short_side_of

CAFFE = pytest.param("net.caffemodel", caffe_layers, write_caffe, run_caffe, id="caffe")
KERAS = pytest.param("net.h5", keras_layers, write_keras, run_keras, id="keras")


def photo(side=224):
    return resize(to_tensor(load_sample_image("flower.jpg").copy()), [side, side])[None]


def logits(model, rgb):
    return model(normalize(rgb, model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))


@pytest.fixture
def imported(vggzoo_cli, tmp_path, monkeypatch):
    """Imports a file in a scratch folder, and gives the model or the error."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "scratch")

    def run(file, *flags, status=0):
        outcome = vggzoo_cli("weights", "import", file, "--out", "out", *flags)
        assert outcome.status == status, outcome.err
        return outcome.err if status else load_model("out")

    yield run
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "scratch")  # a gigabyte, at full size


@pytest.mark.parametrize(("file", "arrange", "write", "run"), [CAFFE, KERAS])
@torch.no_grad()
def test_real_weights_in_oxfords_layouts_give_their_own_frameworks_logits(file, arrange, write, run, net_d, imported):
    layers = arrange(net_d)
    write(layers, Path(file))
    model = imported(file)
    assert model.pretrained_cfg["architecture"] == "vgg_d_repro"
    assert (logits(model, photo()) - run(layers, photo())).abs().max() < 1e-3
    assert logits(model, photo()).argmax() == logits(net_d, photo()).argmax()


@pytest.mark.parametrize(("file", "arrange", "write", "run"), [CAFFE, KERAS])
@pytest.mark.parametrize("old", [True, False])
def test_each_format_keeps_its_own_pooling_rule(file, arrange, write, run, old, imported):
    layers = arrange(seeded("vgg_narrow_a", num_classes=5))
    write(layers, Path(file), old)
    model, odd = imported(file), photo(211 if run is run_caffe else 237)  # only that rule leaves 7×7 of this size
    torch.testing.assert_close(logits(model, odd), run(layers, odd), atol=1e-4, rtol=0)
    assert short_side_of(model) == 384


def test_pooling_and_preprocessing_can_be_stated(imported):
    model = seeded("vgg_narrow_a", ceil_pooling=True)
    torch.save(model.state_dict(), "net.pth")
    converted = imported("net.pth", "--preprocessing", "caffe", "--pooling", "up")
    bgr = photo(75).flip(1) * 255 - torch.tensor([103.939, 116.779, 123.68]).view(3, 1, 1)
    torch.testing.assert_close(logits(converted, photo(75)), model(bgr), atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("name", ["vgg_narrow_a", "vgg_narrow_a_lrn", "vgg_narrow_c", "vgg_narrow_d_bn"])
def test_a_timm_training_checkpoint_finds_its_net(name, imported):
    model = seeded(name, num_classes=3)
    torch.save({"epoch": 3, "state_dict": torch.nn.ModuleDict({"module": model}).state_dict()}, "last.pth.tar")
    converted = imported("last.pth.tar")
    assert converted.pretrained_cfg["architecture"] == name
    assert torch.equal(logits(converted, photo(75)), logits(model, photo(75)))


def test_torchvisions_state_dict_gives_torchvisions_logits(imported):
    from torchvision.models.vgg import VGG, make_layers

    with torch.device("meta"):
        theirs = VGG(torch.nn.Identity(), init_weights=False)
    theirs.features = make_layers([8, 8, "M", 16, 16, "M", 16, 16, 16, "M", 32, 32, 32, "M", 32, 32, 32, "M"], True)
    for index, shape in {0: (32 * 49, 64), 3: (64, 64), 6: (64, 10)}.items():
        theirs.classifier[index] = torch.nn.Linear(*shape)
    theirs(torch.cat([photo(), -photo()]))  # gives batch norm some statistics
    state = {key: tensor for key, tensor in theirs.state_dict().items() if "num_batches" not in key}
    torch.save(state, "vgg.pth", _use_new_zipfile_serialization=False)  # as old as torchvision's own files
    torch.testing.assert_close(imported("vgg.pth")(photo()), theirs.eval()(photo()))


def test_a_config_beside_the_file_outranks_the_defaults(imported):
    model = seeded("vgg_narrow_a", num_classes=2, ceil_pooling=True)
    save_folder(model, "theirs", origin="Them", licence="mit", class_names="ab", mean=[0, 0, 0], short_side=300)
    imported("theirs/model.safetensors")
    assert read_config(Path("out")) == read_config(Path("theirs"))
    flagged = imported("theirs/model.safetensors", "--overwrite", "--preprocessing", "torchvision")
    assert flagged.pretrained_cfg["mean"] == [0.485, 0.456, 0.406]


def test_only_a_checksum_earns_oxfords_name_and_licence(imported, monkeypatch):
    file = Path("VGG_ILSVRC_16_layers.caffemodel")
    write_caffe(caffe_layers(seeded("vgg_narrow_d")), file)
    config = imported(file).pretrained_cfg
    assert config["license"] == "unknown"
    assert hashlib.sha256(file.read_bytes()).hexdigest()[:16] in config["description"]
    config = imported(file, "--overwrite", "--origin", "My thesis", "--licence", "mit").pretrained_cfg
    assert (config["description"], config["license"]) == ("My thesis", "mit")
    monkeypatch.setitem(_RELEASES, hashlib.md5(file.read_bytes()).hexdigest(), _OXFORD)
    config = imported(file, "--overwrite").pretrained_cfg
    assert config["license"] == "cc-by-4.0" and "Oxford's release" in config["description"]
    assert "397923af" in _torchvision_sums()


class Intruder:
    def __reduce__(self):
        return Path.touch, (Path("intruded"),)


def test_a_pickled_object_is_never_run(imported):
    torch.save({"features.0.weight": Intruder()}, "net.pth")
    assert "no other object is ever unpickled" in imported("net.pth", status=2)
    assert not Path("intruded").exists()


def test_unusable_files_are_refused_and_nothing_is_written(imported):
    model = seeded("vgg_narrow_d")
    write_caffe(caffe_layers(model), Path("cut.caffemodel"))
    write_keras(keras_layers(model), Path("cut.h5"))
    torch.save(model.state_dict(), "cut.pth")
    for file in list(Path().iterdir()):
        file.write_bytes(file.read_bytes()[:-5000])
    write_keras({name: each for name, each in keras_layers(model).items() if "block" in name}, Path("notop.h5"))
    write_caffe(caffe_layers(seeded("vgg_narrow_a_lrn")), Path("lrn.caffemodel"))
    torch.save(model.features.state_dict(), "trunk.pth")
    torch.save(model.state_dict() | {"head.fc.bias": torch.full((1000,), torch.nan)}, "nan.pth")
    Path("page.caffemodel").write_text("<html>404 Not Found</html>")
    Path("empty.caffemodel").touch()
    Path("vgg.mat").touch()
    messages = {
        "cut.caffemodel": "cut short",
        "cut.h5": "cut short",
        "cut.pth": "damaged",
        "notop.h5": "notop",
        "lrn.caffemodel": "LRN",
        "trunk.pth": "not a whole VGG",
        "nan.pth": "NaN",
        "page.caffemodel": "not a Caffe",
        "empty.caffemodel": "0 weighted layers",
        "vgg.mat": "must end in",
        "missing.h5": "no file",
    }
    for file, message in messages.items():
        assert message in imported(file, status=2)
    assert not Path("out").exists()


def test_a_model_in_the_way_is_kept(imported, narrow_model):
    shutil.copytree(narrow_model, "out")
    torch.save(seeded("vgg_narrow_a").state_dict(), "net.pth")
    assert "--overwrite" in imported("net.pth", status=2)
    assert load_model("out").pretrained_cfg["architecture"] == "vgg_narrow_d"


def test_a_missing_extra_is_named(imported, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "vggzoo.convert.keras", raising=False)
    Path("net.h5").touch()
    assert "vggzoo[convert]" in imported("net.h5", status=2)
