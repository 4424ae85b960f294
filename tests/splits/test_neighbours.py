"""The search for neighbours, against scikit-learn's exact one."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.neighbors import NearestNeighbors

from vggzoo.splits.copies import nearest, shortened


def exact(rows, count):
    distances, found = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(rows.astype(float)).kneighbors()
    return found, distances**2


def squared_distances(rows, found):
    return np.square(rows[:, None] - rows[found]).sum(axis=2)


@pytest.mark.parametrize("count", [12, 700, 4096])
def test_up_to_4096_rows_the_search_is_exact(count):
    rows = np.random.default_rng(0).normal(100, 1, (count, 24)).astype(np.float32)
    (found, distances), (true, true_distances) = nearest(rows, 10), exact(rows, 10)
    np.testing.assert_allclose(distances, true_distances, rtol=1e-4)
    np.testing.assert_allclose(squared_distances(rows, found), true_distances, rtol=1e-4)
    assert (found == true).mean() > 0.999  # the rest are ties


def test_among_more_rows_it_finds_every_copy_and_nearly_every_neighbour(clusters):
    rows, _ = clusters([100] * 100, 32, noise=1)
    rows[5000:5200] = rows[:200] + np.random.default_rng(1).normal(0, 0.005, (200, 32))
    (found, distances), (true, _) = nearest(rows, 10), exact(rows, 10)
    assert found[:200, 0].tolist() == list(range(5000, 5200))
    assert found[5000:5200, 0].tolist() == list(range(200))
    assert (found[:, :, None] == true[:, None]).any(axis=1).mean() > 0.95
    np.testing.assert_allclose(distances, squared_distances(rows, found), atol=1e-5)
    assert (np.diff(np.sort(np.c_[found, np.arange(len(rows))])) > 0).all()  # none twice, and never the row itself


def test_thousands_of_equal_rows_find_one_another():
    rows = np.random.default_rng(0).normal(size=(6000, 8)).astype(np.float32)
    rows[:5000] = 10
    found, distances = nearest(rows, 3)
    assert (found[:5000] < 5000).all()
    assert distances[:5000].max() < 1e-3


def test_shortened_rows_keep_the_proportions_of_their_distances(clusters):
    rows, _ = clusters([20] * 3, 4096)
    ratios = pdist(shortened(rows)) / pdist(rows)
    assert shortened(rows).shape == (60, 512)
    assert ratios.std() < 0.04 * ratios.mean()
