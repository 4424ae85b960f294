import math

import pytest
import torch

from vggzoo.training.learner import Plateau, set_rate
from vggzoo.training.recipe import Stage


def rates(length, plateau=None, **settings):
    stage = Stage("s", learning_rate=1.0, **settings)
    optimiser = torch.optim.SGD([torch.zeros(1)], stage.learning_rate)
    return [set_rate(optimiser, stage, length, step, plateau or Plateau()) for step in range(length)]


def test_a_plateau_divides_the_rate_by_ten_and_the_last_one_ends_the_stage():
    stage, plateau = Stage("s", patience=2, drops=2, min_gain=0.01), Plateau()
    for step, error in enumerate([0.9, 0.8, 0.795, 0.81, 0.7, 0.7, 0.7, 0.7], 1):
        plateau.observe(stage, step, error)
    assert rates(9, plateau) == pytest.approx([1] * 4 + [0.1] * 3 + [0.01] * 2)
    assert not plateau.exhausted
    plateau.observe(stage, 9, 0.7)
    assert plateau.exhausted


def test_fixed_drops_come_at_shares_of_the_stage():
    assert rates(10, schedule="fixed", drop_at=(0.5, 0.8)) == pytest.approx([1] * 5 + [0.1] * 3 + [0.01] * 2)


def test_cosine_decay_follows_a_warm_up():
    found = rates(20, schedule="cosine", warmup=0.2)
    assert found[:4] == pytest.approx([0.2, 0.4, 0.6, 0.8])
    assert found[4:] == pytest.approx([(1 + math.cos(math.pi * step / 20)) / 2 for step in range(4, 20)])
