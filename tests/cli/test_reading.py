"""A data set is read in one way, and its classifier predicts in that same way."""

import json

import numpy as np
import pytest

import vggzoo
from tests import plain
from tests.data.pictures import exif, save
from tests.evaluation import plainly
from tests.pictures import results


def write_greys(root, white, dtype=np.uint16, suffix="png"):
    """Bright pictures, and dim ones that alone would pass for bright ones of two bits fewer."""
    files = []
    for seed in range(8):
        name, grey = ("bright", "dim")[seed // 4], plain.noise(40, 50, seed)[..., 0] // (1 + 3 * (seed // 4))
        grey[:2, :2] = 255 // (1 + 3 * (seed // 4))
        files.append(save(root / name / f"{seed}.{suffix}", (grey * (white / 255)).round().astype(dtype)))
    return files


@pytest.fixture
def extractor(narrow_model):
    return vggzoo.Extractor(narrow_model, scales=(64,))


@pytest.fixture
def eight_bit(tmp_path, extractor):
    """The descriptors of those pictures in ordinary files."""
    return extractor.transform(write_greys(tmp_path / "8-bit", 255, np.uint8))


@pytest.fixture
def best_labels(vggzoo_cli, out):
    def predict(*arguments):
        outcome = vggzoo_cli("predict", *arguments, "--run", out, "--json")
        return [json.loads(line)["labels"][0] for line in outcome.out.splitlines()]

    return predict


@pytest.mark.parametrize("samples", [(4095,), (1023,), (4095, np.float32, "tif")], ids=["12 bits", "10 bits", "float"])
def test_a_data_set_has_one_range_which_its_classifier_keeps(extract, tmp_path, out, eight_bit, best_labels, samples):
    files = write_greys(tmp_path / "deep", *samples)
    extract(tmp_path / "deep", "--svm")
    np.testing.assert_allclose(np.load(out / "features.npy"), eight_bit, atol=2e-3)
    assert list(results(out)["weights"][0]["decoding"]["ranges"].values()) == [[0, samples[0]]]
    assert best_labels(*files[4:]) == ["dim"] * 4
    np.testing.assert_allclose(vggzoo.load_classifier(out)[0].transform(files[4:]), eight_bit[4:], atol=2e-3)


def test_an_extractor_keeps_the_range_that_it_was_fitted_on_or_given(tmp_path, extractor, eight_bit):
    files = write_greys(tmp_path / "deep", 4095)
    np.testing.assert_allclose(extractor.transform(files), eight_bit, atol=2e-3)
    assert np.abs(extractor.transform(files[4:]) - eight_bit[4:]).max() > 0.02
    np.testing.assert_allclose(extractor.fit(files).transform(files[4:]), eight_bit[4:], atol=2e-3)
    extractor.set_params(pixel_range=(0, 4095)).fit(files[4:])
    np.testing.assert_allclose(extractor.transform(files[4:]), eight_bit[4:], atol=2e-3)


def test_a_given_range_outranks_the_one_found_and_the_one_kept(extract, tmp_path, out, eight_bit, best_labels):
    files = write_greys(tmp_path / "deep", 3000)
    extract(tmp_path / "deep")
    assert np.abs(np.load(out / "features.npy") - eight_bit).max() > 0.005
    extract(tmp_path / "deep", "--svm", "--pixel-range", "0,3000")
    np.testing.assert_allclose(np.load(out / "features.npy"), eight_bit, atol=2e-3)
    np.testing.assert_allclose(vggzoo.load_classifier(out)[0].transform(files[4:]), eight_bit[4:], atol=2e-3)
    assert best_labels(*files[4:]) == ["dim"] * 4
    assert best_labels(*files[:4]) == ["bright"] * 4
    assert best_labels(*files[:4], "--pixel-range", "0,12000") == ["dim"] * 4


@pytest.mark.parametrize("text", ["4095", "dark,light", "9,1", "0,inf"])
def test_a_mistaken_range_gets_an_example(extract, photos, out, text):
    assert "such as 0,4095" in extract(photos, "--pixel-range", text, status=2).err
    assert not out.exists()


def test_evaluate_reads_all_its_pictures_in_one_range(vggzoo_cli, tmp_path, out):
    def probabilities(data, *flags):
        net = ["--model", tmp_path / "model", "--scales", 64, "--precision", "fp32"]
        assert vggzoo_cli("evaluate", data, *net, "--out", out / data.name, *flags).status == 0
        return np.load(out / data.name / results(out / data.name)["views"][0]["file"])

    plainly.saved(tmp_path / "model", ("bright", "dim"))
    for white, dtype in [(255, np.uint8), (4095, np.uint16), (3000, np.uint16)]:
        write_greys(tmp_path / str(white), white, dtype)
    expected = probabilities(tmp_path / "255")
    np.testing.assert_allclose(probabilities(tmp_path / "4095"), expected, atol=1e-5)
    np.testing.assert_allclose(probabilities(tmp_path / "3000", "--pixel-range", "0,3000"), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["IMG_{number}", "{synset}_{number}"], ids=["a user's names", "ILSVRC's names"])
def test_turned_photos_under_synsets_are_predicted_as_they_were_learnt(extract, tmp_path, out, best_labels, name):
    random, files = np.random.default_rng(0), []
    for number in range(12):
        synset, stripes = (
            f"n0000000{number // 6}",
            random.integers(0, 255, (16, 1), np.uint8).repeat(4, 0).repeat(64, 1),
        )
        file = tmp_path / "data" / synset / f"{name.format(synset=synset, number=number)}.jpg"
        files.append(save(file, stripes.T if number // 6 else stripes, exif=exif(6)))
    extract(tmp_path / "data", "--svm")
    labels = [file.parent.name for file in files]
    assert best_labels(*files) == labels
    assert vggzoo.load_classifier(out).predict(files).tolist() == labels
    assert results(out)["weights"][0]["decoding"]["as_stored"] == ("synset" in name)
