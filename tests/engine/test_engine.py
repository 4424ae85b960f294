import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from narrow_nets import ZOO, seeded
from PIL import Image
from torch import nn

from tests import plain
from vggzoo import accelerate
from vggzoo.data.images import UnreadableImage, read_image
from vggzoo.engine.build import backend_for, build_engine
from vggzoo.engine.cpu import winograd
from vggzoo.engine.cpu.isa import PORTABLE, this_processor
from vggzoo.engine.engine import in_processes, in_threads
from vggzoo.engine.lower import plan_for
from vggzoo.errors import SettingError
from vggzoo.models.layers import layers_through

SIZES = [(224, 224), (225, 331), (331, 225), (225, 287), (32, 32), (33, 250), (257, 225), (225, 256), (95, 47)]
PICTURES = [plain.noise(*size) for size in SIZES]


@pytest.fixture(params=["tuned", "strips", "cuda", "mps"])
def engine_for(request, monkeypatch):
    """Builds an engine on each backend that this machine can run. The GPUs' strips run on the CPU too."""
    device = request.param if request.param in ("cuda", "mps") else "cpu"
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device} device")
    if request.param == "strips":
        monkeypatch.setattr("vggzoo.engine.build.this_processor", lambda: SimpleNamespace(formats={}))
    return lambda model, layer, precision="fp32": build_engine(model, layer, device, precision)


def outputs(engine, pictures, **options):
    return [output for (output,) in engine.run(pictures, lambda picture: [picture], **options)]


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("ceil_pooling", [False, True])
@pytest.mark.parametrize("net", [spec.name for spec in ZOO])
def test_every_kind_of_net_gives_the_plain_maps_at_mixed_sizes(engine_for, net, ceil_pooling):
    model = seeded(net, ceil_pooling=ceil_pooling)
    maps = outputs(engine_for(model, "relu7"), PICTURES, flip=True, pooled=False)
    for picture, (straight, mirrored) in zip(PICTURES, maps, strict=True):
        assert relative_error(straight, plain.relu7(model, picture)) < 1e-4
        assert relative_error(mirrored, plain.relu7(model, picture[:, ::-1])) < 1e-4


@pytest.mark.parametrize("layer", ["conv1_1", "relu1_2", "pool1", "conv3_3", "pool3", "relu5_3", "pool5", "fc6", "fc7"])
def test_it_stops_at_any_layer_and_averages_its_positions(engine_for, layer):
    model = seeded("vgg_narrow_d_bn")
    stack = torch.nn.Sequential(*layers_through(model, layer).values()).requires_grad_(False)
    pictures = PICTURES[:3]
    for picture, (mean,) in zip(pictures, outputs(engine_for(model, layer), pictures, flip=False), strict=True):
        assert relative_error(mean, stack(plain.as_input(model, picture))[0].mean((1, 2)).numpy()) < 1e-4


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(
    ("net", "layers"),
    [
        ("vgg_narrow_d", ["relu1_2", "conv2_1", "relu3_3", "pool3", "relu5_3", "fc6", "relu7"]),
        ("vgg_narrow_a_lrn", ["relu1_1", "lrn1_1", "pool2"]),
        ("vgg_narrow_d_bn", ["conv1_2", "bn2_1", "relu2_2"]),
    ],
)
def test_a_plan_gives_several_layers_in_one_pass(engine_for, net, layers, pooled):
    model = seeded(net)
    device = torch.device(engine_for(model, "pool1").device)
    backend, _ = backend_for(plan_for(model, layers[::-1]), device, "fp32")
    for picture, maps in zip(PICTURES[:4], backend.run(PICTURES[:4], flip=True, pooled=pooled), strict=True):
        for name, (_, mirrored) in zip(layers, maps, strict=True):
            stack = torch.nn.Sequential(*layers_through(model, name).values()).requires_grad_(False)
            expected = stack(plain.as_input(model, picture[:, ::-1]))[0].permute(1, 2, 0).numpy()
            assert relative_error(mirrored, expected.mean(axis=(0, 1)) if pooled else expected) < 1e-4


def test_maps_that_are_normalised_in_place_outlive_later_batches():
    model, pictures = seeded("vgg_narrow_a_lrn"), [plain.noise(257, 259, seed) for seed in range(9)]
    engine = build_engine(model, "lrn1_1", "cpu", "fp32")
    for picture, (maps,) in zip(pictures, outputs(engine, pictures, flip=False, pooled=False), strict=True):
        expected = model.features[:3](plain.as_input(model, picture)).detach()
        assert relative_error(maps, expected[0].permute(1, 2, 0).numpy()) < 1e-4


def test_fc8_gives_the_logits(engine_for):
    model = seeded("vgg_narrow_a").requires_grad_(False)
    for picture, logits in zip(PICTURES, outputs(engine_for(model, "fc8"), PICTURES, flip=False), strict=True):
        assert relative_error(logits, model(plain.as_input(model, picture)).numpy()) < 1e-4


def test_a_vgg_with_its_own_forward_gives_its_own_logits_and_a_dilated_one_is_refused():
    model = seeded("vgg_narrow_a").requires_grad_(False)
    model.__class__ = type("Mine", (type(model),), {"forward_head": lambda self, x: x.amax((2, 3))[:, :5]})
    [logits] = outputs(build_engine(model, "fc8", "cpu", "fp32"), PICTURES[1:2], flip=False)
    assert relative_error(logits, model(plain.as_input(model, PICTURES[1])).numpy()) < 1e-4
    with pytest.raises(SettingError, match="of its own"):
        build_engine(model, "relu7")
    model.features[3].dilation = model.features[3].padding = 2, 2
    with pytest.raises(SettingError, match=r"features\[3\]"):
        build_engine(model, "pool5")


@pytest.mark.parametrize("net", ["vgg_narrow_a", "test_resnet"])
def test_a_grey_net_sees_the_picture_in_grey(engine_for, net):
    model = seeded(net, in_chans=1, pretrained_cfg_overlay={"mean": (0.3, 0.4, 0.5), "std": (0.1, 0.2, 0.3)})
    grey = np.asarray(Image.fromarray(PICTURES[1]).convert("F"))
    expected = model(torch.tensor((grey / 255 - 0.4) / 0.2)[None, None]).detach().numpy()
    assert relative_error(outputs(engine_for(model, "fc8"), PICTURES[1:2], flip=False)[0], expected) < 1e-4


@pytest.mark.parametrize("net", ["vgg_narrow_a_lrn", "vgg_narrow_c", "vgg_narrow_d"])
def test_bf16_stays_close_and_ignores_its_batch(engine_for, net):
    model = seeded(net)
    engine = engine_for(model, "relu7", "bf16")
    for picture, together in zip(PICTURES[:4], outputs(engine, PICTURES[:4], flip=False), strict=True):
        assert plain.cosine(together, plain.relu7(model, picture).mean(axis=(0, 1))) > 0.999
        assert plain.cosine(together, outputs(engine, [picture], flip=False)) > 0.9999


@pytest.mark.parametrize("net", [spec.name for spec in ZOO])
def test_the_default_on_a_cpu_is_close_and_exactly_the_same_in_any_batch(monkeypatch, net):
    model = seeded(net)
    engine = build_engine(model, "relu7", "cpu")
    assert engine.precision == ("int16" if this_processor().int16 else "fp32")
    alone = [outputs(engine, [picture], flip=False, pooled=False)[0] for picture in PICTURES]
    for picture, maps in zip(PICTURES, alone, strict=True):
        assert plain.cosine(maps, plain.relu7(model, picture)) > 0.99999
    for threads in (1, 3):
        monkeypatch.setattr("vggzoo.engine.cpu.backend.thread_count", lambda threads=threads: threads)
        np.testing.assert_equal(outputs(engine, PICTURES[::-1], flip=False, pooled=False), alone[::-1])


@pytest.mark.parametrize(
    ("layer", "dead", "activation"),
    [
        *((layer, 0, nn.ReLU) for layer in ("relu2_2", "relu5_3", "relu7")),
        ("relu7", 0.6, nn.ReLU),
        ("relu7", 0, nn.GELU),
    ],
)
def test_channels_of_very_different_sizes_cost_no_accuracy(layer, dead, activation):
    """Batch norm leaves them so, and so does the normalised VGG of style transfer. Pruning leaves many dead."""
    model, random = seeded("vgg_narrow_d"), torch.Generator().manual_seed(0)
    for index, one in enumerate(model.features):
        model.features[index] = activation() if isinstance(one, nn.ReLU) else one
    with torch.no_grad():
        for first, second in pairwise(one for one in model.modules() if isinstance(one, nn.Conv2d)):
            gains = (2 * torch.randn(len(first.bias), generator=random)).exp()
            second.weight /= gains[:, None, None]
            gains[: int(dead * len(gains))] = 0
            first.weight *= gains[:, None, None, None] / (1 - dead) ** 0.5
            first.bias *= gains
    exact, default = (build_engine(model, layer, "cpu", precision) for precision in ("fp32", "auto"))
    [expected], [actual] = (outputs(one, PICTURES[1:2], flip=False, pooled=False) for one in (exact, default))
    assert plain.cosine(actual, expected) > 0.99999


def test_bands_of_a_picture_in_unlike_units_keep_their_digits():
    model, units = seeded("vgg_narrow_a", in_chans=64), torch.logspace(-3, 3, 64)[:, None, None]
    model.features[0].weight.data /= units
    x = units * torch.rand(1, 64, 40, 50, generator=torch.Generator().manual_seed(0))
    assert plain.cosine(accelerate(model, device="cpu")(x), model(x).detach()) > 0.99999


def test_the_precision_that_is_recorded_can_be_asked_for(monkeypatch):
    model = seeded("vgg_narrow_a")
    recorded = build_engine(model, "relu7", "cpu").precision
    assert build_engine(model, "relu7", "cpu", recorded).precision == recorded
    monkeypatch.setattr("vggzoo.engine.build.this_processor", lambda: PORTABLE)
    with pytest.raises(SettingError, match="x86 processor with AVX2"):
        build_engine(model, "relu7", "cpu", "int16")


def test_results_keep_their_order_around_unreadable_items(engine_for):
    engine = engine_for(seeded("vgg_narrow_a"), "pool5")
    views = {index: [plain.noise(64, 64 + index, seed) for seed in range(index % 3)] for index in range(150)}

    def read(index):
        return [read_image("missing.png")] if index % 7 == 0 else views[index]

    results = list(engine.run(views, read, flip=False))
    assert [isinstance(result, UnreadableImage) for result in results] == [index % 7 == 0 for index in views]
    assert all(len(results[index]) == index % 3 for index in views if index % 7)
    for index in (1, 74, 149):
        np.testing.assert_allclose(results[index], outputs(engine, views[index], flip=False), rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_reading_in_processes_gives_what_threads_give():
    def read(index):
        views = [plain.noise(40, 40 + index, seed)[:, 3:] for seed in range(index % 3)]
        return [read_image("missing.png")] if index % 7 == 0 or 8 <= index < 16 else views

    for forked, threaded in zip(in_processes(read, range(30)), in_threads(read, range(30)), strict=True):
        if isinstance(threaded, UnreadableImage):
            assert (type(forked), forked.reason) == (UnreadableImage, threaded.reason)
        else:
            np.testing.assert_equal(forked, threaded)


def test_the_model_is_left_as_it_was(engine_for):
    model = seeded("vgg_narrow_d_bn")
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    outputs(engine_for(model, "fc8", "bf16"), PICTURES[:1], flip=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_view_that_pooling_would_reduce_to_nothing_is_refused():
    with pytest.raises(SettingError, match="at least 32"):
        outputs(build_engine(seeded("vgg_narrow_a"), "relu7"), [plain.noise(31, 64)], flip=False)


def test_two_threads_can_share_an_engine():
    engine = build_engine(seeded("vgg_narrow_d"), "relu7", "cpu", "fp32")
    jobs = [PICTURES, PICTURES[::-1]]
    with ThreadPoolExecutor(2) as pool:
        forwards, backwards = pool.map(lambda pictures: outputs(engine, pictures, flip=True), jobs)
    np.testing.assert_array_equal(forwards, backwards[::-1])


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads_gives_the_same(monkeypatch, threads):
    engine = build_engine(seeded("vgg_narrow_c"), "relu7", "cpu", "fp32")
    expected = [outputs(engine, [picture], flip=True)[0] for picture in PICTURES]
    monkeypatch.setattr("vggzoo.engine.cpu.backend.thread_count", lambda: threads)
    np.testing.assert_array_equal(outputs(engine, PICTURES * 4, flip=True), expected * 4)


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs cores to go without")
@pytest.mark.parametrize("limit", ["torch", "affinity"])
def test_it_computes_on_no_more_threads_than_it_may(monkeypatch, request, limit):
    engine, used, convolve = build_engine(seeded("vgg_narrow_a"), "relu7", "cpu", "fp32"), set(), winograd._convolve
    monkeypatch.setattr(winograd, "_convolve", lambda *given: used.add(threading.get_ident()) or convolve(*given))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0)))
    torch.set_num_threads(2)
    outputs(engine, PICTURES, flip=True)
    assert len(used) == 2

    used.clear()
    torch.set_num_threads(1) if limit == "torch" else os.sched_setaffinity(0, {min(cores)})
    outputs(engine, PICTURES, flip=True)
    assert len(used) == 1


def test_leaving_early_leaves_no_thread_and_reads_little():
    taken = []
    results = build_engine(seeded("vgg_narrow_a"), "relu7").run(
        range(10**6), lambda i: taken.append(i) or PICTURES[:1], flip=True
    )
    next(results)
    results.close()
    assert len(taken) < 10**4
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("vggzoo")]
