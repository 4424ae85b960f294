import pickle
from copy import deepcopy

import pytest
import timm
import torch
from narrow_nets import seeded
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torchvision.models import vgg11

import vggzoo
from tests.plain import cosine, noise
from vggzoo.errors import SettingError
from vggzoo.models.layers import named_layers

X = torch.rand(2, 3, 64, 80, generator=torch.Generator().manual_seed(0))


def assert_rounds_to(actual, expected, share=1e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= share * expected.abs().max()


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
    assert_rounds_to(maps["conv3_3"], model.features[:15](X))
    assert_rounds_to(maps["relu3_3"], model.features[:16](X))
    assert_rounds_to(maps["pool5"], model.forward_features(X))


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
    assert_rounds_to(outer(X)["relu1_2"], expected)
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
        assert_rounds_to(vggzoo.Layers(fresh, "pool5", **options)(X)["pool5"], fresh.features(X))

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
    assert_rounds_to(vggzoo.Layers(model, "relu1_2")(X)["relu1_2"], model.features[:4](X))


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


def in_torch(layers):
    """The same module, kept off the engine."""
    plain = deepcopy(layers)
    plain.frozen = False
    return plain


def with_gradient(layers, x):
    maps = layers(x := x.clone().requires_grad_())
    return [*maps.values(), *torch.autograd.grad(sum(one.square().sum() for one in maps.values()), x)]


@pytest.mark.parametrize(
    ("net", "names", "last_on_engine"),
    [
        ("d", ["relu4_3", "conv1_2", "pool2"], "relu4_3"),
        ("d_bn", ["conv2_1", "bn2_1", "relu3_1"], "relu3_1"),
        ("c", ["relu1_1", "fc7"], "pool5"),
        ("a_lrn", ["relu2_1"], "relu1_1"),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_engine_gives_torchs_maps_layouts_and_gradient_as_far_as_it_goes(net, names, last_on_engine, layout):
    layers, x = vggzoo.Layers(seeded(f"vgg_narrow_{net}"), names, normalise=True), X.contiguous(memory_format=layout)
    (*maps, gradient), (*plain_maps, plain_gradient) = with_gradient(layers, x), with_gradient(in_torch(layers), x)
    assert cosine(gradient, plain_gradient) > 0.9999 and 0.999 < gradient.norm() / plain_gradient.norm() < 1.001
    for ours, theirs in zip(maps, plain_maps, strict=True):
        assert_rounds_to(ours, theirs)
        assert ours.is_contiguous() or not theirs.is_contiguous()
    assert layers._packed.outputs[-1] == last_on_engine


def test_a_name_gives_the_real_net_in_either_precision(net_d):
    x, names = torch.from_numpy(noise(70, 90) / 255).float().permute(2, 0, 1)[None], ["relu2_2", "conv5_3"]
    expected = with_gradient(in_torch(vggzoo.Layers(net_d, names, normalise=True)), x)
    for precision, least in [("fp32", 0.9999), ("auto", 0.995)]:
        layers = vggzoo.Layers("vgg_d_repro", names, normalise=True, precision=precision)
        assert (
            min(map(cosine, *([one.detach() for one in each] for each in (with_gradient(layers, x), expected)))) > least
        )
    with pytest.raises(SettingError, match="must be auto, fp32"):
        vggzoo.Layers(net_d, names, precision="fp64")


def test_only_the_input_and_outputs_are_saved_for_the_backward_pass_which_can_be_repeated():
    layers, x, saved = vggzoo.Layers(seeded("vgg_narrow_d"), ["relu1_1", "relu3_3"]), X.clone().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.shape) or one, lambda one: one):
        total = layers(x)["relu3_3"].sum()
    assert saved == [x.shape, (2, 8, 64, 80)]
    first, second = (torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)


def test_outputs_have_gradients_for_one_another_as_grad_cam_needs():
    def gradients(layers):
        maps = layers(x := X.clone().requires_grad_())
        maps["relu2_2"].register_hook(torch.relu)
        return torch.autograd.grad(maps["fc8"][:, 3].sum(), [maps["relu5_3"], maps["relu2_2"], x])

    layers = vggzoo.Layers(seeded("vgg_narrow_d"), ["relu2_2", "relu5_3", "fc8"])
    assert min(map(cosine, gradients(layers), gradients(in_torch(layers)))) > 0.9999
    assert layers._packed


def test_a_nan_reaches_the_gradient_and_torchs_own_tools_see_the_layers():
    layers = vggzoo.Layers(seeded("vgg_narrow_d"), "relu2_2")
    assert with_gradient(layers, X * torch.nan)[-1].isnan().all()
    assert_rounds_to(make_fx(layers)(X)(1 - X)["relu2_2"], layers(1 - X)["relu2_2"])
    layers.layers.conv2_1.register_full_backward_pre_hook(lambda _, gradients: (0 * gradients[0],))
    layers.layers.relu2_1.inplace = False
    assert not with_gradient(layers, X)[-1].any()


def test_second_derivatives_and_vectorised_jacobians_are_torchs():
    def derivatives(layers):
        def means(x):
            return layers(x)["relu2_2"].square().mean((0, 2, 3))[:3]

        [slope] = torch.autograd.grad(means(x := X.clone().requires_grad_()).sum(), x, create_graph=True)
        jacobian = torch.autograd.functional.jacobian(means, X, vectorize=True)
        return *torch.autograd.grad(slope.square().sum(), x), jacobian, torch.func.jvp(means, (X,), (X,))[1]

    layers = vggzoo.Layers(seeded("vgg_narrow_d"), ["relu1_1", "relu2_2"])
    for ours, theirs in zip(derivatives(layers), derivatives(in_torch(layers)), strict=True):
        assert_rounds_to(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.layers.conv1_2.weight.data[3].zero_(),
        lambda layers: layers.layers.bn1_1.running_var.data.mul_(2),
        lambda layers: layers.layers.update({"pool1": torch.nn.AvgPool2d(2)}),
        lambda layers: layers.layers.conv2_1.register_forward_hook(lambda *seen: 2 * seen[-1]),
        lambda layers: layers.layers.bn1_2.train(),
        lambda layers: layers.names.append("conv1_1"),
    ],
    ids=["weight", "statistic", "layer", "hook", "mode", "names"],
)
def test_the_engine_follows_any_later_change(change):
    layers = vggzoo.Layers(seeded("vgg_narrow_d_bn"), "relu2_2")
    before = layers(X)
    change(layers)
    after, expected = layers(X), in_torch(layers)(X)
    torch.testing.assert_close(after, expected, atol=1e-4, rtol=0)
    assert len(after) > 1 or not torch.allclose(after["relu2_2"], before["relu2_2"], atol=1e-3)


def test_a_pickle_opens_under_the_module_that_earlier_releases_named():
    layers = vggzoo.Layers(seeded("vgg_narrow_a"), "relu2_1", normalise=True)
    expected = layers(X)
    del layers.precision
    stored = pickle.dumps(layers, protocol=2)
    assert stored.count(b"vggzoo.engine.layers") == 2
    torch.testing.assert_close(pickle.loads(stored.replace(b"engine.layers", b"models.layers"))(X), expected)
