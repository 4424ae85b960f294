from copy import deepcopy

import pytest
import timm
import torch
from narrow_nets import seeded
from torch.nn import functional
from torchvision.models import vgg11

import vggzoo
from vggzoo.errors import SettingError
from vggzoo.models.layers import named_layers

X = torch.rand(2, 3, 64, 80, generator=torch.Generator().manual_seed(0))


def test_the_names_are_the_papers():
    assert " ".join(named_layers(seeded("vgg_narrow_a_lrn"))) == (
        "conv1_1 relu1_1 lrn1_1 pool1 conv2_1 relu2_1 pool2 conv3_1 relu3_1 conv3_2 relu3_2 pool3 conv4_1 relu4_1 "
        "conv4_2 relu4_2 pool4 conv5_1 relu5_1 conv5_2 relu5_2 pool5 fc6 relu6 fc7 relu7 fc8"
    )


def test_a_convolution_comes_before_its_relu_which_does_not_overwrite_it():
    model = seeded("vgg_narrow_d")
    maps = vggzoo.Layers(model, ["relu3_3", "conv3_3", "pool5"])(X)
    assert list(maps) == ["relu3_3", "conv3_3", "pool5"]
    assert maps["conv3_3"].min() < 0
    assert torch.equal(maps["conv3_3"], model.features[:15](X))
    assert torch.equal(maps["relu3_3"], model.features[:16](X))
    assert torch.equal(maps["pool5"], model.forward_features(X))


def test_with_batch_norm_a_convolution_comes_before_the_norm():
    model = seeded("vgg_narrow_d_bn")
    maps = vggzoo.Layers(model, ["conv1_2", "bn1_2", "relu1_2"])(X)
    torch.testing.assert_close(list(maps.values()), [model.features[:end](X) for end in (4, 5, 6)])


@pytest.mark.parametrize("size", [(32, 64), (96, 128), (160, 192), (224, 224), (100, 300)])
def test_the_fc_layers_are_the_models_at_any_size(size):
    model, x = seeded("vgg_narrow_d"), functional.interpolate(X, size)
    maps = vggzoo.Layers(model, ["fc7", "relu7", "fc8"])(x)
    assert maps["fc7"].min() < 0
    assert torch.equal(maps["fc7"].relu(), maps["relu7"])
    torch.testing.assert_close(maps["relu7"], model.pre_logits(model.forward_features(x)))
    torch.testing.assert_close(maps["fc8"], model(x))


def test_gradients_reach_the_input_and_not_the_callers_model():
    model, ours, theirs = seeded("vgg_narrow_d").double(), X.double().requires_grad_(), X.double().requires_grad_()
    sum(maps.square().sum() for maps in vggzoo.Layers(model, ["conv2_1", "relu2_2"])(ours).values()).backward()
    assert all(weight.grad is None for weight in model.parameters())
    sum(model.features[:end](theirs).square().sum() for end in (6, 9)).backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_nothing_past_the_last_layer_is_kept():
    layers = vggzoo.Layers(seeded("vgg_narrow_d"), ["relu1_2", "conv1_1"])
    assert sum(weight.numel() for weight in layers.parameters()) == (27 + 1) * 8 + (72 + 1) * 8


def test_the_callers_model_never_changes():
    model = seeded("vgg_narrow_d_bn").train()
    description = str(model)
    layers = vggzoo.Layers(model, ["bn1_1", "fc8"], frozen=False).double()
    layers(X.double())["fc8"].sum().backward()
    torch.optim.SGD(layers.parameters(), lr=1).step()
    assert layers.training and all(weight.grad is not None for weight in layers.parameters())
    vggzoo.Layers(model, ["fc8"])
    torch.testing.assert_close(model.state_dict(), seeded("vgg_narrow_d_bn").state_dict(), atol=0, rtol=0)
    assert str(model) == description
    assert all(part.training for part in model.modules()) and all(each.requires_grad for each in model.parameters())


def test_frozen_layers_stay_in_eval_mode_inside_a_module_that_trains():
    model = seeded("vgg_narrow_d_bn")
    expected = model.features[:6](X)
    outer = torch.nn.Sequential(vggzoo.Layers(model.train(), "relu1_2")).train()
    assert torch.equal(outer(X)["relu1_2"], expected)
    assert not any(weight.requires_grad for weight in outer.parameters())


def test_it_normalises_as_the_weights_say():
    model = seeded("vgg_narrow_d", pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 2)})
    normalised = torch.stack([(X[:, 0] - 0.1) * 2, (X[:, 1] - 0.2) * 4, (X[:, 2] - 0.3) / 2], dim=1)
    layers = vggzoo.Layers(model, ["relu1_1"], normalise=True)
    torch.testing.assert_close(layers(X)["relu1_1"], model.features[:2](normalised))
    with pytest.raises(SettingError, match="divide by 255"):
        layers((X * 255).byte())


def test_floats_up_to_255_are_refused_and_a_generators_overshoot_is_not():
    layers = vggzoo.Layers(seeded("vgg_narrow_a"), "relu1_1", normalise=True)
    spiked = X * 8 - 4
    spiked[0, 0, 0, 0] = 300
    for _ in range(10):
        layers(spiked)
    for wrong in (X * 255, X * 30, (X > 0.95) * 255.0):
        with pytest.raises(SettingError, match="Divide it by 255"):
            layers(wrong)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_the_check_of_the_range_survives_torchs_transformations():
    layers = vggzoo.Layers(seeded("vgg_narrow_a"), "relu1_1", normalise=True)
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    exported, traced = torch.export.export(layers, (X,)).module(), torch.jit.trace(layers, X, strict=False)
    for transformed in (compiled, exported, traced, torch.vmap(layers)):
        torch.testing.assert_close(transformed(X), layers(X))
    with pytest.raises(RuntimeError, match="Divide it by 255"):
        compiled(X * 255)


def test_a_grey_net_is_normalised_by_the_mean_of_the_colours():
    model = seeded("vgg_narrow_a", in_chans=1, pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.6), "std": (1, 2, 3)})
    maps = vggzoo.Layers(model, "relu1_1", normalise=True)(X[:, :1])
    torch.testing.assert_close(maps["relu1_1"], model.features[:2]((X[:, :1] - 0.3) / 2))


@pytest.mark.parametrize("net", ["vgg_narrow_a", "vgg_narrow_d_bn"])
def test_a_net_that_was_never_trained_runs_only_when_asked_for(net):
    fresh, trained = timm.create_model(net).eval(), seeded(net)
    waiting = vggzoo.Layers(fresh, "pool2")
    with pytest.raises(SettingError, match=r"never trained.*pretrained=True"):
        waiting(X)
    for options in ({"allow_untrained": True}, {"frozen": False}):
        assert torch.equal(vggzoo.Layers(fresh, "pool5", **options)(X)["pool5"], fresh.features(X))

    expected = vggzoo.Layers(trained, "pool2")
    waiting.load_state_dict(expected.state_dict())
    fresh.load_state_dict(trained.state_dict())
    for loaded in (waiting, vggzoo.Layers(fresh, "pool2")):
        assert torch.equal(loaded(X)["pool2"], expected(X)["pool2"])


def test_trained_filters_without_biases_count_as_trained(net_d):
    model = timm.create_model("vgg_narrow_d")
    model.features = deepcopy(net_d.features[:4])
    for layer in model.features[::2]:
        layer.bias.data.zero_()
    assert torch.equal(vggzoo.Layers(model, "relu1_2")(X)["relu1_2"], model.features[:4](X))


@pytest.mark.parametrize("pooling", ["max", "avgmax", "catavgmax"])
def test_fc8_follows_the_heads_own_pooling(pooling):
    model, x = seeded("vgg_narrow_a", global_pool=pooling), functional.interpolate(X, (64, 300))
    torch.testing.assert_close(vggzoo.Layers(model, "fc8")(x)["fc8"], model(x))


def test_fc_layers_that_run_in_another_way_have_no_names():
    model = seeded("vgg_narrow_a")
    model.pre_logits.forward = lambda x: model.pre_logits.fc1(x)
    with pytest.raises(SettingError, match=r'of its own, so it has no layer "fc8".*pool5'):
        vggzoo.Layers(model, "fc8")


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(SettingError, match=r'no layer "relu3_4".*conv1_1, relu1_1.*relu3_3, pool3.*relu7, fc8'):
        vggzoo.Layers(seeded("vgg_narrow_d"), ["relu1_1", "relu3_4"])
    with pytest.raises(SettingError, match="at least one"):
        vggzoo.Layers(seeded("vgg_narrow_d"), [])


def test_other_libraries_vggs_have_the_names_and_other_nets_are_refused():
    with torch.device("meta"):
        for model in vgg11(init_weights=False), timm.create_model("vgg11"):
            assert vggzoo.Layers(model, "relu3_2")(X.to("meta"))["relu3_2"].shape == (2, 256, 16, 20)
        with pytest.raises(SettingError, match="not a ResNet"):
            vggzoo.Layers(timm.create_model("resnet18"), "relu3_2")
