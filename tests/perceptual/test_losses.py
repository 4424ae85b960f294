"""`PerceptualLoss` against a loss written out in torch, and what all three losses do inside other people's programs."""

import pickle
from copy import deepcopy
from functools import partial

import pytest
import timm
import torch
from narrow_nets import seeded
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vggzoo
from vggzoo.errors import DataError, SettingError

X, Y, STYLE = torch.rand(3, 2, 3, 45, 66, generator=torch.Generator().manual_seed(0))
CONTENT, STYLES = {"conv3_1": 1.0, "relu4_1": 0.5}, {"conv1_1": 30.0, "relu2_1": 10.0}


def loss_of(net="d", content=CONTENT, style=STYLES, **options):
    model = seeded(f"vgg_narrow_{net}") if isinstance(net, str) else net
    return vggzoo.PerceptualLoss(model, content, style, **{"input_range": (0, 1), "precision": "fp32"} | options)


def written_out(model, x, y, content=CONTENT, style=STYLES, criterion=functional.l1_loss, style_picture=None):
    layers = vggzoo.Layers(model, [*{*content, *style}], normalise=True, frozen=False)
    ours, theirs, styles = layers(x), layers(y), layers(y if style_picture is None else style_picture)

    def gram(maps):
        return torch.einsum("nchw,ndhw->ncd", maps, maps) / maps[0].numel()

    pairs = [(weight, ours[name], theirs[name]) for name, weight in content.items()]
    pairs += [(weight, gram(ours[name]), gram(styles[name])) for name, weight in style.items()]
    return sum(weight * criterion(*both, reduction="none").flatten(1).mean(1) for weight, *both in pairs)


def with_gradients(function, *inputs):
    inputs = [one.clone().requires_grad_() for one in inputs]
    distances = function(*inputs)
    return [distances.detach(), *torch.autograd.grad(distances @ torch.arange(1.0, len(distances) + 1), inputs)]


def assert_near(actual, expected, share=None):
    """Rounding may flip a ReLU, so by default a gradient has the room of a cosine of 0.9999."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= (
            (0.014 if ours.ndim == 4 else 1e-5) if share is None else share
        ) * theirs.norm()


@pytest.mark.parametrize("net", ["d", "d_bn", "b_5x5", "a_lrn"])
@pytest.mark.parametrize(("distance", "criterion"), [("l1", functional.l1_loss), ("l2", functional.mse_loss)])
def test_it_is_the_loss_written_out(net, distance, criterion):
    model = seeded(f"vgg_narrow_{net}")
    expected = with_gradients(lambda x, y: written_out(model, x, y, criterion=criterion), X, Y)
    assert_near(with_gradients(loss_of(model, distance=distance), X, Y), expected)
    assert_near(with_gradients(loss_of(model, distance=distance, precision="auto"), X, Y)[:1], expected[:1], 1e-3)


def test_l1_gives_no_gradient_where_the_pictures_are_equal():
    model, filled_in = seeded("vgg_narrow_d"), Y.clone()
    filled_in[..., 15:30, 20:40] = X[..., 15:30, 20:40]
    expected = with_gradients(lambda x, y: written_out(model, x, y, {"conv2_2": 1}, {}), filled_in, Y)
    assert_near(with_gradients(loss_of(model, {"conv2_2": 1}, {}), filled_in, Y), expected)


def test_it_takes_fc_layers():
    model, content = seeded("vgg_narrow_a"), {"relu1_1": 1, "fc7": 2}
    expected = with_gradients(lambda x, y: written_out(model, x, y, content, {}), X, Y)
    assert_near(with_gradients(loss_of(model, content, {}), X, Y), expected)


def test_average_pooling_takes_the_place_of_the_nets():
    model = seeded("vgg_narrow_d")
    loss = loss_of(model, pooling="avg")
    model.features = nn.Sequential(
        *(nn.AvgPool2d(2) if isinstance(one, nn.MaxPool2d) else one for one in model.features)
    )
    assert_near(with_gradients(loss, X, Y), with_gradients(lambda x, y: written_out(model, x, y), X, Y))


def test_a_fixed_target_may_be_one_for_all_and_have_a_style_of_another_size():
    model, style = seeded("vgg_narrow_d"), STYLE[:1, :, :40, :33]
    loss, styles = loss_of(model), style.expand(2, -1, -1, -1)
    with torch.inference_mode():
        target = loss.target(Y, style=style)
    expected = with_gradients(lambda x: written_out(model, x, Y, style_picture=styles), X)
    assert_near(with_gradients(lambda x: loss(x, target), X), expected)
    assert_near([loss(X, loss.target(Y[:1])), loss(X, Y[:1])], [loss(X, Y[[0, 0]])] * 2)
    assert torch.equal(loss_of(model)(X, pickle.loads(pickle.dumps(target)).to("cpu")), loss(X, target))
    only_style = loss_of(model, {})
    assert_near([only_style(X, only_style.target(style))], [written_out(model, X, styles, {}).detach()])
    with pytest.raises(SettingError, match="another loss"):
        only_style(X, target)


def test_grey_is_three_equal_channels_and_any_layout_or_type_will_do():
    loss, grey = loss_of(), X[:, :1]
    assert_near(with_gradients(loss, grey, Y), with_gradients(lambda x, y: loss(x.repeat(1, 3, 1, 1), y), grey, Y))
    for x in (X.double(), X.contiguous(memory_format=torch.channels_last), X.mT.contiguous().mT):
        assert_near(with_gradients(loss, x, Y), with_gradients(loss, X, Y), 1e-6)


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = nn.Conv2d(3, 3, 1), loss_of(precision="auto")

    def forward(self, x, y):
        return self.loss(self.net(x).sigmoid(), y).mean()


def step(module):
    module.zero_grad()
    (loss := module(X, Y)).backward()
    return [loss.detach(), *(weight.grad.clone() for weight in module.parameters())]


def test_nothing_that_is_done_to_a_parent_changes_it():
    expected, student = step(Student()), Student()
    assert list(student.state_dict()) == ["net.weight", "net.bias"]
    assert not list(student.buffers())
    student.half().float().train().load_state_dict(Student().state_dict())
    for module in (student, deepcopy(student), pickle.loads(pickle.dumps(student))):
        assert_near(step(module), expected, 0)


def test_it_keeps_the_weights_that_it_was_given():
    model = seeded("vgg_narrow_d")
    loss, expected = loss_of(model), with_gradients(loss_of(model), X, Y)
    model.features[0].weight.data.zero_()
    assert_near(with_gradients(loss, X, Y), expected, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("net", ["d", "a_lrn"], ids=["streamed", "plain"])
def test_autocast_changes_nothing(dtype, net):
    x = X.to(dtype)
    with torch.autocast("cpu", dtype):
        distances = loss_of(net)(x.requires_grad_(), Y)
    distances.sum().backward()
    assert torch.equal(distances, loss_of(net)(x.float(), Y))
    assert x.grad.isfinite().all() and x.grad.any()


def test_it_compiles_into_one_graph_and_still_checks_the_range():
    compiled = torch.compile(Student(), fullgraph=True, backend="aot_eager")
    assert_near(step(compiled), step(Student()), 1e-6)
    with pytest.raises(RuntimeError, match="far outside"):
        compiled(X, 255 * Y)
    loss = loss_of()
    against = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_near(with_gradients(lambda x: against(x, loss.target(Y[:1])), X[:1]), with_gradients(loss, X[:1], Y[:1])[:2])


def test_a_graph_may_make_a_target_and_meet_a_dark_crop():
    loss = loss_of(input_range=(0, 255))
    assert torch.compile(lambda x: loss(x, loss.target(255 * Y)), backend="aot_eager")(255 * X).all()
    fresh = torch.compile(loss_of(input_range=(0, 255)), backend="aot_eager")
    assert fresh(255 * X, 255 * Y).all() and fresh(255 * X, Y).all()


def test_the_pictures_may_come_from_inference_or_change_before_the_backward_pass():
    loss, x = loss_of(), X.clone().requires_grad_()
    with torch.inference_mode():
        taught = Y + 0
    total = loss(output := x + 0, taught) + loss(output, buffer := Y.clone())
    output.clamp_(0.4, 0.6), buffer.zero_()
    gradient = torch.autograd.grad(total @ torch.tensor([0.5, 1.0]), x)
    assert_near(gradient, with_gradients(lambda x: loss(x, Y), X)[1:], 1e-6)


@pytest.mark.parametrize("distance", ["l1", "l2"])
def test_a_nan_reaches_its_own_pictures_gradient(distance):
    spoilt = Y.clone()
    spoilt[0, 1, 5, 5] = torch.nan
    for pair in (X, spoilt), (spoilt, X):
        for one in with_gradients(loss_of(style={}, distance=distance), *pair):
            assert one[0].isnan().all() and one[1].isfinite().all()


def test_it_runs_inside_a_checkpoint_and_a_dispatch_mode():
    loss = loss_of()
    expected = with_gradients(loss, X[:1], Y[:1])
    assert_near(with_gradients(partial(checkpoint, loss, use_reentrant=False), X[:1], Y[:1]), expected, 0)
    with FlopCounterMode(display=False):
        assert_near(with_gradients(lambda x, y: loss(x + 0, y + 0), X[:1], Y[:1]), expected, 0)


def test_it_trains_under_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(Student())
        for _ in range(2):  # a parameter without a gradient would stop the second
            assert_near(step(parallel), step(Student()), 0)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_torch_takes_over_for_second_derivatives_tracing_and_export():
    model = seeded("vgg_narrow_d")
    loss = loss_of(model, distance="l2")

    def second(function):
        [slope] = torch.autograd.grad(function(x := X.clone().requires_grad_(), Y).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    assert_near(second(loss), second(lambda x, y: written_out(model, x, y, criterion=functional.mse_loss)))
    exported = torch.export.export(loss, (X, Y), dynamic_shapes=[{0: torch.export.Dim("n", min=2)}] * 2, strict=True)
    assert "vggzoo" not in exported.graph_module.code
    mapped = torch.vmap(loss)(X[:, None], Y[:, None])[:, 0]
    assert_near([exported.module()(X, Y), torch.jit.trace(loss, (X, Y))(X, Y), mapped], [loss(X, Y)] * 3)


def test_a_target_far_outside_the_range_is_refused_and_overshoot_is_not():
    loss, learnt = loss_of(), (300 * X).requires_grad_()
    for x, y in [(X, 1.4 * Y - 0.2), (30 * X - 15, Y), (learnt, Y), (Y, learnt)]:
        assert loss(x, y).isfinite().all()
    wrong = [2 * Y - 1, 255 * Y, (255 * Y).byte(), (Y - 0.45) / 0.225]
    for pair in [*((X, y) for y in wrong), (255 * X, Y), (2 * Y - 1, learnt)]:
        with pytest.raises(DataError, match=r"far outside input_range=\(0, 1\)"):
            loss(*pair)
    with pytest.raises(DataError, match="far outside"):
        loss.target(255 * Y)


def test_pictures_of_0_to_1_are_not_taken_for_dark_ones_of_0_to_255():
    with pytest.raises(DataError, match="between 0 and 1"):
        loss_of(input_range=(0, 255))(X, Y)
    loss = loss_of(input_range=(0, 255))
    for dark in (0 * Y, Y.round(), 255 * Y, Y):  # once it has seen a true picture, a dark crop is one
        assert loss(X, dark).isfinite().all()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[0], Y[0], r"x must be \(n, 1 or 3, height, width\), not \(3, 45, 66\). Add an axis"),
        (X, Y.movedim(1, 3), "y must be .* Move the channels"),
        (X.numpy(), Y, "must be a tensor"),
        (X[..., :31], Y[..., :31], "31×45 pixels, and needs 32"),
        (X, Y[..., :64], "66×45 pixels and its target 64×45"),
        (X, Y[[0, 1, 1]], "2 pictures and there are 3 targets"),
    ],
)
def test_a_wrong_batch_is_named(x, y, message):
    with pytest.raises(DataError, match=message):
        loss_of()(x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_range": 255}, "values of black and of white"),
        ({"input_range": (1, 0)}, "values of black and of white"),
        ({"distance": "mse"}, "'l1' or 'l2', not 'mse'"),
        ({"pooling": "l2"}, "'max' or 'avg'"),
        ({"precision": "half"}, "must be auto, fp32"),
        ({"content": ["relu1_1"]}, "a weight for each layer"),
        ({"content": {}, "style": {}}, "at least one layer"),
        ({"content": {"conv5_4": 1}}, 'no layer "conv5_4"'),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    with pytest.raises(SettingError, match=message):
        loss_of(**options)


def test_the_range_has_no_default_and_random_weights_must_be_asked_for():
    with pytest.raises(TypeError, match="input_range"):
        vggzoo.LPIPS()
    with pytest.raises(SettingError, match="never trained"):
        loss_of(timm.create_model("vgg_narrow_d"))
    assert loss_of(timm.create_model("vgg_narrow_d"), allow_untrained=True)(X, Y).all()
