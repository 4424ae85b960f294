import pytest
import torch
from torch.nn.functional import cross_entropy

from vggzoo.training.learner import Classification
from vggzoo.training.loader import Batch
from vggzoo.training.recipe import Stage

OUTPUTS, LABELS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 2])


def batch(*readable):
    return Batch(None, None, None, LABELS, torch.tensor(readable, dtype=torch.bool), {}, [], [], None)


def test_mixup_blends_the_smoothed_losses_of_a_picture_and_its_partner(pictures):
    objective = Classification(Stage("s", mixup=0.2, label_smoothing=0.1), pictures)
    own, other = (cross_entropy(OUTPUTS, y, reduction="sum", label_smoothing=0.1) for y in (LABELS, LABELS.flip(0)))
    assert objective.loss(OUTPUTS, batch(1, 1, 1, 1), 0.7).item() == pytest.approx(0.7 * own + 0.3 * other)


def test_an_unreadable_picture_teaches_nothing(pictures):
    loss = Classification(Stage("s"), pictures).loss(OUTPUTS, batch(0, 1, 1, 1), 1.0)
    assert loss.item() == pytest.approx(cross_entropy(OUTPUTS[1:], LABELS[1:], reduction="sum").item())
