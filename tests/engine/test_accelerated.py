import pickle

import pytest
import timm
import torch
from narrow_nets import seeded
from torch import nn
from torchvision.models.vgg import VGG, make_layers

import vggzoo
from vggzoo.engine import building
from vggzoo.errors import DataError, SettingError


@pytest.fixture(params=["tuned", "torch", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no cuda device")
    if request.param == "torch":
        monkeypatch.setattr(building, "kernel_precision", lambda precision: None)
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
        {2: nn.GELU(), 3: nn.AvgPool2d(2)},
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


def test_a_dilated_fc6_and_a_hook_are_refused():
    dilated, hooked = seeded("vgg_narrow_a"), seeded("vgg_narrow_a")
    dilated.pre_logits.fc1.dilation = (2, 2)
    hooked.features[0].register_forward_hook(print)
    for model, cause in [(dilated, "fc6"), (hooked, "hooks, and features.0 has one")]:
        with pytest.raises(SettingError, match=cause):
            vggzoo.accelerate(model)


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
