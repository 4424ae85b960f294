import numpy as np
import pytest
from PIL import Image

from tests import plain
from tests.data.pictures import STORE, exif, save
from tests.evaluation import plainly
from tests.localisation import runs
from vggzoo import Spec
from vggzoo.data.images import Reading
from vggzoo.errors import SettingError
from vggzoo.localisation import localiser
from vggzoo.localisation.localiser import Localiser
from vggzoo.models import factory

IMAGE = Image.fromarray(plain.noise(100, 163))


def window_boxes(regressor, pixels, top, left):
    """One window's box for each class, in the original's pixels."""
    across, down = IMAGE.width / pixels.shape[1], IMAGE.height / pixels.shape[0]
    for x, y, width, height in np.resize(regressor, (3, 4)) * 56 + 112:
        width, height = max(width, 1), max(height, 1)
        box = (left + x - width / 2) * across, (top + y - height / 2) * down
        box += (left + x + width / 2) * across, (top + y + height / 2) * down
        yield np.clip(box, 0, IMAGE.size * 2)


@pytest.mark.parametrize("per_class", [True, False])
def test_the_simple_protocol_is_the_regressor_on_the_central_crop(tmp_path, per_class):
    classifier, regressor = runs.made_up(tmp_path, per_class)
    [found] = Localiser([tmp_path], "single-crop", precision="fp32")([IMAGE])
    pixels = np.asarray(plain.rescaled(IMAGE, 256))  # 417 wide
    outputs = plainly.fc8_map(regressor, pixels[16:240, 96:320]).numpy()
    np.testing.assert_allclose(list(found.central.values()), list(window_boxes(outputs, pixels, 16, 96)), atol=0.01)
    probabilities = dict(zip(runs.CLASSES, plainly.single_crop(classifier, IMAGE, 256), strict=True))
    assert {label: score for label, score, _ in found.guesses} == pytest.approx(probabilities, abs=1e-4)
    assert all(np.array_equal(box, found.central[label]) for label, _, box in found.guesses)


def test_the_dense_protocol_merges_the_union_of_nets_and_scales_and_ranks_by_the_classifiers(tmp_path):
    pairs = [runs.made_up(tmp_path / "a"), runs.made_up(tmp_path / "b", per_class=False, seed=1)]
    [found] = Localiser([tmp_path / "a", tmp_path / "b"], "dense", [224, 256], precision="fp32")([IMAGE])

    boxes, beliefs, probabilities = [], [], []
    for classifier, regressor in pairs:
        for scale in (224, 256):
            pixels = np.asarray(plain.rescaled(IMAGE, scale))
            outputs, scores = (
                plainly.fc8_map(regressor, pixels).numpy(),
                plainly.fc8_map(classifier, pixels).softmax(-1),
            )
            for row, column in np.ndindex(outputs.shape[:2]):
                boxes.append(list(window_boxes(outputs[row, column], pixels, 32 * row, 32 * column)))
                beliefs.append(scores[row, column].numpy() / scores[..., 0].numel())
            probabilities.append(plainly.dense(classifier, IMAGE, scale))
    boxes, shares = np.array(boxes), np.array(beliefs) / np.sum(beliefs, axis=0) * np.mean(probabilities, axis=0)
    expected = [
        (score, label, box)
        for index, label in enumerate(runs.CLASSES)
        for box, score in runs.merged(boxes[:, index].tolist(), shares[:, index])
    ]
    assert 5 < len(expected) < boxes[..., 0].size
    for guess, (score, label, box) in zip(found.guesses, sorted(expected, reverse=True)[:5], strict=True):
        assert (guess.label, guess.score) == (label, pytest.approx(score, abs=1e-4))
        np.testing.assert_allclose(guess.box, box, atol=0.01)


def test_a_rotated_photo_gives_the_boxes_of_the_upright_one(tmp_path):
    runs.made_up(tmp_path)
    files = [save(tmp_path / f"{tag}.png", STORE[tag](np.asarray(IMAGE)).copy(), exif=exif(tag)) for tag in STORE]
    upright, *turned = Localiser([tmp_path], precision="fp32").rows(files)
    assert tuple(upright[:2]) == IMAGE.size
    np.testing.assert_allclose(turned, [upright] * 7, atol=1e-3)
    [stored] = Localiser([tmp_path], reading=Reading(as_stored=True))([tmp_path / "6.png"])
    assert stored.size == IMAGE.size[::-1]


@pytest.fixture
def with_blocks(monkeypatch):
    """Makes the narrow net A one with another number of blocks, as a plugin may define."""

    def change(count):
        spec = Spec("vgg_narrow_a", ((1,),) * count, widths=(16,) * count, hidden=64)
        monkeypatch.setattr(
            factory, "build", lambda _, *given, build=factory.build, **options: build(spec, *given, **options)
        )

    return change


def test_with_four_blocks_each_window_gets_the_box_of_its_own_crop(tmp_path, with_blocks, monkeypatch):
    with_blocks(4)  # of 1×1 filters, so that a window of the dense map sees nothing beyond its crop
    _, regressor = runs.made_up(tmp_path)
    given = []
    monkeypatch.setattr(localiser, "merge", lambda boxes, beliefs: given.append(boxes) or (boxes, beliefs))
    [_] = Localiser([tmp_path], "dense", [240], precision="fp32")([IMAGE])
    [found] = Localiser([tmp_path], "single-crop", [240], precision="fp32")([IMAGE])

    pixels = np.asarray(plain.rescaled(IMAGE, 240))  # 391 wide

    def of_crop(top, left):
        outputs = regressor(plain.as_input(regressor, pixels[top : top + 224, left : left + 224])).detach().numpy()
        return list(window_boxes(outputs, pixels, top, left))

    expected = np.array([of_crop(top, left) for top in (0, 16) for left in range(0, 161, 16)])
    assert any(boxes.shape == (22, 4) and np.allclose(boxes, expected[:, 0], atol=0.01) for boxes in given[:3])
    np.testing.assert_allclose(list(found.central.values()), of_crop(8, 84), atol=0.01)


def test_a_net_whose_window_exceeds_the_crop_is_refused_the_dense_protocol(tmp_path, with_blocks):
    with_blocks(6)
    runs.made_up(tmp_path)
    with pytest.raises(SettingError, match=r"sees 448 pixels.*single-crop"):
        Localiser([tmp_path])
    [found] = Localiser([tmp_path], "single-crop")([IMAGE])
    assert len(found.central) == 3
