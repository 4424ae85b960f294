"""The nets are the paper's."""

import pytest
import timm
import torch
from torch import nn

from vggzoo import Spec
from vggzoo.errors import WeightsError
from vggzoo.models.vgg import LocalResponseNorm

PARAMETERS = {
    "vgg_a_repro": 132_863_336,
    "vgg_a_lrn_repro": 132_863_336,
    "vgg_b_repro": 133_047_848,
    "vgg_c_repro": 133_638_952,
    "vgg_d_repro": 138_357_544,
    "vgg_e_repro": 143_667_240,
    # B's fc layers, and five 5×5 convolutions with their biases
    "vgg_b_5x5_repro": 123_642_856 + 25 * (3 * 64 + 64 * 128 + 128 * 256 + 256 * 512 + 512 * 512) + 1472,
}
TWINS = {
    f"vgg_{letter}{norm}_repro": f"vgg{depth}{norm}"
    for letter, depth in zip("abde", (11, 13, 16, 19), strict=True)
    for norm in ("", "_bn")
}


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_parameter_counts_are_the_papers(name, count):
    assert sum(weight.numel() for weight in timm.create_model(name, device="meta").parameters()) == count


@pytest.mark.parametrize(("name", "twin"), TWINS.items())
def test_a_net_has_the_layers_download_and_preprocessing_of_its_twin_in_timm(name, twin):
    ours, theirs = timm.create_model(name, device="meta"), timm.create_model(f"{twin}.tv_in1k", device="meta")
    assert str(ours.features) == str(theirs.features)
    shapes = [{key: tensor.shape for key, tensor in net.state_dict().items()} for net in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert ours.feature_info == theirs.feature_info
    assert ours.pretrained_cfg["hf_hub_id"].partition("@")[0] == theirs.pretrained_cfg["hf_hub_id"]
    assert timm.data.resolve_model_data_config(ours) == timm.data.resolve_model_data_config(theirs)


@torch.inference_mode()
def test_net_d_gives_the_logits_of_timms_vgg16(net_d):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(
        "timm/vgg16.tv_in1k", "model.safetensors", revision="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
    )
    theirs = timm.create_model("vgg16.tv_in1k", device="meta").to_empty(device="cpu").eval()
    timm.models.load_checkpoint(theirs, file)
    for size in (224, 224), (97, 259):
        x = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
        assert (net_d(x) - theirs(x)).abs().max() < 1e-4


def test_lrn_is_alexnets_formula():
    x = 100 * torch.rand(1, 9, 2, 2, generator=torch.Generator().manual_seed(0))
    squares = torch.stack([x[:, max(channel - 2, 0) : channel + 3].square().sum(1) for channel in range(9)], dim=1)
    torch.testing.assert_close(LocalResponseNorm()(x), x / (2 + 1e-4 * squares) ** 0.75)
    assert LocalResponseNorm()((x + 300).half()).min() > 0  # the squares would overflow fp16


def test_dropout_is_a_half_after_fc6_and_fc7():
    model = timm.create_model("vgg_d_repro", device="meta")
    assert [layer.p for layer in model.modules() if isinstance(layer, nn.Dropout)] == [0.5, 0.5]


def test_a_new_net_has_glorot_weights_and_zero_biases():
    torch.manual_seed(0)
    model = timm.create_model("vgg_narrow_d_bn")
    fc6, norm = model.pre_logits.fc1, model.features[1]
    assert fc6.weight.var().item() == pytest.approx(2 / (49 * (32 + 64)), rel=0.02)
    assert not any(bias.any() for name, bias in model.named_parameters() if name.endswith("bias"))
    assert norm.weight.eq(1).all() and norm.running_var.eq(1).all() and not norm.running_mean.any()


def test_the_5x5_net_says_that_it_has_no_weights():
    with pytest.raises(WeightsError, match="vgg_b_5x5_repro has no weights"):
        timm.create_model("vgg_b_5x5_repro", pretrained=True)


@pytest.mark.parametrize(
    ("name", "blocks", "message"),
    [("my.net", ((3,),) * 5, "underscores"), ("net", ((3,),) * 4, "4 blocks"), ("net", ((2,),) * 5, "odd size")],
)
def test_an_impossible_spec_is_refused(name, blocks, message):
    with pytest.raises(ValueError, match=message):
        Spec(name, blocks)
