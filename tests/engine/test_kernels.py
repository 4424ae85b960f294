"""The kernels compute addresses themselves, so each runs at every ragged size between guard bytes."""

from dataclasses import replace
from itertools import product

import numba
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from vggzoo.engine.cpu import pack, sparse, winograd
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.products import filters_shape
from vggzoo.engine.cpu.simd import LANES, constant
from vggzoo.engine.plan import Convolution, L2Pooling
from vggzoo.models.vgg import LocalResponseNorm
from vggzoo.parallel import ALONE, Team

ISA = this_processor()
FORMATS = [pytest.param(numbers, id=numbers.name) for numbers in (ISA.fp32, ISA.int16) if numbers]
TOLERANCE = {"fp32": 1e-4, "int16": 0.03}  # for the worst of a million outputs near 1

pytestmark = pytest.mark.usefixtures("guards")


def convolution(inputs, outputs, side, **options):
    torch.manual_seed(0)
    return Convolution(torch.randn(outputs, inputs, side, side) / side / inputs**0.5, torch.randn(outputs), **options)


def kernel_for(layer, numbers, span=None):
    outputs, inputs = layer.weight.shape[:2]
    return pack.kernel_for(layer, ISA.fp32 if inputs == 3 else numbers, span, (torch.ones(inputs), torch.ones(outputs)))


def random_maps(sizes, channels, zeros_below=0):
    maps = Maps.empty(np.array(sizes), channels)
    maps.rows[:] = (torch.randn(maps.rows.shape) - zeros_below).relu()
    return maps


def directly(layer, one, ceil=False):
    x = torch.from_numpy(one).double().permute(2, 0, 1)
    x = torch.conv2d(x, layer.weight.double(), layer.bias.double(), padding=layer.padding)
    x = x.relu() if layer.relu else x
    return (torch.max_pool2d(x, 2, ceil_mode=ceil) if layer.pool else x).permute(1, 2, 0).numpy()


def check(layer, sizes, numbers, team=ALONE, ceil=False, zeros_below=0, span=None):
    source, kernel = random_maps(sizes, layer.weight.shape[1], zeros_below), kernel_for(layer, numbers, span)
    for one, result in zip(source, (replace(kernel, ceil=True) if ceil else kernel)(source, team), strict=True):
        np.testing.assert_allclose(result, directly(layer, one, ceil), atol=TOLERANCE[numbers.name], rtol=0)


@pytest.mark.parametrize("numbers", FORMATS)
@pytest.mark.parametrize(
    ("inputs", "side", "span"),
    [(3, 3, 8), (3, 5, 8), (64, 3, 8), (64, 1, 2), (64, 3, 6), (64, 5, 6), (64, 5, 8)],
    ids=["first", "first-5x5", "usual", "1x1", "small", "small-5x5", "5x5"],
)
@pytest.mark.parametrize(("relu", "pool"), [(False, None), (True, None), (True, "floor"), (False, "ceil")])
def test_winograd_equals_direct_convolution_at_every_ragged_size(numbers, span, inputs, side, relu, pool):
    layer = convolution(inputs, 128, side, padding=side // 2, relu=relu, pool=bool(pool))
    sizes = list(product(range(1 + (pool == "floor"), 15), repeat=2))
    for some in [sizes, *([size] for size in sizes[::7])]:
        check(layer, some, numbers, ceil=pool == "ceil", span=span)


@pytest.mark.parametrize("numbers", FORMATS)
def test_winograd_takes_any_number_of_tiles(numbers):
    layer = convolution(192, 64, 3, padding=1)
    for tiles in range(1, 90):
        check(layer, [(1, 1)] * tiles, numbers, span=8)


@pytest.mark.parametrize("numbers", FORMATS)
@pytest.mark.parametrize("threads", [1, 3])
def test_layers_that_take_turns_give_exactly_what_they_give_one_by_one(monkeypatch, numbers, threads):
    monkeypatch.setattr(winograd, "_BAND_BYTES", 0)
    shapes = [(3, 64, False), (64, 128, False), (128, 64, True)]
    layers = [convolution(*shape, 3, padding=1, relu=True, pool=pool) for *shape, pool in shapes]
    kernels, team = [kernel_for(layer, numbers, 8) for layer in layers], Team(None, threads)
    for sizes in [[(211, 97)], [(500, 7)], [(13, 601)], [(2, 2)], [(61, 59), (3, 2), (19, 140), (97, 31)] * 2]:
        source = expected = random_maps(sizes, 3)
        for kernel in kernels:
            expected = kernel(expected, ALONE)
        assert np.isfinite(expected.rows).all()
        np.testing.assert_array_equal(winograd.in_bands(kernels, source, team).rows, expected.rows)


@pytest.mark.parametrize("numbers", FORMATS)
@pytest.mark.parametrize(("inputs", "outputs", "side"), [(64, 64, 7), (64, 320, 1), (1088, 576, 1), (576, 64, 2)])
def test_skipping_zeros_equals_direct_convolution(numbers, inputs, outputs, side):
    sizes = list(product(range(side, side + 3), repeat=2))
    layer = convolution(inputs, outputs, side, padding=0, relu=side == 7)
    for some, zeros_below in product([sizes, sizes[:1], sizes[1:2]], [-1.5, 0, 2, 9]):  # from few zeros to nothing else
        check(layer, some, numbers, zeros_below=zeros_below)


@pytest.mark.parametrize("numbers", FORMATS)
def test_skipping_zeros_takes_more_positions_than_fit_the_cache(numbers):
    check(convolution(64, 192, 1, padding=0), [(40, 41), (1, 1)], numbers)


# Where inputs and weights lie along one line, a sum reaches its bound. Where one channel has it all, an element does.
_CHANNELS = {
    "equal": lambda count: np.ones(count),
    "alternating": lambda count: (-1.0) ** np.arange(count),
    "first": lambda count: np.eye(count)[0],
    "two steps": lambda count: np.isin(np.arange(count), [0, 1]),
    "random": lambda count: np.random.default_rng(0).normal(size=count),
    "zero": lambda count: np.zeros(count),
}
_PIXELS = {
    "constant": lambda: np.ones((9, 11)),
    "checkerboard": lambda: (-1.0) ** np.indices((9, 11)).sum(axis=0),
    "spot": lambda: np.arange(99).reshape(9, 11) == 40,
    "random": lambda: np.random.default_rng(0).random((9, 11)),
}


@pytest.mark.parametrize("span", [8, None], ids=["winograd", "sparse"])
@given(
    inputs=st.sampled_from([64, 512]),
    channels=st.sampled_from([*_CHANNELS]),
    pixels=st.sampled_from([*_PIXELS]),
    size=st.sampled_from([1, 255, -255, 1e20, 1e31, 1e-20, 1e-28]) | st.floats(-25, 25).map(lambda power: 10**power),
)
@example(512, "equal", "constant", 1e20)
@example(64, "two steps", "constant", 255)
@example(64, "zero", "constant", 1)
@example(512, "random", "random", 1e-28)
def test_nothing_overflows(span, inputs, channels, pixels, size):
    filters = torch.tensor(np.resize([make(inputs) for make in _CHANNELS.values()], (64, inputs))).float()
    layer = Convolution(filters[..., None, None].expand(-1, -1, 3, 3), torch.zeros(64), padding=int(bool(span)))
    one = (size * _PIXELS[pixels]()[..., None] * _CHANNELS[channels](inputs)).astype(np.float32)
    [result], expected = kernel_for(layer, ISA.formats["auto"], span)(Maps.join([one]), ALONE), directly(layer, one)
    np.testing.assert_allclose(result, expected, atol=0.01 * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("numbers", FORMATS)
@pytest.mark.parametrize("span", [8, None], ids=["winograd", "sparse"])
@given(y=st.integers(0, 13), x=st.integers(0, 13), channel=st.integers(0, 63), pool=st.booleans())
def test_a_nan_comes_out_as_one_and_stays_in_its_own_map(numbers, span, y, x, channel, pool):
    layer = convolution(64, 64, 3, padding=int(bool(span)), relu=True, pool=pool and bool(span))
    _, spoilt, _ = source = random_maps([(14, 14)] * 3, 64)
    spoilt[y, x, channel] = np.nan
    before, result, after = kernel_for(layer, numbers, span)(source, ALONE)
    assert np.isnan(result).all(axis=-1).any()
    assert np.isfinite([before, after]).all()


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("size", [(7, 7), (30, 41)])
def test_a_team_of_any_size_covers_every_output(threads, size):
    numbers, team = ISA.formats["auto"], Team(None, threads)
    check(convolution(64, 192, 3, padding=1, pool=True), [size], numbers, team, span=8)
    check(convolution(64, 576, 7, padding=0), [size], numbers, team)


@pytest.mark.parametrize("ceil", [False, True])
def test_pooling_and_lrn_equal_torchs_at_every_ragged_size(ceil):
    source = Maps.empty(np.array(list(product(range(2, 7), repeat=2))), 64)
    source.rows[:] = 100 * torch.randn(source.rows.shape, generator=torch.Generator().manual_seed(0))
    poolings = torch.nn.MaxPool2d(2, ceil_mode=ceil), torch.nn.AvgPool2d(2, ceil_mode=ceil), L2Pooling()
    for layer in (*poolings, LocalResponseNorm()):
        expected = [layer(torch.from_numpy(one).permute(2, 0, 1)[None])[0].permute(1, 2, 0) for one in source]
        results = pack.kernel_for(layer, ISA.fp32, None, (torch.ones(64),) * 2)(source, Team(None, 3))
        for result, one in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, one, rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(not ISA.int16, reason="has no instructions of its own")
def test_the_kernels_compile_to_the_instructions_meant(monkeypatch):
    """Nothing is run, so any x86 processor can do this for any other."""
    calls, convolve, rows = [], winograd._convolve, np.empty((1, 64), np.float32)
    monkeypatch.setattr(winograd, "_convolve", lambda *arguments: calls.append((convolve, arguments)))
    filters = np.empty(filters_shape(64, 64, 64, ISA.int16), np.int16)  # packing them would run a kernel
    skipping = kernel_for(convolution(64, 64, 3, padding=0), ISA.int16)
    tiled = winograd.Winograd(filters, 8, 6, rows[0], relu=True, pool=False)
    tiled.convolve(rows, np.empty((1, 2, 6), np.int64), rows, slice(1), slice(0, 1))
    steps = np.empty(1, np.int64), np.empty((1, 2), np.int32), np.empty((1, 1, 2), np.int16)
    group, width = ISA.int16.sparse_tile
    calls.append((sparse._convolve, (steps, constant(group), constant(width // LANES), skipping.weights, rows[None])))
    for kernel, arguments in calls:
        uncached = numba.njit(tuple(map(numba.typeof, arguments)))(kernel.py_func)
        [code] = uncached.inspect_asm().values()
        assert ("vpdpwssd" in code, "vpmaddwd" in code) == (ISA.int16.vnni, not ISA.int16.vnni)
        assert ("zmm" in code) == ("avx512bw" in ISA.needs)
