import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo

from tests import plain
from tests.evaluation import plainly
from vggzoo.engine.engine import Engine
from vggzoo.errors import SettingError, WeightsError
from vggzoo.evaluation.fusion import Fusion
from vggzoo.weights.folder import save_folder

IMAGE = Image.fromarray(plain.noise(90, 131))
CLOSE = 1e-4


@pytest.fixture(scope="module")
def nets(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("net") for _ in range(2)]
    return {str(folder): plainly.saved(folder, seed=seed) for seed, folder in enumerate(folders)}


@pytest.fixture
def net(nets):
    return next(iter(nets.items()))


def probabilities(names, views, scales):
    return next(Fusion(names, views, scales, "cpu", "fp32")([IMAGE]))


def distance(one, other):
    return np.abs(np.subtract(one, other)).max()


def test_dense_on_224_pixels_without_the_flip_is_the_forward_pass(net):
    name, model = net
    pixels = plain.noise(224, 224)
    [view] = Fusion([name], "dense", [224], "cpu", "fp32").views
    [logits] = view.outputs([pixels], flip=False, pooled=False)
    assert logits.shape == (1, 1, 1, 1, 7)
    np.testing.assert_allclose(logits.ravel(), model(plain.as_input(model, pixels)).detach()[0], atol=CLOSE)


def test_a_single_crop_is_central_and_not_flipped(net):
    name, model = net
    assert distance(probabilities([name], "single-crop", None), plainly.single_crop(model, IMAGE, 256)) < CLOSE


def test_dense_averages_logits_over_positions_and_probabilities_over_the_flip(net):
    name, model = net
    ours, pixels = probabilities([name], "dense", [320]), np.asarray(plain.rescaled(IMAGE, 320))
    maps = torch.stack([plainly.fc8_map(model, one) for one in (pixels, pixels[:, ::-1])])
    assert distance(ours, plainly.dense(model, IMAGE, 320)) < CLOSE
    for other_order in (maps.softmax(-1).mean((0, 1, 2)), maps.mean((0, 1, 2)).softmax(0)):
        assert distance(ours, other_order.numpy()) > 3 * CLOSE


def test_the_net_sees_the_150_crops_and_their_probabilities_are_averaged(net, monkeypatch):
    name, model = net
    scales, seen = (230, 256, 301), []
    fusion = Fusion([name], "multi-crop", scales, "cpu", "fp32")

    def watched(engine, items, read, *, flip, pooled, run=Engine.run):
        seen.extend(one for crop in read(items[0]) for one in (crop, crop[:, ::-1])[: 1 + flip])
        return run(engine, items, read, flip=flip, pooled=pooled)

    monkeypatch.setattr(Engine, "run", watched)
    [ours], crops = fusion([IMAGE]), [crop for scale in scales for crop in plainly.crops(IMAGE, scale)]
    assert len(seen) == 150 and all(np.array_equal(*pair) for pair in zip(seen, crops, strict=True))
    each = np.array([plainly.forward(model, crop) for crop in crops])
    assert distance(ours, each.mean(axis=0)) < CLOSE
    assert distance(ours, torch.from_numpy(np.log(each)).mean(0).softmax(0).numpy()) > 3 * CLOSE


def test_scales_and_nets_are_fused_by_their_probabilities(nets):
    each = np.array([plainly.dense(model, IMAGE, scale) for model in nets.values() for scale in (224, 288)])
    ours = probabilities(list(nets), "dense", [224, 288])
    assert distance(ours, each.mean(axis=0)) < CLOSE
    assert distance(ours, torch.from_numpy(np.log(each)).mean(0).softmax(0).numpy()) > 3 * CLOSE


def test_dense_and_multi_crop_weigh_the_same(net):
    name, model = net
    cropped = np.mean([plainly.forward(model, crop) for crop in plainly.crops(IMAGE, 256)], axis=0)
    expected = (cropped + plainly.dense(model, IMAGE, 256)) / 2
    assert distance(probabilities([name], "dense+multi-crop", [256]), expected) < CLOSE


def test_a_net_trained_on_the_synsets_fuses_with_one_that_names_none(narrow_model, tmp_path):
    plainly.saved(tmp_path, ImageNetInfo().label_names())
    assert Fusion([str(narrow_model), str(tmp_path)]).classes[0] == "tench, Tinca tinca"


def test_what_cannot_be_averaged_is_refused(net, narrow_model, tmp_path):
    name, _ = net
    with pytest.raises(SettingError, match="different classes"):
        Fusion([name, str(narrow_model)])
    with pytest.raises(SettingError, match="does not fit a short side of 200"):
        Fusion([name], "multi-crop", [200])
    with pytest.raises(SettingError, match="must be one of"):
        Fusion([name], "ten-crop")
    model = plainly.saved(tmp_path)
    model.head.fc.bias.data[0] = torch.nan
    save_folder(model, tmp_path, origin="Damaged", licence="mit")
    with pytest.raises(WeightsError, match="not finite"):
        probabilities([str(tmp_path)], "dense", [64])
