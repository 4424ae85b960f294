"""`accelerate(model, train=True)` beside the same model in plain torch."""

import io
import pickle
from copy import deepcopy

import pytest
import timm
import torch
import torchvision
from narrow_nets import seeded
from PIL import Image
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torchvision.models.vgg import make_layers

import vggzoo
from tests.engine.test_accelerated import CHANGES, subclassed, torchvision_net, with_own_forward
from vggzoo.errors import SettingError

LEAST_COSINE = {"auto": 0.995, "fp32": 0.9999}


@pytest.fixture(autouse=True)
def narrow_layers_on_the_engine(monkeypatch):
    monkeypatch.setattr("vggzoo.engine.backward._LEAST_OUTPUTS", 1)


def accelerated(model, precision="fp32"):
    return vggzoo.accelerate(model, train=True, precision=precision)


def batch(*shape, seed=0):
    return torch.randn(shape or (2, 3, 64, 64), generator=torch.Generator().manual_seed(seed))


def outcome(net, x, run):
    """After one pass: the output, every gradient that there is, and batch norm's statistics."""
    torch.manual_seed(0)
    net.zero_grad()
    y = run(net, x)
    (y * batch(*y.shape)).sum().backward()
    gradients = {name: one.grad for name, one in [*net.named_parameters(), ("x", x)] if one.grad is not None}
    return {"y": y, **gradients, **dict(net.named_buffers())}


def assert_like_plain(model, shape=(), run=lambda net, x: net(x), net=None, of_x=False):
    """On many inputs rounding tips some ReLU, which costs a gradient up to 2%. A fault would show on all of them."""
    for seed in range(20):
        expected, actual = (
            outcome(one, batch(*shape, seed=seed).requires_grad_(of_x), run)
            for one in (deepcopy(model), net or accelerated(model))
        )
        assert list(actual) == list(expected)
        differing = [
            name
            for name, plain in expected.items()
            if not (is_cancelled(model, name) or (actual[name] - plain).float().norm() <= 2e-4 * plain.float().norm())
        ]
        if not differing:
            return
    pytest.fail(f"These differ: {differing}")


def is_cancelled(model, name):
    """Batch norm takes away the bias before it, so that its gradient is only rounding."""
    norms = [at for at, layer in enumerate(model.features) if isinstance(layer, nn.BatchNorm2d) and layer.training]
    return name in [f"features.{at - 1}.bias" for at in norms]


def nodes(y):
    """The names of the steps behind a result."""
    found, waiting = [], [y.grad_fn]
    while waiting:
        found.append((node := waiting.pop()).name())
        waiting += [earlier for earlier, _ in node.next_functions if earlier]
    return found


@pytest.fixture(scope="module")
def photos(real_data, net_d):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net_d))
    files = sorted((real_data / "voc2007").rglob("*.jpg"))[:3]
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])


def with_batch_norm(model, x):
    """Each batch norm starts with the mean and the deviation that it takes away, so the net sees as it did."""
    layers = []
    for layer in model.features:
        layers.append(layer)
        x = layer(x).detach()
        if isinstance(layer, nn.Conv2d):
            layers.append(norm := nn.BatchNorm2d(layer.out_channels))
            norm.weight.data, norm.bias.data = torch.std_mean(x, (0, 2, 3))
    model.features = nn.Sequential(*layers)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_every_gradient_points_where_torchs_does_on_real_weights_and_photos(net_d, photos, batch_norm):
    model = deepcopy(net_d).train()
    model.pre_logits.drop.p = model.head.drop.p = 0.5
    if batch_norm:
        with_batch_norm(model, photos)
    tuned = {name: weights for name, weights in model.named_parameters() if not is_cancelled(model, name)}

    def gradients(net):
        torch.manual_seed(0)
        return torch.autograd.grad(cross_entropy(net(photos), torch.tensor([1, 500, 999])), list(tuned.values()))

    plain = gradients(model)
    for precision, least in LEAST_COSINE.items():
        for name, ours, theirs in zip(tuned, gradients(accelerated(model, precision)), plain, strict=True):
            along, length, true_length = (
                (a * b).sum(-1).sum(dtype=torch.float64) for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))
            )
            assert along / (length * true_length).sqrt() >= least, (precision, name)
            assert (length / true_length).sqrt() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("net", ["a_lrn", "b_5x5", "c", "d_bn"])
@pytest.mark.parametrize("training", [False, True])
def test_our_nets_have_their_outputs_gradients_and_statistics(net, training):
    model = seeded(f"vgg_narrow_{net}", num_classes=5, drop_rate=0.5).train(training)
    assert_like_plain(model, (3, 3, 70, 101), of_x=True)


@pytest.mark.parametrize("options", [{"num_classes": 0}, {"global_pool": "catavgmax"}, {"in_chans": 1}], ids=str)
def test_timms_options_are_followed(options):
    model = seeded("vgg_narrow_a", **options)
    assert_like_plain(model, (1, model.in_chans, 100, 260))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_engine_takes_every_heavy_layer_of_each_librarys_net(layout):
    for model in (timm.create_model("vgg11_bn"), torchvision.models.vgg11(init_weights=False)):
        y = accelerated(model.to(memory_format=layout), "auto")(batch(2, 3, 32, 32))
        heavy = [name for name in nodes(y) if name.startswith(("_", "Conv", "Addmm", "Mm", "NativeBatch", "MaxPool"))]
        assert sorted(heavy) == ["_BlockFunctionBackward"] * 8 + ["_LinearFunctionBackward"] * 3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {3: nn.AvgPool2d(2), 6: nn.Dropout2d()},
        {3: nn.MaxPool2d(2, ceil_mode=True), 7: nn.MaxPool2d(3, 2)},
        {4: nn.Conv2d(8, 16, 3, padding=2, dilation=2), 2: nn.PReLU()},
        {4: nn.Conv2d(8, 16, 7, padding=3, bias=False), 0: nn.Conv2d(3, 8, 1, bias=False)},
        {1: nn.BatchNorm2d(8, momentum=None), 5: nn.BatchNorm2d(16, affine=False)},
        {4: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 16, 3, padding=1)), nn.Tanh())},
    ],
    ids=range(7),
)
def test_torch_runs_the_layers_that_the_engine_lacks(changes):
    model = torchvision_net()
    for index, layer in changes.items():
        model.features[index] = layer
    assert_like_plain(model.train(), (3, 3, 67, 76))


def test_torch_keeps_the_layers_that_are_too_narrow_to_gain(monkeypatch):
    monkeypatch.undo()
    model = seeded("vgg_narrow_a")
    assert nodes(accelerated(model)(batch())).count("_BlockFunctionBackward") == 4
    assert_like_plain(model)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_head_or_forward_is_followed(change):
    CHANGES[change](model := seeded("vgg_narrow_a"))
    assert_like_plain(model, (2, 3, 224, 224) if change == "pre_logits subclass" else ())


def test_a_subclass_may_slice_the_trunk_and_change_its_maps_in_place():
    model = torchvision_net()
    subclassed(model, forward=lambda self, x: self.features[4:8](self.features[:4](x).mul_(2)).view(len(x), -1))
    assert_like_plain(model)
    with_own_forward(model := torchvision_net())
    assert_like_plain(model)


def test_frozen_layers_get_no_gradient_and_may_thaw_later():
    net = accelerated(model := torchvision_net().train())
    net.features[:8].requires_grad_(False).eval()
    net.features[12].weight.requires_grad_(False)
    assert_like_plain(model, net=net)
    net.requires_grad_(True).train()
    assert_like_plain(model, net=net)


def test_any_change_to_the_model_is_seen_at_once():
    model, x = seeded("vgg_narrow_a"), batch()
    (net := accelerated(model))(x)
    model.features[3].weight.data.neg_()  # which torch's count of versions misses
    model.features[6].weight.detach().numpy()[:4] = 0
    net.reset_classifier(7)
    assert model(x).shape == (2, 7)
    assert_like_plain(model, net=net)
    assert_like_plain(model.double(), run=lambda net, x: net(x.double()), net=net)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.AdamW])
def test_a_users_loop_and_checkpoint_work_unchanged(optimiser):
    model, x, labels = torchvision_net().train(), batch(6, 3, 64, 64), torch.arange(6) % 5
    steps, net = (
        optimiser(model.parameters(), 1e-2 if optimiser is torch.optim.SGD else 1e-3),
        accelerated(model, "auto"),
    )
    for _ in range(25):
        steps.zero_grad()
        cross_entropy(net(x), labels).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 10)
        steps.step()
    torch.save(net.state_dict(), file := io.BytesIO())
    (fresh := torchvision_net()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert fresh(x).argmax(1).tolist() == labels.tolist() != torchvision_net()(x).argmax(1).tolist()


def twice_backward(net, x):
    (y := net(x)).sum().backward(retain_graph=True)
    return y


def with_a_gradient_penalty(net, x):
    [of_x] = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    return of_x


def functionally(net, x):
    halved = {name: weights / 2 for name, weights in net.named_parameters()}
    return torch.func.functional_call(net, halved, x)


LOOPS = {
    "two batches before one backward": lambda net, x: net(x) * net(x.flip(3)[..., :50]),
    "accumulation": lambda net, x: (net(x * 2).sum().backward(), net(x))[1],
    "retained graph": twice_backward,
    "second derivative": with_a_gradient_penalty,
    "checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=False),
    "checkpoint in segments": lambda net, x: checkpoint_sequential(net.features, 2, x, use_reentrant=True),
    "functional call": functionally,
    "vmap": lambda net, x: torch.vmap(net)(x[:, None]),
    "compile": lambda net, x: torch.compile(net, backend="aot_eager")(x),
    "strided input": lambda net, x: net(x.transpose(2, 3)[:, :, 1::2]),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_less_usual_loops_give_what_they_give_in_torch(loop):
    assert_like_plain(seeded("vgg_narrow_a", num_classes=4), (2, 3, 64, 70), LOOPS[loop], of_x=True)


def test_autocast_leaves_the_engine_its_own_numbers():
    model, x = seeded("vgg_narrow_d_bn"), batch()
    with torch.autocast("cpu", torch.bfloat16):
        maps = accelerated(model).features(x)
    torch.testing.assert_close(maps, model.features(x), rtol=1e-3, atol=1e-3)


def test_hooks_see_their_own_module_and_maps():
    model, seen = seeded("vgg_narrow_a"), []
    net = accelerated(model)
    for part in (net.features[3], net.features, net.pre_logits.fc1):
        part.register_forward_hook(lambda module, inputs, y: seen.append((module, y.detach().clone())))
    net(batch()), model(batch())
    for (module, ours), (same, theirs) in zip(seen[:3], seen[3:], strict=True):
        assert module is same
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "copy", [deepcopy, lambda net: pickle.loads(pickle.dumps(net)), lambda net: ModelEmaV3(net).module]
)
def test_a_copy_has_weights_of_its_own_and_stays_on_the_engine(copy):
    model, x = seeded("vgg_narrow_a"), batch()
    copied, expected = copy(accelerated(model)), model(x)
    model.features[0].weight.data.zero_()
    torch.testing.assert_close(y := copied(x), expected, rtol=1e-3, atol=1e-3)
    assert "_BlockFunctionBackward" in nodes(y)


def test_its_parts_are_the_models_own():
    net = accelerated(model := torchvision_net())
    assert list(net.children()) == [net.features, model.avgpool, model.classifier]
    assert net.features in net.modules() and net.get_submodule("features.4") is model.features[4]
    assert "_BlockFunctionBackward" in nodes(net.features[:4](batch()))
    net.features, net.classifier = net.features[:], nn.Sequential(nn.Dropout(), net.classifier)
    assert {type(model.features), type(model.classifier[1])} == {nn.Sequential}
    assert_like_plain(model, net=net)

    net = accelerated(model := seeded("vgg_narrow_a"))
    nn.utils.parametrizations.weight_norm(net.head.fc)
    assert_like_plain(model, net=net)


def test_a_gradient_that_is_kept_has_the_inputs_layout_and_no_spare_memory():
    [of_x] = torch.autograd.grad(accelerated(seeded("vgg_narrow_a"))(x := batch().requires_grad_()).sum(), x)
    assert of_x.is_contiguous() and of_x.untyped_storage().nbytes() == x.nbytes


def test_a_layer_that_was_changed_by_hand_does_what_it_does_in_torch():
    model = torchvision_net().train()
    model.features[1].bias = model.features[5].running_mean = model.features[5].running_var = None
    model.features[8].weight = nn.Parameter(batch(16, 16, 5, 5) / 20)
    assert_like_plain(model)
    model.features[0].weight = nn.Parameter(batch(512, 3, 3, 3))
    model.features[1] = nn.ReLU()
    with pytest.raises(RuntimeError, match="bias"):
        accelerated(model)(batch())


def test_what_takes_a_model_takes_this_one():
    model, x = seeded("vgg_narrow_a"), batch().sigmoid()
    uses = [
        lambda net: vggzoo.accelerate(net)(x),
        lambda net: vggzoo.Layers(net, ["relu2_1", "fc8"])(x),
        lambda net: vggzoo.PerceptualLoss(net, content={"relu3_1": 1.0}, input_range=(0, 1))(x, x.flip(0)),
        lambda net: torch.export.export(net, (x,)).module()(x),
    ]
    for use in uses:
        torch.testing.assert_close(use(accelerated(model, "auto")), use(model), rtol=0, atol=0)


def test_bad_input_gets_torchs_own_errors():
    net = accelerated(torchvision_net().train())
    for x in (batch(2, 4, 64, 64), batch(2, 3, 20, 64), batch().double(), batch().to(torch.uint8)):
        with pytest.raises(RuntimeError):
            net(x)
    assert net.features(batch(0, 3, 64, 64)).shape == (0, 32, 2, 2)
    net.features = make_layers([64, 64])
    y = net.features(batch())
    with torch.no_grad():
        net.features[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(SettingError, match="precision"):
        accelerated(net, "fp8")
