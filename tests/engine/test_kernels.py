"""The kernels compute addresses themselves, so each runs at every ragged size between guard bytes."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from vggzoo.engine.cpu import ops, pack, sparse, winograd
from vggzoo.engine.cpu.isa import BF16, FP32, PORTABLE, as_float32, this_processor
from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.pack import as_tensor, kernel_for
from vggzoo.engine.cpu.simd import LINE
from vggzoo.engine.plan import Convolution
from vggzoo.models.vgg import LocalResponseNorm
from vggzoo.parallel import ALONE, Team

GUARD, ISA = 4096, this_processor()
SHAPES = [(3, 3, 6), (3, 5, 6), (64, 1, 2), (64, 3, 6), (64, 5, 6)]  # input channels, filter side, tile span
NEEDS_BF16 = pytest.mark.skipif("bf16" not in ISA.formats, reason="needs bf16")
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=NEEDS_BF16)]


@pytest.fixture(autouse=True)
def guards(monkeypatch):
    """Every buffer starts full of NaN and lies between more of it: a stray read shows in the result, a write here."""
    margins = []

    def allocate(shape, dtype, scratch=None):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.full(size + 2 * GUARD + LINE, 0xFF, np.uint8)
        start = GUARD + -memory.ctypes.data % LINE
        margins.extend([memory[:start], memory[start + size :]])
        return memory[start : start + size].view(dtype).reshape(shape)

    for module in (ops, pack, sparse, winograd):
        monkeypatch.setattr(module, "allocate", allocate)
    yield
    assert margins
    assert all((margin == 0xFF).all() for margin in margins)


def check(layer, sizes, dtype, team=ALONE, ceil=False, given_fp32=False, zeros_below=0, span=None, isa=ISA):
    inputs, bf16 = layer.weight.shape[1], dtype == torch.bfloat16
    source = Maps.empty(np.array(sizes), inputs, np.uint16 if bf16 and inputs > 3 and not given_fp32 else np.float32)
    as_tensor(source.rows).copy_((torch.randn(source.rows.shape) - zeros_below).relu())
    kernel = kernel_for(layer, isa, BF16 if bf16 else FP32, span)
    kernel = replace(kernel, ceil=True) if ceil else kernel
    for given, result in zip(source, kernel(source, team), strict=True):
        x = as_tensor(given).double().permute(2, 0, 1)
        x = torch.conv2d(x, layer.weight.double(), layer.bias.double(), padding=layer.padding)
        x = x.relu() if layer.relu else x
        x = torch.max_pool2d(x, 2, ceil_mode=ceil) if layer.pool else x
        tolerance = 1e-4 if dtype == torch.float32 else 0.15
        np.testing.assert_allclose(as_float32(result), x.permute(1, 2, 0), atol=tolerance, rtol=0)


def convolution(inputs, outputs, side, **options):
    torch.manual_seed(0)
    return Convolution(torch.randn(outputs, inputs, side, side) / side / inputs**0.5, torch.randn(outputs), **options)


@pytest.mark.parametrize(
    ("dtype", "inputs", "side", "span"),
    [
        *((torch.float32, *shape) for shape in [*SHAPES, (64, 3, 8), (64, 5, 8)]),
        *(pytest.param(torch.bfloat16, *shape, marks=NEEDS_BF16) for shape in SHAPES),
    ],
)
@pytest.mark.parametrize(("relu", "pool"), [(False, None), (True, None), (True, "floor"), (False, "ceil")])
def test_winograd_equals_direct_convolution_at_every_ragged_size(dtype, span, inputs, side, relu, pool):
    layer = convolution(inputs, 128, side, padding=side // 2, relu=relu, pool=bool(pool))
    sizes = list(product(range(1 + (pool == "floor"), 15), repeat=2))
    for some in [sizes, *([size] for size in sizes[::7])]:
        check(layer, some, dtype, ceil=pool == "ceil", span=span)


@pytest.mark.parametrize("dtype", DTYPES)
def test_winograd_takes_any_number_of_tiles(dtype):
    layer = convolution(192, 64, 3, padding=1)
    for tiles in range(1, 80):
        check(layer, [(1, 1)] * tiles, dtype, span=6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs", "side"), [(64, 64, 7), (64, 320, 1), (1088, 576, 1), (576, 64, 2)])
def test_skipping_zeros_equals_direct_convolution(dtype, inputs, outputs, side):
    sizes = list(product(range(side, side + 3), repeat=2))
    layer = convolution(inputs, outputs, side, padding=0, relu=side == 7)
    for some, zeros_below in product([sizes, sizes[:1], sizes[1:2]], [-1.5, 0, 2, 9]):  # from few zeros to nothing else
        check(layer, some, dtype, given_fp32=side == 1, zeros_below=zeros_below)


@pytest.mark.parametrize("dtype", DTYPES)
def test_skipping_zeros_takes_more_positions_than_fit_the_cache(dtype):
    check(convolution(64, 192, 1, padding=0), [(40, 41), (1, 1)], dtype)


def test_the_tile_shapes_belong_to_the_instruction_set():
    other, sizes = replace(PORTABLE, product_tile=(4, 32), sparse_tile=(5, 32)), [(7, 9), (13, 8)]
    check(convolution(64, 96, 3, padding=1, relu=True, pool=True), sizes, torch.float32, span=6, isa=other)
    check(convolution(64, 80, 7, padding=0), sizes, torch.float32, isa=other)


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("size", [(7, 7), (30, 41)])
def test_a_team_of_any_size_covers_every_output(threads, size):
    check(convolution(64, 192, 3, padding=1, pool=True), [size], torch.float32, Team(None, threads), span=6)
    check(convolution(64, 576, 7, padding=0), [size], torch.float32, Team(None, threads))


@pytest.mark.parametrize("ceil", [False, True])
def test_pooling_and_lrn_equal_torchs_at_every_ragged_size(ceil):
    source = Maps.empty(np.array(list(product(range(2, 7), repeat=2))), 64, np.float32)
    as_tensor(source.rows).copy_(100 * torch.randn(source.rows.shape, generator=torch.Generator().manual_seed(0)))
    for layer in (torch.nn.MaxPool2d(2, ceil_mode=ceil), LocalResponseNorm()):
        expected = [layer(as_tensor(one).permute(2, 0, 1)[None])[0].permute(1, 2, 0) for one in source]
        for result, one in zip(kernel_for(layer, ISA, FP32)(source, Team(None, 3)), expected, strict=True):
            np.testing.assert_allclose(result, one, rtol=1e-5)
