"""What timm promises of every model. docs/models.md says how to run timm's own tests on the full-size nets."""

import copy
import io

import pytest
import timm
import torch
from narrow_nets import seeded
from safetensors.torch import save_file
from torchvision.models.feature_extraction import create_feature_extractor

from vggzoo.errors import SettingError, WeightsError

KINDS = ["vgg_narrow_a_lrn", "vgg_narrow_c", "vgg_narrow_d_bn"]
X = torch.randn(2, 3, 96, 130, generator=torch.Generator().manual_seed(0))


def pretrained(name="vgg_narrow_d", state=None, **options):
    state = state or seeded(name).state_dict()
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"state_dict": state}, **options).eval()


def test_timm_lists_the_nets_and_their_tags():
    assert len(timm.list_models("vgg_*_repro", module="vgg")) == 11
    with_weights = timm.list_pretrained("vgg_*_repro*")
    assert len(with_weights) == 10
    assert {"vgg_e_repro.tv_in1k", "vgg_c_repro.derived_tv_in1k", "vgg_a_lrn_repro.derived_tv_in1k"} < {*with_weights}


@pytest.mark.parametrize("classes", [0, 7])
def test_other_classes_change_only_the_classifier(classes):
    model, whole = pretrained(num_classes=classes), seeded("vgg_narrow_d")
    assert model(X).shape == (2, classes or 64)
    assert model(X).isfinite().all()
    assert torch.equal(*(net.forward_head(net.forward_features(X), pre_logits=True) for net in (model, whole)))


@pytest.mark.parametrize("way", ["file", "state_dict"])
def test_a_fine_tuned_file_keeps_its_own_classifier(way, tmp_path):
    tuned = seeded("vgg_narrow_d", num_classes=7)
    save_file(tuned.state_dict(), tmp_path / "tuned.safetensors")
    overlay = {way: tmp_path / "tuned.safetensors" if way == "file" else tuned.state_dict()}
    model = timm.create_model("vgg_narrow_d", pretrained=True, pretrained_cfg_overlay=overlay, num_classes=7)
    assert torch.equal(model.eval()(X), tuned(X))
    assert pretrained(state=tuned.state_dict(), num_classes=3)(X).shape == (2, 3)


def test_other_classes_do_not_let_missing_layers_through():
    state = seeded("vgg_narrow_d").state_dict()
    del state["pre_logits.fc2.weight"]
    with pytest.raises(WeightsError, match=r"lack pre_logits\.fc2\.weight"):
        pretrained(state=state, num_classes=7)


def test_a_grey_net_sees_what_the_colour_net_sees_in_a_grey_picture():
    grey = X[:, :1]
    torch.testing.assert_close(
        pretrained(in_chans=1)(grey), pretrained()(grey.expand(-1, 3, -1, -1)), atol=1e-4, rtol=0
    )


def test_global_pooling_can_be_changed_or_left_out():
    x = torch.cat([X, X, X], dim=2)
    dense = pretrained(num_classes=0, global_pool="")(x)
    assert dense.shape == (2, 64, 3, 1)
    torch.testing.assert_close(pretrained(num_classes=0, global_pool="max")(x), dense.amax((2, 3)))
    both = pretrained(num_classes=0, global_pool="catavgmax")
    assert both(x).shape[1] == both.head_hidden_size == 128
    both.reset_classifier(3, "avg")
    assert both(x).shape == (2, 3)


@pytest.mark.parametrize("name", KINDS)
def test_features_only_and_intermediates_give_the_end_of_each_block(name):
    model, x, expected = seeded(name), X, []
    for layer in model.features:
        if isinstance(layer, torch.nn.MaxPool2d):
            expected.append(x)
        x = layer(x)
    backbone = pretrained(name, features_only=True)
    torch.testing.assert_close(backbone(X), [*expected, x])
    torch.testing.assert_close(model.forward_intermediates(X, [1, 3], intermediates_only=True), expected[1:4:2])
    assert backbone.feature_info.channels() == [8, 16, 16, 32, 32, 32]
    assert backbone.feature_info.reduction() == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("name", KINDS)
def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradients(name):
    def step(checkpointing):
        model, kept = seeded(name), []
        model.set_grad_checkpointing(checkpointing)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = model(X).square().mean()
        loss.backward()
        return sum(kept), [weight.grad for weight in model.parameters()]

    (plain_size, plain), (size, gradients) = step(False), step(True)
    torch.testing.assert_close(gradients, plain)
    assert size < plain_size / 3


def scripted(model):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def traced(model):
    graph = create_feature_extractor(
        model, {"head.flatten": "out"}, tracer_kwargs={"leaf_modules": [type(model.pre_logits)]}
    )
    return lambda x: graph(x)["out"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["vgg_narrow_a_lrn", "vgg_narrow_d_bn"])
@pytest.mark.parametrize(
    "transform",
    [
        scripted,
        traced,
        copy.deepcopy,
        pytest.param(lambda model: torch.export.export(model, (X,)).module(), id="exported"),
        pytest.param(lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"), id="compiled"),
    ],
)
def test_torchs_transformations_keep_the_logits(name, transform):
    model = pretrained(name)
    torch.testing.assert_close(transform(model)(X), model(X))


def test_device_and_dtype_apply_to_loaded_weights():
    assert {weight.dtype for weight in pretrained(dtype=torch.bfloat16).parameters()} == {torch.bfloat16}
    assert all(weight.is_meta for weight in pretrained(device="meta").parameters())
    halves = seeded("vgg_narrow_d").half().state_dict()
    assert {weight.dtype for weight in pretrained(state=halves).parameters()} == {torch.float32}


def test_a_loaded_model_shares_nothing_with_its_file_or_state_dict(tmp_path):
    state, file = seeded("vgg_narrow_d").state_dict(), tmp_path / "weights.safetensors"
    save_file(state, file)
    models = [pretrained(state=state), timm.create_model("vgg_narrow_d", True, pretrained_cfg_overlay={"file": file})]
    state["head.fc.weight"].zero_()
    file.write_bytes(bytes(file.stat().st_size))
    for model in models:
        assert torch.equal(model.eval()(X), seeded("vgg_narrow_d")(X))
        assert all(weight.requires_grad for weight in model.parameters())


def test_only_the_undilated_output_stride_is_taken():
    assert timm.create_model("vgg_narrow_a", output_stride=32).num_features == 32
    with pytest.raises(SettingError, match="must be 32"):
        timm.create_model("vgg_narrow_a", output_stride=16)
