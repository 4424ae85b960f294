import json
import os

import pytest
import torch
from narrow_nets import seeded
from torchvision.transforms.functional import normalize

import vggzoo
from vggzoo.weights.folder import save_folder

SHAPES = [(1, 3, 224, 224), (3, 3, 33, 301), (1, 3, 257, 191), (2, 3, 32, 32)]


@pytest.fixture
def exported(vggzoo_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    from onnxruntime import InferenceSession

    def run(model, *flags):
        save_folder(model, tmp_path / "model", origin="Mine", licence="mit")
        assert vggzoo_cli("weights", "export", tmp_path / "model", "--out", tmp_path / "net.onnx", *flags).status == 0
        assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "net.onnx"]
        assert os.fsencode(vggzoo.__path__[0]) not in (tmp_path / "net.onnx").read_bytes()
        return InferenceSession(tmp_path / "net.onnx")

    return run


def test_onnx_gives_the_models_logits_at_any_size(exported):
    model = seeded("vgg_narrow_a_lrn", ceil_pooling=True, global_pool="catavgmax")
    session = exported(model)
    for shape in SHAPES:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        (logits,) = session.run(["fc8"], {"images": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), model(x), atol=1e-4, rtol=0)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["origin"], metadata["licence"]) == ("Mine", "mit")
    assert json.loads(metadata["std"]) == [0.229, 0.224, 0.225]


def test_onnx_can_normalise_and_give_other_layers(exported):
    model = seeded("vgg_narrow_d_bn")
    session = exported(model, "--normalise", "--layer", "relu7", "--layer", "conv1_2", "--layer", "fc8")
    for shape in SHAPES:
        rgb = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        x = normalize(rgb, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        maps = list(map(torch.from_numpy, session.run(["relu7", "conv1_2", "fc8"], {"images": rgb.numpy()})))
        torch.testing.assert_close(
            maps, [model.pre_logits(model.features(x)), model.features[:4](x), model(x)], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("out", "message"), [("net.pt", "must end in .onnx"), ("no/net.onnx", "folder that exists")])
def test_a_bad_destination_is_refused(out, message, vggzoo_cli, narrow_model, tmp_path):
    outcome = vggzoo_cli("weights", "export", narrow_model, "--out", tmp_path / out)
    assert outcome.status == 2 and message in outcome.err
