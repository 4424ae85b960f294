import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from tests.localisation import runs
from vggzoo.boxes import clipped, decode, encode, in_pixels, mirrored, overlap
from vggzoo.localisation.localiser import Found, Guess, merge
from vggzoo.localisation.run import ANSWER, Mark, drawn, errors


def scattered(count, seed):
    random = np.random.default_rng(seed)
    starts = random.uniform(0, 60, (count, 2))
    return np.hstack([starts, starts + random.uniform(30, 90, (count, 2))])


def test_overlap_is_torchvisions():
    one, other = scattered(30, 0), scattered(30, 1) + 20
    np.testing.assert_allclose(overlap(one.T, other.T), box_iou(*map(torch.from_numpy, (one, other))).diag())


def test_outputs_are_centre_and_size():
    corners = np.array([[0, 56, 224, 112], [-100, 0, 500, 1]])
    assert encode(corners)[0].tolist() == [0, -0.5, 2, -1]
    np.testing.assert_allclose(decode(encode(corners)), corners, atol=1e-9)


def test_a_mirrored_box_covers_the_mirrored_pixels():
    mask = np.zeros((3, 10), bool)
    mask[1:, :4] = True
    x0, y0, x1, y1 = mirrored(np.array([0, 1, 4, 3]), 10)
    assert mask[:, ::-1][y0:y1, x0:x1].sum() == mask.sum() == (x1 - x0) * (y1 - y0)


@pytest.mark.parametrize(
    ("box", "pixels"),
    [((-5, -5, 99, 99), [0, 0, 39, 29]), ((50, 50, 60, 60), [39, 29, 39, 29]), ((-9, 1.6, -2, 4.4), [0, 2, 0, 3])],
)
def test_printed_boxes_name_pixels_that_exist(box, pixels):
    assert in_pixels(clipped(np.array(box), (40, 30))) == pixels


@pytest.mark.parametrize("seed", range(12))
def test_merging_equals_the_plain_greedy_loop(seed):
    given = scattered(1 + 4 * seed, seed)
    weights = np.random.default_rng(seed).random(len(given))
    expected = runs.merged(given.tolist(), weights)
    ours = sorted(np.column_stack(merge(given, weights)).tolist())
    np.testing.assert_allclose(ours, sorted([*box, weight] for box, weight in expected))
    assert seed < 3 or 1 < len(ours) < len(given)


def test_a_guess_needs_the_class_and_more_than_half_of_any_true_box():
    def wrong(*guesses):
        found = Found((100, 100), [Guess(label, 1.0, np.array(box)) for label, box in guesses], {})
        return errors([(found, {"cat": [(0, 0, 10, 10), (50, 50, 90, 90)]})], {})["metrics"]["localisation_error"]

    assert wrong(("cat", (0, 0, 10, 20))) and wrong(("dog", (0, 0, 10, 10)), ("cat", (20, 20, 30, 30)))
    assert not wrong(("cat", (0, 0, 10, 19))) and not wrong(("dog", (0, 0, 9, 9)), ("cat", (50, 50, 90, 80)))


def test_a_drawn_box_lies_on_its_outermost_pixels():
    image = drawn(np.zeros((30, 40, 3), np.uint8), [Mark((25, 0, 40, 7), ANSWER)])
    assert image.size == (40, 30) and image.getbbox() == (25, 0, 40, 7) and image.getpixel((30, 3)) == (0, 0, 0)
