"""Both trunks, and the distances that read them, against autograd on the plain steps, between guard bytes."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.plain import cosine
from vggzoo.engine.autograd import engine_maps
from vggzoo.engine.cpu import stream, trunk
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.plan import Convolution, L2Pooling, Plan
from vggzoo.perceptual.measure import Measure
from vggzoo.perceptual.on_torch import OnTorch
from vggzoo.perceptual.terms import Difference, Gram, Tap, TextureAndStructure, UnitDifference

GUARDED = pytest.mark.usefixtures("guards")
POOLINGS = {
    "max": nn.MaxPool2d(2),
    "max-ceil": nn.MaxPool2d(2, ceil_mode=True),
    "mean": nn.AvgPool2d(2),
    "mean-ceil": nn.AvgPool2d(2, ceil_mode=True),
    "l2": L2Pooling(),
}
CPU = torch.device("cpu")
with_fixtures = settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])


def plan_with(pooling, side=3):
    """Its outputs are a convolution before its ReLU, a map before pooling, and the last."""
    generator = torch.Generator().manual_seed(0)

    def convolution(inputs, outputs, side, **options):
        weight = torch.randn(outputs, inputs, side, side, generator=generator) / side / inputs**0.5
        return Convolution(weight, 0.1 * torch.randn(outputs, generator=generator), side // 2, **options)

    steps = [convolution(3, 20, side), nn.ReLU(), convolution(20, 128, side, relu=True), pooling]
    steps += [convolution(128, 24, 3, relu=True, pool=True), convolution(24, 70, 1, relu=True)]
    return Plan(np.float32([1, 2, 3]), np.float32([-0.5, -1, -2]), steps, [0, 2, 5])


def net_input(plan, x):
    return x * torch.from_numpy(plan.gain)[:, None, None] + torch.from_numpy(plan.shift)[:, None, None]


def streamed(plan, numbers, x, seeds, channels_last=False):
    """The outputs, and the gradient of their products with the `seeds`."""
    maps, parts = engine_maps(trunk.CpuTrunk(plan, numbers), x, channels_last, 0, backward=True)
    later = 0
    for part, seed, before in reversed(list(zip(parts, seeds, [x, *maps], strict=False))):
        part(seed.numpy() + later, later := np.full(before.shape, np.nan, np.float32))
    return list(map(torch.from_numpy, [*maps, later]))


def plain_maps(plan, x):
    maps = [net_input(plan, x)]
    for step in plan.steps:
        maps.append(step(maps[-1]))
    return [maps[1 + index] for index in plan.outputs]


def random_batch(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def decisive_batch(plan, *shape, seed=0):
    """One on which no ReLU and no max pooling is so near to a tie that rounding could decide it otherwise."""
    for attempt in range(1000 * seed, 1000 * (seed + 1)):
        x, gaps = net_input(plan, batch := random_batch(*shape, seed=attempt)), []
        for step in plan.steps:
            if isinstance(step, Convolution):
                gaps.append((x := replace(step, relu=False, pool=False)(x)).abs().min())
                x, step = x.relu() if step.relu else x, POOLINGS["max"] if step.pool else nn.Identity()
            if isinstance(step, nn.MaxPool2d):
                windows = nn.functional.pad(x, (0, 1, 0, 1)).unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
                best, second = windows.topk(2).values.unbind(4)
                gaps.append((best - second)[best > 0].min())
            x = step(x)
        if min(gaps) > 3e-6:
            return batch
    raise AssertionError("no batch is decisive")


def assert_near(actual, expected, share):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= share * expected.norm()


@pytest.fixture
def split_finely(monkeypatch):
    """Bands of one tile, shared between any number of threads."""
    monkeypatch.setattr(stream, "_BAND_BYTES", 1)
    monkeypatch.setattr(stream, "TILES_WORTH_A_THREAD", 3)
    monkeypatch.setattr(Winograd, "chunk", lambda self, _: self.group)
    return lambda threads: monkeypatch.setattr(trunk, "thread_count", lambda: threads)


@GUARDED
@pytest.mark.parametrize(("pooling", "side"), [*((name, 3) for name in POOLINGS), pytest.param("max", 5, id="5x5")])
@with_fixtures
@given(count=st.integers(1, 3), height=st.integers(4, 50), width=st.integers(4, 21), threads=st.sampled_from([1, 2, 5]))
def test_streamed_maps_and_their_gradient_are_torchs(split_finely, pooling, side, count, height, width, threads):
    split_finely(threads)
    plan = plan_with(POOLINGS[pooling], side)
    x = decisive_batch(plan, count, 3, height, width).requires_grad_()
    expected = plain_maps(plan, x)
    seeds = [random_batch(*one.shape, seed=1) - 0.5 for one in expected]
    results = streamed(plan, this_processor().fp32, x, seeds, channels_last=height % 2)
    for ours, theirs in zip(results, [*expected, *torch.autograd.grad(expected, x, seeds)], strict=True):
        assert_near(ours, theirs.detach(), 2e-5)


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.99999), ("auto", 0.999)])
def test_streamed_pooling_gives_equal_pixels_gradient_to_the_first_as_torch_does(precision, least):
    plan, x = plan_with(POOLINGS["max"]), torch.zeros(1, 3, 60, 60)
    x[..., :25], x[:, 1, 33:] = 0.7, 0.4
    *earlier, last = plain_maps(plan, x.requires_grad_())
    seeds = [*map(torch.zeros_like, earlier), torch.ones_like(last)]
    gradient = streamed(plan, this_processor().formats[precision], x, seeds)[-1]
    assert cosine(gradient, torch.autograd.grad(last.sum(), x)[0]) > least


def measure_of(kind):
    def moments(channels):
        return TextureAndStructure("", *random_batch(2, channels), *random_batch(2, 1, seed=2))

    taps = {
        "l1": [Tap(Difference("", 0.5, 1), 0, 20), Tap(Difference("", 2, 1), 5, 70)],
        "l2": [Tap(Difference("", 0.5, 2), 2, 128), Tap(Difference("", 2, 2), 5, 70)],
        "unit": [Tap(UnitDifference("", 1, random_batch(count)), *at) for *at, count in [(2, 128, 128), (5, 70, 70)]],
        "gram": [Tap(Gram("", 3, 2), 0, 20), Tap(Gram("", 1, 1), 5, 70), Tap(Difference("", 1e-4, 2), 5, 70)],
        "moments": [Tap(moments(channels), step, channels) for step, channels in [(-1, 3), (2, 128), (5, 70)]],
    }[kind]
    pooling = {"l1": "mean-ceil", "l2": "mean", "unit": "max", "gram": "max-ceil", "moments": "l2"}[kind]
    return Measure(plan_with(POOLINGS[pooling]), taps, "fp32")


def with_gradients(function, x, y, wanted):
    sides = [one.clone().requires_grad_(is_wanted) for one, is_wanted in zip((x, y), wanted, strict=True)]
    distances, inputs = function(*sides), [one for one in sides if one.requires_grad]
    slopes = torch.arange(1.0, len(x) + 1)
    return [distances.detach(), *(torch.autograd.grad(distances, inputs, slopes) if inputs else ())]


KINDS = pytest.mark.parametrize("kind", ["l1", "l2", "unit", "gram", "moments"])


@pytest.fixture(params=["streamed", "torch"])
def on_torch(request):
    if request.param == "streamed":
        request.getfixturevalue("guards")
    return request.param == "torch"


def on_backend(measure, on_torch, device=CPU):
    if on_torch:
        measure._backends[device] = OnTorch(measure.plan, measure._taps_on(device), device, "fp32")
    return measure


@KINDS
@pytest.mark.parametrize("threads", [1, 4])
def test_each_term_has_its_plain_value_and_gradient_for_either_side(split_finely, kind, on_torch, threads):
    split_finely(threads)
    measure = on_backend(measure_of(kind), on_torch)
    x, y = (decisive_batch(measure.plan, 3, 3, 27, 19, seed=seed) for seed in (0, 1))
    features = measure.features(y)
    for wanted in [(False, False), (True, False), (False, True), (True, True)]:
        expected = with_gradients(measure.plain, x, y, wanted)
        forms = [lambda *pair: measure(*pair, []), lambda x, _: measure(x, None, features)]
        for form in forms[: 2 - wanted[1]]:
            for ours, theirs in zip(with_gradients(form, x, y, wanted), expected, strict=True):
                assert_near(ours, theirs, 1e-4)


@KINDS
def test_a_picture_read_in_windows_has_the_wholes_value(kind, on_torch):
    measure, (x, y) = on_backend(measure_of(kind), on_torch), random_batch(2, 2, 3, 83, 101)
    whole = [measure(x, y, []), *measure.heat_maps(x, y)]
    measure.backend(CPU).window = 40, 50
    assert len(list(measure._cuts(83, 40))) > 2
    for ours, theirs in zip([measure(x, y, []), *measure.heat_maps(x, y)], whole, strict=True):
        assert_near(ours, theirs, 1e-5)


def test_the_torch_trunk_keeps_no_activation():
    plan = replace(plan := plan_with(POOLINGS["max"]), outputs=[len(plan.steps) - 1])
    lean, alive = OnTorch(plan, [], CPU, "fp32").trunk, []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.ndim == 4 and len(result) == 7:
                alive.append(weakref.ref(result))
            return result

    with Watching():
        maps, tape = lean.forward(torch.zeros(7, 3, 16, 16, dtype=torch.uint8), (), with_backward=True)
    assert tape and not maps
    assert {one().dtype for one in alive if one() is not None} - {torch.uint8} == {torch.bool, torch.int8}
