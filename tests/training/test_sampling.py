from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from vggzoo.distributed import Ranks
from vggzoo.training.loader import Sampler
from vggzoo.training.recipe import Stage

JITTER = Stage("s", short_side=(256, 512), batch=10)


def drawn(pictures, colours, steps, stage=JITTER, seed=0, size=1, micro_batch=100):
    """What all ranks ask for, as (path, side, place, flip, shift) rows."""
    samplers = [Sampler(stage, pictures, colours, seed, Ranks(rank, size), micro_batch) for rank in range(size)]
    requests = [r for step in steps for sampler in samplers for r in sampler.training(range(step, step + 1))]
    columns = [(r.samples, r.short_sides, r.places.tolist(), r.flips, r.shifts.round(9).tolist()) for r in requests]
    return [(sample.path, *rest) for column in columns for sample, *rest in zip(*column, strict=True)]


def test_scales_places_and_flips_are_uniform_and_independent(pictures, colours):
    _, sides, places, flips, _ = map(np.array, zip(*drawn(pictures, colours, range(600)), strict=True))
    assert (sides.min(), sides.max()) == (256, 512)
    assert stats.chisquare(np.bincount(sides - 256)).pvalue > 0.001
    assert all(stats.kstest(axis, "uniform").pvalue > 0.001 for axis in places.T)
    assert flips.mean() == pytest.approx(0.5, abs=0.02)
    np.testing.assert_allclose(np.corrcoef([sides, *places.T, flips]), np.eye(4), atol=0.05)


def test_colour_shifts_follow_the_principal_components_as_alexnets_do(pictures, colours):
    images = [Image.open(pictures.root / sample.path).resize((100, 100), Image.NEAREST) for sample in pictures.train]
    pixels = np.reshape(images, (-1, 3)) / 255
    np.testing.assert_allclose(colours.mean, pixels.mean(0), atol=0.003)
    values, vectors = np.linalg.eigh(np.cov(pixels.T))
    shifts = np.array([row[-1] for row in drawn(pictures, colours, range(600))])
    alphas = shifts / 255 @ vectors / values
    np.testing.assert_allclose(np.cov(alphas.T), 0.1**2 * np.eye(3), atol=0.001)
    np.testing.assert_allclose(alphas.mean(0), 0, atol=0.005)


def test_each_epoch_shows_every_picture_once_in_a_new_order(pictures, colours):
    paths = [row[0] for row in drawn(pictures, colours, range(4))]
    assert sorted(paths[:18]) == sorted(paths[18:36]) == sorted(sample.path for sample in pictures.train)
    assert paths[:18] != paths[18:36]


def test_a_step_depends_on_the_seed_and_not_on_the_ranks_or_the_steps_before(pictures, colours):
    whole = drawn(pictures, colours, range(5))
    assert drawn(pictures, colours, range(3, 5), size=3, micro_batch=2) == whole[30:]
    assert drawn(pictures, colours, range(5), seed=1) != whole


def test_mixups_pairs_are_the_same_however_the_batch_is_cut(pictures, colours):
    def pairs(size, micro_batch):
        stage = replace(JITTER, mixup=0.2)
        samplers = [Sampler(stage, pictures, colours, 0, Ranks(rank, size), micro_batch) for rank in range(size)]
        pieces = [request.samples for sampler in samplers for request in sampler.training(range(1))]
        return {pair for piece in pieces for pair in zip(piece, piece[::-1], strict=True)}

    assert pairs(1, 10) == pairs(2, 3)
    assert len(pairs(1, 10)) == 10


@pytest.mark.parametrize("size", [1, 2, 4, 10])
def test_the_ranks_validate_each_picture_once(pictures, colours, size):
    samplers = [Sampler(JITTER, pictures, colours, 0, Ranks(rank, size), 2) for rank in range(size)]
    requests = [request for sampler in samplers for request in sampler.validation(pictures.val)]
    seen = [sample.path for request in requests for sample in request.samples]
    assert sorted(seen) == sorted(sample.path for sample in pictures.val)
