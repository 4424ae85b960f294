import pickle

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageColor, ImageDraw
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from tests import plain
from vggzoo import Extractor
from vggzoo.data.images import UnreadableImage, read_image
from vggzoo.errors import DataError, SettingError
from vggzoo.models.load import load_model
from vggzoo.weights.folder import save_folder

IMAGES = [Image.fromarray(plain.noise(*size)) for size in [(100, 150), (301, 233), (1, 1)]]


def test_real_descriptors_match_the_plain_net_at_each_precision(net_d, real_data):
    odd = ["Portrait_6.jpg", "RGBA_16__29x100.png", "capitol.tif", "basi3p02.png", "arrow.heic"]
    files = [real_data / "odd-images/files" / name for name in odd]
    files += sorted(real_data.glob("voc2007/VOC2007/JPEGImages/*"))[:3]
    boards = [((np.indices((256, 259)) // side).sum(axis=0) % 2 * 255).astype(np.uint8) for side in (1, 2, 4, 8)]
    page = Image.new("L", (300, 256), "white")
    ImageDraw.Draw(page).text((4, 4), "Very deep convolutional networks for large-scale image recognition\n" * 16)
    sources = [*files, np.asarray(read_image(files[-1])) // 16, page, *boards, np.zeros((256, 256), np.uint8)]
    expected = np.array([plain.descriptor(net_d, read_image(source)) for source in sources])
    for precision, bound in [("auto", 0.9999), ("fp32", 0.99999)]:
        rows = Extractor(device="cpu", precision=precision).transform(sources)
        assert (rows.dtype, rows.shape) == (np.float32, (len(sources), 4096))
        assert (rows * expected).sum(axis=1).min() >= bound


def test_the_hardest_pictures_known_stay_close_to_fp32():
    """In a large, fine checkerboard every tile is rounded alike, and the descriptor itself is small."""
    cases = [(4, "magenta", "lime"), (3, "white", "red"), (8, "black", "white")]
    cells = np.indices((768, 768))
    boards = [np.uint8([*map(ImageColor.getrgb, colours)])[(cells // side).sum(axis=0) % 2] for side, *colours in cases]
    default, exact = (Extractor(scales=[768], flip=False, device="cpu", precision=one) for one in ("auto", "fp32"))
    assert (default.transform(boards) * exact.transform(boards)).sum(axis=1).min() >= 0.9999


@pytest.mark.parametrize(("combine", "flip"), [("stack", True), ("mean", False)])
def test_scales_and_nets_combine_as_in_appendix_b(narrow_model, combine, flip):
    model = load_model(narrow_model)
    rows = Extractor([narrow_model] * 2, scales=(224, 270), combine=combine, flip=flip, precision="fp32").transform(
        IMAGES
    )
    for image, row in zip(IMAGES, rows, strict=True):
        parts = [plain.descriptor(model, image, scale, flip) for scale in (224, 270)]
        one_net = np.concatenate(parts) if combine == "stack" else sum(parts)
        np.testing.assert_allclose(row, plain.unit(np.tile(one_net, 2)), atol=1e-5)


def test_paths_images_and_arrays_give_the_same_rows(narrow_model, tmp_path):
    IMAGES[0].save(path := tmp_path / "one.png")
    extractor = Extractor(narrow_model)
    rows = extractor.transform(iter([path, str(path), IMAGES[0], np.asarray(IMAGES[0])]))
    rows = [*rows, *extractor.transform(np.asarray(IMAGES[0])[None]), *extractor.transform(np.array([[path]]))]
    assert min(plain.cosine(row, rows[0]) for row in rows) > 0.9999
    assert extractor.transform([]).shape == (0, 64)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ("photo.jpg", DataError, "list of pictures"),
        (np.zeros((50, 50, 3), np.uint8), DataError, "one picture"),
        ([np.zeros((3, 50, 50), np.uint8)], DataError, "height"),
        ([np.full((50, 50, 3), 0.5)], DataError, "uint8"),
        (["missing.jpg"], UnreadableImage, "missing.jpg"),
    ],
)
def test_unclear_input_is_refused(narrow_model, given, error, words):
    with pytest.raises(error, match=words):
        Extractor(narrow_model).transform(given)


@pytest.mark.parametrize(
    "options",
    [
        {"scales": ()},
        {"scales": (256.5,)},
        {"scales": (0,)},
        {"combine": "sum"},
        {"layer": "relu9"},
        {"precision": "fp16"},
        {"device": "tpu"},
    ],
    ids=str,
)
def test_wrong_settings_are_refused(narrow_model, options):
    with pytest.raises(SettingError):
        Extractor(narrow_model, **options).transform(IMAGES)


def test_it_is_a_scikit_learn_transformer(narrow_model):
    images = [np.roll(plain.noise(40, 40, seed) // np.uint8([1, 4, 4]), seed % 2, axis=2) for seed in range(12)]
    labels = np.arange(12) % 2
    pipeline = make_pipeline(Extractor(narrow_model, scales=(64,)), LinearSVC(C=100, dual=False))
    search = GridSearchCV(pipeline, {"extractor__layer": ["relu2_2", "relu7"]}, cv=2, error_score="raise").fit(
        images, labels
    )
    assert search.best_score_ > 0.9
    stored = pickle.dumps(search.best_estimator_)
    assert len(stored) < 10_000  # settings, and no weights
    assert (pickle.loads(stored).predict(images) == labels).all()
    extractor = clone(pipeline[0]).fit()
    assert extractor.set_params(layer="pool1").transform(images).shape == (12, 8)


@pytest.fixture
def backbone(tmp_path):
    def save(name):
        torch.manual_seed(0)
        model = timm.create_model(name).eval().requires_grad_(False)
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.weight.fill_(1)
        save_folder(model, tmp_path, origin="random", licence="mit")
        return model

    return save


def test_a_resnet_gives_its_pooled_features_on_the_whole_picture(backbone, tmp_path):
    model = backbone("test_resnet")
    for image, row in zip(IMAGES, Extractor(tmp_path, scales=(96,)).transform(IMAGES), strict=True):
        size = plain.rescaled(image, 96).size
        x = plain.as_input(model, image.resize(size, Image.Resampling[model.pretrained_cfg["interpolation"].upper()]))
        expected = model.forward_head(model.forward_features(torch.cat([x, x.flip(3)])), pre_logits=True).mean(0)
        np.testing.assert_allclose(row, plain.unit(expected.numpy()), atol=1e-5)
    with pytest.raises(SettingError, match="VGG"):
        Extractor(tmp_path, layer="pool5").fit()


def test_a_vit_uses_its_own_transform_and_refuses_scales(backbone, tmp_path, narrow_model):
    model = backbone("test_vit")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model.reset_classifier(0)
    expected = torch.nn.functional.normalize(model(torch.stack([transform(image) for image in IMAGES])))
    np.testing.assert_allclose(Extractor(tmp_path, flip=False).transform(IMAGES), expected, atol=1e-4)
    with pytest.raises(SettingError, match="one size only"):
        Extractor(tmp_path, scales=(256,)).fit()
    assert Extractor([tmp_path, narrow_model], scales=(64, 96)).transform(IMAGES).shape[1] == expected.shape[1] + 2 * 64
