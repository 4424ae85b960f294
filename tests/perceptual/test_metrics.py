"""LPIPS and DISTS against their authors' packages, on real weights and photos."""

import io
from functools import cache, partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images
from torchvision.transforms.functional import gaussian_blur

import vggzoo
from tests.perceptual.references import authors_dists, authors_lpips
from tests.plain import cosine
from vggzoo.engine.torch_backend import TorchBackend
from vggzoo.perceptual.on_torch import OnTorch

AUTHORS = {
    "LPIPS": lambda x, y: authors_lpips()(x, y, normalize=True).flatten(),
    "DISTS": lambda x, y: authors_dists()(x, y, require_grad=True).flatten(),
}
BOUNDS = {"auto": (2e-4, 0.995), "fp32": (1e-5, 0.9999)}
METRICS = pytest.mark.parametrize("name", AUTHORS)
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def ours():
    """Packing takes a second and some hundreds of megabytes, so the module's tests share each."""
    return cache(lambda name, precision="auto": getattr(vggzoo, name)(input_range=(0, 1), precision=precision))


def as_batch(picture):
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None].contiguous() / 255


def distorted(photo):
    """The photo blurred, compressed and noisy, and three copies of it."""
    photo.save(compressed := io.BytesIO(), "JPEG", quality=15)
    clean = as_batch(photo)
    noisy = (clean + 0.05 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    blurred = as_batch(photo.filter(ImageFilter.GaussianBlur(2)))
    return torch.cat([blurred, as_batch(Image.open(compressed)), noisy]), clean.repeat(3, 1, 1, 1)


def sample(index, size):
    return distorted(Image.fromarray(load_sample_images().images[index]).resize(size))


def with_gradient(metric, x, y):
    distances = metric(x := x.clone().requires_grad_(), y)
    return distances.detach().cpu(), torch.autograd.grad(distances.sum(), x)[0].cpu()


def assert_agrees(metric, x, y, expected, most_error, least_cosine):
    distances, gradients = with_gradient(metric, x, y)
    for values in (distances, metric(x, y).cpu()):
        torch.testing.assert_close(values, expected[0], atol=most_error, rtol=0)
    assert min(map(cosine, gradients, expected[1])) >= least_cosine
    assert gradients.norm().item() == pytest.approx(expected[1].norm().item(), rel=0.02)


@METRICS
@pytest.mark.parametrize(("index", "size"), [(0, (191, 137)), (1, (75, 53))])
def test_values_and_gradients_are_the_authors(ours, name, index, size):
    x, y = sample(index, size)
    expected = with_gradient(AUTHORS[name], x, y)
    for precision, bounds in BOUNDS.items():
        assert_agrees(ours(name, precision), x, y, expected, *bounds)


@METRICS
@pytest.mark.parametrize(("index", "size"), [(40, (173, 161)), (61, (99, 141)), (77, (61, 47))])
def test_they_are_on_other_photos_too(ours, real_data, name, index, size):
    file = sorted(real_data.glob("ilsvrc2012/**/*.JPEG"))[index]
    x, y = distorted(Image.open(file).convert("RGB").resize(size))
    expected = with_gradient(AUTHORS[name], x, y)
    for precision, bounds in BOUNDS.items():
        assert_agrees(ours(name, precision), x, y, expected, *bounds)


def test_lpips_is_on_a_smooth_sky_that_was_never_rounded_to_8_bits(ours):
    sky = as_batch(load_sample_images().images[0][:96, -96:])
    x = gaussian_blur(sky, 31, 5.0)
    assert_agrees(ours("LPIPS"), x, sky, with_gradient(AUTHORS["LPIPS"], x, sky), *BOUNDS["auto"])


@NO_GPU
@METRICS
@pytest.mark.parametrize("precision", BOUNDS)
def test_they_are_on_a_gpu(ours, name, precision):
    x, y = sample(0, (191, 137))
    assert_agrees(ours(name, precision), x.cuda(), y.cuda(), with_gradient(AUTHORS[name], x, y), *BOUNDS[precision])


def test_a_gpus_number_formats_are_fine_enough_for_lpips():
    """Forward in fp16 and back in bf16, here on the CPU."""
    metric, cpu, (x, y) = vggzoo.LPIPS(input_range=(0, 1)), torch.device("cpu"), sample(1, (67, 49))
    backend = metric._measure._backends[cpu] = OnTorch(metric._measure.plan, metric._measure.taps, cpu, "bf16")
    assert backend.trunk._fits_fp16()
    backend.trunk.net = TorchBackend(backend.trunk.plan, cpu, torch.float16)
    assert_agrees(metric, x, y, with_gradient(AUTHORS["LPIPS"], x, y), *BOUNDS["auto"])


def test_the_heat_map_is_that_of_lpips(ours, monkeypatch):
    x, y = sample(0, (75, 53))
    monkeypatch.setattr(authors_lpips(), "spatial", True)
    heat = ours("LPIPS", "fp32").heat_map
    torch.testing.assert_close(heat(x, y), authors_lpips()(x, y, normalize=True)[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(heat(x, y, (10, 14)).mean((1, 2)), ours("LPIPS")(x, y), atol=0, rtol=0.05)


def test_each_range_means_what_it_does_in_lpips():
    x, y = sample(1, (48, 40))
    expected, as_splatting_does = AUTHORS["LPIPS"](x, y), authors_lpips()(x, y).flatten()
    signed, bytewise = vggzoo.LPIPS(input_range=(-1, 1)), vggzoo.LPIPS(input_range=(0, 255))
    close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)
    close(signed(2 * x - 1, 2 * y - 1), expected)
    close(signed(x, y), as_splatting_does)
    close(bytewise((255 * x[:2]).round().byte(), (255 * y[:2]).round().byte()), expected[:2])


@METRICS
def test_black_flat_and_identical_pictures_have_finite_gradients(ours, name):
    x, black = sample(0, (40, 33))[1][:1], torch.zeros(1, 3, 33, 40)
    for same in (x, black, black + 1):
        distance, gradient = with_gradient(ours(name), same, same)
        assert distance == 0 and not gradient.any()
    for pair in [(black, x), (x, black), (black, black + 0.5)]:
        distance, gradient = with_gradient(ours(name), *pair)
        torch.testing.assert_close(distance, AUTHORS[name](*pair), atol=1e-3, rtol=0)
        assert gradient.isfinite().all() and gradient.any()


def authors_vgg_loss(x, y):
    """L1 at relu2_2 and relu4_3, on lpips's own trunk."""
    first, second = (authors_lpips().net(authors_lpips().scaling_layer(2 * one - 1)) for one in (x, y))
    return sum((first[at] - second[at]).abs().mean((1, 2, 3)) for at in (1, 3))


@pytest.mark.parametrize("name", [*AUTHORS, "PerceptualLoss"])
def test_fifty_steps_lower_it_as_they_lower_the_reference(ours, name):
    spoilt, target = sample(1, (48, 40))
    reference = AUTHORS.get(name, authors_vgg_loss)
    layers = {"relu2_2": 1, "relu4_3": 1}
    loss = ours(name) if name in AUTHORS else vggzoo.PerceptualLoss("vgg_d_repro", layers, input_range=(0, 1))

    def optimised(function):
        # Three pictures, and not Adam: a change of 1e-4 to one start moves the authors' own result by 5% or more.
        x = spoilt
        for _ in range(50):
            x = x - 0.002 * with_gradient(function, x, target)[1].sign()
        return reference(x, target).sum().item()

    start, expected = reference(spoilt, target).sum().item(), optimised(reference)
    assert expected < start / 2
    assert start - optimised(loss) == pytest.approx(start - expected, rel=0.03)
