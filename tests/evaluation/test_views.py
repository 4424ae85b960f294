import numpy as np
import pytest
import timm
import torch
from narrow_nets import seeded
from PIL import Image
from timm.data import ImageNetInfo

from tests import plain
from tests.evaluation import plainly
from vggzoo.engine.engine import Engine
from vggzoo.engine.load import load_engine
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


def saved(model, folder):
    save_folder(model, folder, origin="Seeded random numbers", licence="mit")
    return str(folder)


@pytest.mark.parametrize("pooling", ["max", "avgmax", "catavgmax", "fastmax"])
def test_a_head_that_takes_maxima_gives_what_the_module_gives(pooling, tmp_path):
    model, pixels = seeded("vgg_narrow_a", num_classes=7, global_pool=pooling), np.asarray(plain.rescaled(IMAGE, 320))
    name, expected = saved(model, tmp_path), [plainly.forward(model, one) for one in (pixels, pixels[:, ::-1])]
    for _ in ("made", "cached"):
        assert distance(probabilities([name], "dense", [320]), np.mean(expected, axis=0)) < CLOSE
    assert distance(probabilities([name], "single-crop", None), plainly.single_crop(model, IMAGE, 256)) < CLOSE
    [[relu7]] = load_engine(name, None, "cpu", "fp32").run([pixels], lambda view: [view], flip=False, pooled=False)
    assert distance(relu7[0], plain.relu7(model, pixels)) < 10 * CLOSE


def by_timms_transform(model, flip=False):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = transform(IMAGE)
    return model(torch.stack([x, x.flip(2)][: 1 + flip])).softmax(1).mean(0).detach().numpy()


@pytest.mark.parametrize(
    "config",
    [
        {"crop_pct": 0.95, "test_input_size": (3, 288, 288), "test_crop_pct": 1.0},
        {"crop_pct": 1.0, "crop_mode": "squash"},
        {"crop_pct": 1.15},
        {"input_size": (3, 96, 160)},
    ],
    ids=str,
)
def test_one_crop_of_another_timm_model_is_its_own_transforms(config, tmp_path):
    model = seeded("test_resnet", num_classes=7, pretrained_cfg_overlay=config)
    name = saved(model, tmp_path)
    assert distance(probabilities([name], "single-crop", None), by_timms_transform(model)) < CLOSE / 10


def test_a_grid_of_crops_is_cut_at_the_scale_that_belongs_to_their_size(tmp_path):
    sizes = {"input_size": (3, 224, 224), "crop_pct": 0.95, "test_input_size": (3, 288, 288), "test_crop_pct": 1.0}
    name = saved(seeded("test_resnet", pretrained_cfg_overlay=sizes), tmp_path)
    assert [view.short_side for view in Fusion([name], "dense+multi-crop").views] == [288, 235]


def test_a_model_that_needs_round_sizes_sees_the_nearest(tmp_path):
    model = seeded("dla46_c", num_classes=7, pretrained_cfg_overlay={"input_size": (3, 64, 64)})
    model.fc.weight.data /= model(plain.as_input(model, IMAGE.resize((96, 64)))).std().item()  # or softmax saturates
    x = plain.as_input(model, plain.rescaled(IMAGE, 64))  # 93 wide
    with pytest.raises(RuntimeError):
        model(x)
    x = torch.nn.functional.interpolate(x, (64, 96), mode="bilinear")
    expected = model(torch.cat([x, x.flip(3)])).softmax(1).mean(0).detach().numpy()
    assert distance(probabilities([saved(model, tmp_path)], "dense", [64]), expected) < CLOSE


def test_a_model_that_takes_one_size_without_saying_so_sees_its_own_transform(tmp_path):
    model = seeded("test_vit", num_classes=7, img_size=160, dynamic_img_size=False)
    model.pretrained_cfg["fixed_input_size"] = False
    ours = probabilities([saved(model, tmp_path)], "dense", None)
    assert distance(ours, by_timms_transform(model, flip=True)) < CLOSE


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
