import pytest
import torch
from narrow_nets import seeded

from vggzoo.training.forward import CropNet, EngineNet

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
@pytest.mark.parametrize("net", ["a_lrn", "b_5x5", "c", "d", "d_bn"])
def test_the_fused_pass_has_the_plain_modules_outputs_and_gradients(net, device):
    model = seeded(f"vgg_narrow_{net}", num_classes=5).to(device, memory_format=torch.channels_last)
    x = torch.randn(1, 224, 224, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2).to(device)
    x[..., :40] = 1  # a flat area, where pooling meets ties
    results = []
    for module in (model, CropNet(model, fuse=True).eval()):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = module(x)
            results.append([outputs, *torch.autograd.grad(outputs.square().sum(), list(model.parameters()))])
    for plain, fused in zip(*results, strict=True):
        assert (fused - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("net", ["vgg_narrow_a_lrn", "vgg_narrow_d_bn"])
def test_a_frozen_trunk_equals_the_plain_one(net):
    model, x = seeded(net), torch.randn(3, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    model.features.requires_grad_(False)
    torch.testing.assert_close(EngineNet(model, "fp32")(x), model(x), atol=1e-3, rtol=1e-3)


def test_a_head_that_stacks_mean_and_maximum_gives_the_modules_outputs():
    model, x = seeded("vgg_narrow_a", global_pool="catavgmax"), torch.randn(2, 3, 224, 224)
    torch.testing.assert_close(CropNet(model).eval()(x), model(x), rtol=1e-3, atol=1e-4)


def test_dropout_is_the_modules_own_in_training_and_absent_in_validation():
    model, x = seeded("vgg_narrow_a", drop_rate=0.5), torch.randn(2, 3, 224, 224)
    for training in (True, False):
        outputs = []
        for module in (model, CropNet(model)):
            torch.manual_seed(0)
            outputs.append(module.train(training)(x))
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)
