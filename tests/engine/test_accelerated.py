import pickle
from contextlib import nullcontext
from copy import deepcopy
from types import MethodType, SimpleNamespace

import pytest
import timm
import torch
from narrow_nets import seeded
from torch import nn
from torchvision.models.vgg import VGG, make_layers

import vggzoo
from vggzoo.errors import DataError, SettingError


@pytest.fixture(params=["tuned", "torch", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no cuda device")
    if request.param == "torch":
        monkeypatch.setattr("vggzoo.engine.build.this_processor", lambda: SimpleNamespace(formats={}))
    return "cuda" if request.param == "cuda" else "cpu"


def torchvision_net():
    torch.manual_seed(0)
    with torch.device("meta"):
        model = VGG(nn.Identity(), init_weights=False)
    model.features = make_layers([8, "M", 16, "M", 16, "M", 32, "M", 32, "M"], batch_norm=True)
    model.classifier = nn.Sequential(nn.Linear(32 * 49, 70), nn.ReLU(), nn.Dropout(), nn.Linear(70, 5, bias=False))
    model(torch.randn(4, 3, 64, 64) + 1)  # moves batch norm's statistics
    return model.eval()


def assert_same(model, x, device):
    with torch.no_grad():
        expected = model(x)
    actual = vggzoo.accelerate(model, device=device, precision="fp32")(x)
    assert actual.shape == expected.shape
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("options", [{}, {"num_classes": 0}, {"global_pool": "max"}, {"in_chans": 1}], ids=str)
def test_it_gives_the_output_of_our_nets(device, options):
    model = seeded("vgg_narrow_d_bn", **options)
    assert_same(model, torch.randn(3, model.in_chans, 230, 290), device)


@pytest.mark.parametrize("size", [(224, 224), (100, 330)])
def test_it_gives_the_output_of_torchvisions_nets(device, size):
    assert_same(torchvision_net(), torch.randn(2, 3, *size), device)


def test_it_gives_the_logits_of_timms_vgg16():
    model = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    x = torch.rand(2, 3, 28, 28).repeat_interleave(8, 2).repeat_interleave(8, 3)
    with torch.no_grad():
        assert torch.cosine_similarity(vggzoo.accelerate(model)(x), model(x)).min() > 0.999


@pytest.mark.parametrize(
    ("index", "layer"),
    [(3, nn.AvgPool2d(2)), (3, nn.MaxPool2d((2, 2), padding=(0, 0))), (6, nn.Sigmoid()), (6, nn.Dropout())],
    ids=str,
)
def test_another_activation_or_pooling_is_run_as_it_is(device, index, layer):
    model, x = torchvision_net(), torch.randn(2, 3, 230, 260)
    model.features[index] = layer
    fast = vggzoo.accelerate(model.train(), device=device, precision="fp32")
    torch.testing.assert_close(fast(x), model.eval()(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {4: nn.Conv2d(8, 16, 3, padding=2, dilation=2)},
        {4: nn.Conv2d(8, 16, 3, padding=1, stride=2)},
        {4: nn.Conv2d(8, 16, 3, padding=1, padding_mode="reflect")},
        {4: nn.Conv2d(8, 16, 3)},
        {3: nn.MaxPool2d(3, 1, 1)},
        {2: nn.BatchNorm2d(8), 1: nn.ReLU()},
        {4: timm.layers.StdConv2d(8, 16, 3, padding=1)},
        {2: nn.Softmax2d()},
        {0: nn.Identity()},
        {2: nn.GELU(), 3: nn.Tanh()},
    ],
    ids=str,
)
def test_a_changed_trunk_that_would_give_another_output_is_refused(changes):
    model = torchvision_net()
    for index, layer in changes.items():
        model.features[index] = layer
    with pytest.raises(SettingError, match=rf"features\[{next(iter(changes))}\]"):
        vggzoo.accelerate(model)


def test_a_second_pooling_in_a_block_is_not_lost(device):
    model = torchvision_net()
    model.features.extend([nn.ReLU(), nn.MaxPool2d(2)])
    assert_same(model, torch.randn(2, 3, 230, 460), device)


def test_a_hook_is_refused():
    hooked = seeded("vgg_narrow_a")
    hooked.features[0].register_forward_hook(print)
    with pytest.raises(SettingError, match=r"hooks, and features\.0 has one"):
        vggzoo.accelerate(hooked)


def subclassed(module, **methods):
    module.__class__ = type("Mine", (type(module),), methods)


def with_own_forward(model):
    model.centre, plain = torch.tensor([0.5, 0.2, 0.9]).view(3, 1, 1), type(model).forward
    subclassed(model, forward=lambda self, x: plain(self, (x - self.centre) * 3).softmax(1))


def shrinking_large_pictures(model):
    """No small probe would show it."""
    plain = type(model).forward
    model.forward = MethodType(lambda self, x: plain(self, x[..., ::2] if x.shape[3] > 280 else x), model)


def with_own_pre_logits(model):
    subclassed(model.pre_logits, forward=lambda self, x: self.fc2(self.fc1(x).tanh()))


CHANGES = {
    "forward": with_own_forward,
    "instance's forward": shrinking_large_pictures,
    "forward_head": lambda model: subclassed(model, forward_head=lambda self, x: x.view(len(x), -1)),
    "pre_logits subclass": with_own_pre_logits,
    "pre_logits replaced": lambda model: setattr(model, "pre_logits", nn.Sequential(nn.Conv2d(32, 64, 1), nn.GELU())),
    "dilated fc6": lambda model: vars(model.pre_logits.fc1).update(dilation=(2, 2), padding=(3, 3)),
    "PReLU": lambda model: setattr(model.pre_logits, "act2", nn.PReLU()),
    "head subclass": lambda model: subclassed(model.head, forward=lambda self, x: self.fc(x.amin((2, 3)) + 1)),
    "head replaced": lambda model: setattr(model, "head", nn.Conv2d(64, 3, 1)),
    "fc8 replaced": lambda model: setattr(model.head, "fc", nn.Sequential(nn.BatchNorm1d(64).eval(), nn.Linear(64, 3))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_head_or_forward_gives_its_own_output(device, change):
    model = seeded("vgg_narrow_a")
    CHANGES[change](model)
    assert_same(model, torch.randn(2, 3, 230, 290), device)


def pooled_to_one_position(model):
    model.avgpool, model.classifier = nn.AdaptiveMaxPool2d(1), nn.Linear(32, 5)


@pytest.mark.parametrize("change", [with_own_forward, shrinking_large_pictures, pooled_to_one_position])
def test_a_changed_torchvision_net_gives_its_own_output(device, change):
    model = torchvision_net()
    change(model)
    assert_same(model, torch.randn(2, 3, 230, 290), device)


def test_a_net_for_one_size_with_more_arguments_and_outputs_keeps_them():
    def forward(self, x, gain=1):
        maps = self.features(x.expand(-1, 3, -1, -1)).view(len(x), 32 * 49)
        return {"maps": maps * gain, "class": self.classifier(maps).argmax(1)}

    model, x = torchvision_net(), torch.randn(2, 1, 224, 224)
    subclassed(model, forward=forward)
    fast, expected = vggzoo.accelerate(model, precision="fp32"), model(x, gain=2)
    for weight in model.parameters():
        weight.data.zero_()
    torch.testing.assert_close(fast(x, gain=2), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_type_pass_the_probe(dtype):
    model, x = seeded("vgg_narrow_d_bn").to(dtype), torch.randn(2, 3, 64, 64)
    actual, expected = vggzoo.accelerate(model, precision="fp32")(x), model.float()(x)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def closing_over_the_model(model):
    plain = model.forward
    model.forward = lambda x: 2 * plain(x)


def slicing_the_trunk(model):
    subclassed(model, forward=lambda self, x: self.features[:7](x))


def with_mirrored_filters(model):
    model.features[4]._conv_forward = lambda x, weight, bias: torch.conv2d(x, weight.flip(3), bias, padding=1)


def with_a_patched_layer(model):
    model.features[2].forward = torch.abs


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_own_forward, None),
        (closing_over_the_model, "method of a subclass"),
        (slicing_the_trunk, "as one piece"),
        (with_mirrored_filters, "On a probe input"),
        (with_a_patched_layer, r"features\[2\]"),
    ],
)
def test_what_cannot_be_followed_is_refused_and_vetting_changes_nothing(change, cause):
    model = torchvision_net().train()
    change(model)
    state, random = deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(SettingError, match=cause) if cause else nullcontext():
        vggzoo.accelerate(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(part.training for part in model.modules()) and torch.equal(torch.get_rng_state(), random)


def test_training_gradients_and_odd_input_are_refused():
    fast = vggzoo.accelerate(seeded("vgg_narrow_a"))
    with pytest.raises(SettingError, match="cannot be trained"):
        fast.train()
    with pytest.raises(SettingError, match="no gradients"):
        fast(torch.zeros(1, 3, 64, 64, requires_grad=True))
    for x in (torch.zeros(3, 64, 64), torch.zeros(1, 3, 64, 64, dtype=torch.uint8), torch.zeros(1, 3, 31, 64)):
        with pytest.raises(DataError):
            fast(x)
    with pytest.raises(SettingError, match="not a Linear"):
        vggzoo.accelerate(nn.Linear(1, 1))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_a_data_loaders_workers_after_use_in_the_parent():
    fast, x = vggzoo.accelerate(seeded("vgg_narrow_a"), precision="fp32"), torch.randn(4, 3, 64, 64)
    expected = fast(x)
    loader = torch.utils.data.DataLoader(
        list(x), 2, num_workers=2, collate_fn=lambda some: fast(torch.stack(some)), timeout=300
    )
    torch.testing.assert_close(torch.cat(list(loader)), expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), expected)  # as workers that are not forked get it
