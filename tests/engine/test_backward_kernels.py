"""The kernels of training beside torch in fp64, at ragged sizes and between guard bytes.

Rounding may tip a ReLU or a pooling window either way. So the masks are checked first, and the reference uses them.
"""

from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.engine.test_kernels import FORMATS
from vggzoo.engine.cpu import linear
from vggzoo.engine.cpu.batch_norm import BatchNorm
from vggzoo.engine.cpu.convolution import BatchConvolution
from vggzoo.engine.cpu.memory import Arena
from vggzoo.parallel import ALONE, Team, workers

TOLERANCE = {"fp32": 2e-5, "int16": 3e-3}  # of the norm
ENDINGS = [(False, False), (True, False), (True, True)]


@pytest.fixture
def normal(guards):
    random = np.random.default_rng(0)

    def draw(*shape):
        array = guards(shape, np.float32)
        array[:] = random.normal(size=shape)
        return array

    return draw


def exact(array):
    return torch.from_numpy(array).double().requires_grad_()


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (torch.from_numpy(actual) - expected).norm() <= tolerance * expected.norm()


def unpacked(masks):
    return torch.from_numpy(np.unpackbits(masks.view(np.uint8), axis=3, bitorder="little"))


def through_masks(before, y, masks, relu, pool, tolerance):
    """What ReLU and pooling make of `before` by these masks. Both that and `y` must be what they make without."""
    masked, plain = (before * unpacked(masks)).movedim(3, 1), (before.relu() if relu else before).movedim(3, 1)
    if pool:
        masked, plain = 4 * functional.avg_pool2d(masked, 2), functional.max_pool2d(plain, 2)
    for output in (y, masked.detach().movedim(1, 3).numpy()):
        assert_near(output, plain.movedim(1, 3), tolerance)
    return masked.movedim(1, 3)


def check_convolution(normal, take, numbers, shape, outputs, side, relu, pool, team=ALONE):
    x, weight, bias = normal(*shape), normal(outputs, shape[3], side, side), normal(outputs)
    tolerance, layer = TOLERANCE[numbers.name], BatchConvolution(weight, relu, pool, numbers, team, take)
    y, masks = layer.forward(x, bias)
    inputs = [exact(one) for one in (x, weight, bias)]
    before = torch.conv2d(inputs[0].movedim(3, 1), *inputs[1:], padding=side // 2).movedim(1, 3)
    of_y = normal(*y.shape)
    of_x, of_weight, of_bias = torch.autograd.grad(
        through_masks(before, y, masks, relu, pool, tolerance), inputs, exact(of_y)
    )
    for mosaic in (False, True):
        assert_near(layer.input_gradient(of_y, masks, mosaic)[..., : shape[3]], of_x, tolerance)
    assert_near(layer.weight_gradient(x, of_y, masks, found := take(weight.shape, np.float32)), of_bias, 1e-5)
    assert_near(found, of_weight, tolerance)


@pytest.mark.parametrize("numbers", FORMATS)
@pytest.mark.parametrize(
    ("inputs", "side"), [(3, 3), (64, 3), (64, 1), (3, 5), (64, 5)], ids=["first", "usual", "1x1", "first-5x5", "5x5"]
)
def test_a_convolution_has_torchs_gradients_at_ragged_sizes(normal, guards, numbers, inputs, side):
    sizes = [(1, 2, 2), (2, 3, 13), (3, 7, 6), (5, 14, 14), (1, 19, 5)]
    for (relu, pool), size in product(ENDINGS, sizes):
        check_convolution(normal, guards, numbers, (*size, inputs), 64, side, relu, pool)


@pytest.mark.parametrize("numbers", FORMATS)
@pytest.mark.parametrize(("threads", "shape"), [(1, (9, 27, 28, 128)), (3, (9, 27, 28, 64)), (4, (1, 6, 6, 128))])
def test_gradients_add_up_over_chunks_panels_and_threads(normal, guards, numbers, threads, shape):
    with workers(threads) as pool:
        check_convolution(normal, guards, numbers, shape, 192, 3, True, True, Team(pool, threads))


@pytest.mark.parametrize("numbers", FORMATS)
def test_no_scale_of_the_gradient_matters_and_a_nan_stays(normal, guards, numbers):
    x, layer = normal(2, 9, 9, 64), BatchConvolution(normal(64, 64, 3, 3), True, False, numbers, ALONE, guards)
    of_y, masks = normal(2, 9, 9, 64), layer.forward(x, normal(64))[1]

    def gradients(scale):
        layer.weight_gradient(x, scaled := of_y * np.float32(scale), masks, found := np.empty_like(layer.weight))
        return found / scale, layer.input_gradient(scaled, masks, mosaic=True) / scale

    for scale in (1e-20, 1e20):
        for actual, expected in zip(gradients(scale), gradients(1), strict=True):
            assert_near(actual, exact(expected), TOLERANCE[numbers.name])
    of_y[0, 4, 4] = np.nan
    assert all(np.isnan(one).any() for one in gradients(1))


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("of_batch", [False, True])
@pytest.mark.parametrize(("relu", "pool"), ENDINGS)
def test_batch_norm_has_torchs_gradients_even_beside_a_large_mean(normal, guards, relu, pool, of_batch, rounded):
    x, weight, bias = normal(3, 6, 10, 128), normal(128), normal(128)
    x += 300
    layer, inputs = BatchNorm(weight, bias, 1e-5, relu, pool, ALONE, guards), [exact(one) for one in (x, weight, bias)]
    mean, variance = layer.moments(x)
    np.testing.assert_allclose(variance, x.var(axis=(0, 1, 2), dtype=np.float64), rtol=1e-5)
    y, masks, standard = layer.forward(x, mean, variance, rounded)
    moments = (None, None) if of_batch else map(torch.from_numpy, (mean, variance))
    before = functional.batch_norm(inputs[0].movedim(3, 1), *moments, *inputs[1:], training=of_batch).movedim(1, 3)
    of_y = normal(*y.shape)
    expected = torch.autograd.grad(through_masks(before, y, masks, relu, pool, 1e-4), inputs, exact(of_y))
    for actual, true in zip(layer.backward(of_y, masks, standard, variance, of_batch), expected, strict=True):
        assert_near(actual, true, 3e-3 if rounded else 1e-4)


@pytest.mark.parametrize(("pictures", "outputs"), [(1, 1), (3, 7), (33, 300)])
def test_the_fc_products_are_numpys(normal, guards, pictures, outputs):
    x, weight, of_y = normal(pictures, 768), normal(outputs, 768), normal(pictures, outputs).clip(-0.1) + 0.1
    with workers(2) as pool:
        team = Team(pool, 2)
        assert_near(linear.forward(x, weight, team, guards), exact(x) @ exact(weight).T, 1e-5)
        for left, right in ((of_y, weight), (of_y.T, x)):
            assert_near(linear.sparse_product(left, right, team, guards), exact(left) @ exact(right), 1e-5)


def test_the_arena_gives_a_place_again_only_when_no_view_of_it_is_left():
    arena = Arena()
    both = [arena([1000], np.float32) for _ in range(2)]
    arena.grow()
    del both
    view = torch.from_numpy(arena([1000], np.float32)[10:])
    address = view.data_ptr() - 40
    assert arena([1000], np.float32).ctypes.data != address
    del view
    assert arena([1000], np.float32).ctypes.data == address
