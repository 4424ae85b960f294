"""The recipe `ilsvrc` beside section 3.1, written out plainly."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.nn.functional import avg_pool2d, cross_entropy, max_pool2d

from tests.engine.test_backward_kernels import unpacked
from tests.training.scenes import CLASSES, CPU, narrow_a
from vggzoo.distributed import Ranks
from vggzoo.engine.cpu.convolution import BatchConvolution
from vggzoo.errors import SettingError
from vggzoo.models.layers import named_layers
from vggzoo.training.init import check_models, starting_model
from vggzoo.training.loader import Loader, Sampler
from vggzoo.training.recipe import read_recipe
from vggzoo.training.run import train
from vggzoo.weights.folder import save_folder

STEPS = 20


@pytest.fixture(scope="module")
def twenty_steps(pictures, colours, tmp_path_factory):
    """The weights before and after a real run, the batches that it saw, and where each ReLU let a gradient pass."""
    out, passes, convolve = tmp_path_factory.mktemp("twenty"), [], BatchConvolution.forward

    def noting_masks(layer, x, bias):
        y, masks = convolve(layer, x, bias)
        passes.append(unpacked(masks).movedim(3, 1)[:, :32].bool())
        return y, masks

    def with_watched_fc_layers(*arguments):
        model = starting_model(*arguments)
        for relu in (model.pre_logits.act1, model.pre_logits.act2):
            relu.register_forward_hook(lambda _, __, y: passes.append(y > 0))
        return model

    recipe = narrow_a(f"steps={STEPS}", "dropout=0", "validate_every=100")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vggzoo.engine.backward._LEAST_OUTPUTS", 1)
        patch.setattr(BatchConvolution, "forward", noting_masks)
        patch.setattr("vggzoo.training.run.starting_model", with_watched_fc_layers)
        train(recipe, pictures, out, machine=CPU)
    [stage] = recipe.stages
    with Loader(pictures, torch.device("cpu"), 1) as loader:
        batches = list(loader.batches(Sampler(stage, pictures, colours, 0, Ranks(), 4).training(range(STEPS))))
    before = starting_model(stage, CLASSES, colours, None, 0).state_dict()
    return before, load_file(out / "model.safetensors"), batches, passes


def distance_from_plain_loop(twenty_steps, colours, momentum=0.9, decay=5e-4):
    """The largest relative difference, over the net's tensors, between the two changes of the weights.

    Rounding tips one ReLU or pooling window among millions, and SGD magnifies that until two correct loops part
    company. So this loop settles such ties as the run did, and also gives the most that this changes any of its maps.
    """
    before, after, batches, passes = twenty_steps
    net, passes, differences = timm.create_model("vgg_narrow_a", num_classes=3), iter(passes), []
    net.to(memory_format=torch.channels_last).load_state_dict(before)

    def rectify(x, pool=False):
        own, settled = x.relu(), x * next(passes)[:, : x.shape[1]]
        if pool:
            own, settled = max_pool2d(own, 2), 4 * avg_pool2d(settled, 2)
        differences.append((settled - own).norm().item() / own.norm().item())
        return settled

    optimiser = torch.optim.SGD(net.parameters(), lr=1e-2, momentum=momentum, weight_decay=decay, fused=True)
    layers = named_layers(net)
    for batch in batches:
        crops = [crop.flip(1) if flip else crop for crop, flip in zip(batch.pixels, batch.flips, strict=True)]
        x = torch.stack(crops).float() + (batch.shifts - 255 * torch.tensor(colours.mean))[:, None, None]
        x = x.permute(0, 3, 1, 2)
        for name in ("conv1_1", "conv2_1", "conv3_1", "conv3_2", "conv4_1", "conv4_2", "conv5_1", "conv5_2"):
            x = rectify(layers[name](x), pool=name not in ("conv3_1", "conv4_1", "conv5_1"))
        x = rectify(layers["fc7"](rectify(layers["fc6"](x))))
        optimiser.zero_grad()
        cross_entropy(layers["fc8"](x.flatten(1)), batch.labels).backward()
        optimiser.step()
    weights = ((after[k] - plain).norm() / (plain - before[k]).norm() for k, plain in net.state_dict().items())
    return max(weights).item(), max(differences)


def test_twenty_steps_change_the_weights_as_a_plain_loop_does(twenty_steps, colours):
    assert max(distance_from_plain_loop(twenty_steps, colours)) < 1e-4


@pytest.mark.parametrize("mistake", [{"momentum": 0.89}, {"decay": 4e-4}])
def test_that_comparison_notices_a_wrong_momentum_or_decay(twenty_steps, colours, mistake):
    assert distance_from_plain_loop(twenty_steps, colours, **mistake)[0] > 1e-4


def test_the_chain_of_stages_is_the_papers():
    stages = read_recipe("ilsvrc", model="vgg_e_repro").stages
    assert [(s.model, s.start, s.short_side, s.learning_rate) for s in stages] == [
        ("vgg_a_repro", "random", (256,), 1e-2),
        ("vgg_e_repro", "shallower", (256,), 1e-2),
        ("vgg_e_repro", "previous", (384,), 1e-3),
        ("vgg_e_repro", "previous", (256, 512), 1e-3),
    ]
    assert {(s.batch, s.momentum, s.weight_decay, s.dropout, s.init) for s in stages} == {
        (256, 0.9, 5e-4, 0.5, "normal")
    }
    assert stages[0].length(1_281_167) == pytest.approx(370_000, rel=0.002)
    assert [stage.test_side for stage in stages] == [256, 256, 384, 384]


def test_a_deeper_net_takes_seven_layers_from_a_and_draws_the_rest(colours, tmp_path):
    from narrow_nets import seeded

    shallow = seeded("vgg_narrow_a", num_classes=3)
    save_folder(shallow, tmp_path, origin="Seeded", licence="mit", mean=(0.1, 0.2, 0.3))
    stage = read_recipe("ilsvrc", model="vgg_narrow_d").stages[1]
    deep = starting_model(stage, CLASSES, colours, tmp_path, 0)
    ours, theirs = named_layers(deep), named_layers(shallow)
    copied = ["conv1_1", "conv2_1", "conv3_1", "conv3_2", "fc6", "fc7", "fc8"]
    for name in copied:
        torch.testing.assert_close(ours[name].state_dict(), theirs[name].state_dict(), rtol=0, atol=0)
    drawn = [layer for name, layer in ours.items() if name.startswith("conv") and name not in copied]
    assert len(drawn) == 9
    for layer in drawn:
        assert layer.weight.std().item() == pytest.approx(0.01, rel=0.1)
        assert not layer.bias.any()
    np.testing.assert_allclose(deep.pretrained_cfg["mean"], (0.1, 0.2, 0.3))


def test_a_net_that_cannot_start_from_a_is_refused_before_a_is_trained():
    with pytest.raises(SettingError, match="conv1_1 does not fit"):
        check_models(read_recipe("ilsvrc", model="vgg_narrow_d"))
