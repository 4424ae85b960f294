import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from tests.data.pictures import RED_FOR_BLUE, SRGB, STORE, difference, exif, save, scene
from vggzoo.data.images import UnreadableImage, read_image, read_scaled, scaled_size
from vggzoo.errors import SettingError


def test_the_long_side_is_rounded():
    assert scaled_size((500, 375), 256) == (341, 256)
    assert scaled_size((333, 500), 384) == (384, 577)


@given(st.integers(1, 120), st.integers(1, 120), st.integers(1, 40), st.booleans())
@example(1, 1, 32, True)
@example(10, 10, 256, True)
@example(50, 1, 8, False)
@example(1, 51, 8, False)
def test_any_size_is_resized_as_torch_does_or_refused(width, height, side, draft):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    if max(width, height) > 50 * min(width, height):
        with pytest.raises(UnreadableImage, match="50:1"):
            read_scaled(pixels, [side], draft=draft)
        return
    (scaled,) = read_scaled(pixels, [side], draft=draft)
    assert scaled.dtype == np.uint8
    assert min(scaled.shape[:2]) == side
    assert abs(max(scaled.shape[:2]) - side * max(width, height) / min(width, height)) <= 0.5
    batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(batch, scaled.shape[:2], mode="bilinear", antialias=True)
    assert np.abs(scaled - expected[0].permute(1, 2, 0).numpy()).max() < 1.1


def test_the_interpolation_is_the_one_asked_for():
    expected = Image.fromarray(scene()).resize((24, 16), Image.Resampling.BICUBIC)
    assert difference(read_scaled(scene(), [16], "bicubic")[0], expected) == 0


@pytest.mark.parametrize(("sides", "interpolation"), [([0], "bilinear"), ([5000], "bilinear"), ([16], "cubic")])
def test_a_wrong_setting_is_not_blamed_on_the_picture(sides, interpolation):
    with pytest.raises(SettingError):
        read_scaled(scene(), sides, interpolation)


@pytest.mark.parametrize("orientation", STORE)
@pytest.mark.parametrize("side", [16, 32, 64])
def test_a_reduced_decode_lies_where_the_full_decode_does(tmp_path, orientation, side):
    """The sides are one more than a multiple of 8, and the waves are steep enough to show a shift of one pixel."""
    y, x = np.mgrid[:713, :905] * side / 713
    waves = np.uint8(127 + 120 * np.sin(np.dstack([x, y, x / 2 + y / 3])))
    tags = {"exif": exif(orientation), "icc_profile": RED_FOR_BLUE, "quality": 95, "subsampling": 0}
    path = save(tmp_path / "a.jpg", STORE[orientation](waves), **tags)
    (full,), (reduced,) = (read_scaled(path, [side], draft=draft) for draft in (False, True))
    assert 0 < difference(reduced, full) < 0.6


def test_a_short_side_does_not_depend_on_the_others(tmp_path):
    path = save(tmp_path / "a.jpg", scene(905, 713), exif=exif(6))
    sides = [64, 16, 200, 32, 16]
    for side, scaled in zip(sides, read_scaled(path, sides, draft=True), strict=True):
        assert difference(scaled, read_scaled(path, [side], draft=True)[0]) == 0


@pytest.mark.parametrize("draft", [False, True])
def test_a_photo_tagged_srgb_equals_an_untagged_one(tmp_path, draft):
    plain = save(tmp_path / "plain.jpg", scene(905, 713))
    tagged = save(tmp_path / "tagged.jpg", scene(905, 713), icc_profile=SRGB)
    assert difference(read_scaled(tagged, [32], draft=draft), read_scaled(plain, [32], draft=draft)) == 0


def page(ink, paper):
    image = Image.new("RGB", (1024, 768), paper)
    for top in range(0, 768, 24):
        ImageDraw.Draw(image).text((0, top), f"{top} boxes of mixed widths " * 2, ink, font_size=24, stroke_width=1)
    return image


@pytest.mark.parametrize(
    ("ink", "paper", "reduced"),
    [("black", "white", True), ("#903030", "#d0d0d0", True), ("red", "white", False), ("#777", "#888", False)],
)
def test_faint_and_vivid_print_are_decoded_in_full(tmp_path, ink, paper, reduced):
    path = save(tmp_path / "a.jpg", page(ink, paper), quality=92)
    for scaled, full in zip(read_scaled(path, [64, 32], draft=True), read_scaled(path, [64, 32]), strict=True):
        assert (difference(scaled, full) > 0) == reduced


def test_a_clear_sky_is_decoded_in_full_however_wide_its_range(tmp_path):
    path = save(tmp_path / "a.jpg", Image.linear_gradient("L").resize((1024, 768)))
    assert difference(read_scaled(path, [128], draft=True), read_scaled(path, [128])) == 0


def test_a_callers_jpeg_is_not_reduced(tmp_path):
    with Image.open(save(tmp_path / "a.jpg", scene(905, 713))) as mine:
        read_scaled(mine, [16], draft=True)
        assert mine.size == (905, 713)


def test_a_reduced_decode_of_a_phone_photo_keeps_its_descriptor(tmp_path, real_data, net_d):
    original = real_data / "odd-images/files/arrow.heic"
    heif = pytest.importorskip("pillow_heif").open_heif(original)
    stored = read_image(original, as_stored=True).transpose(Image.Transpose.ROTATE_90)
    path = save(tmp_path / "phone.jpg", stored, quality=92, exif=exif(6), icc_profile=heif.info["icc_profile"])
    pair = np.stack([read_scaled(path, [256], draft=draft)[0] for draft in (False, True)])
    mean, std = (torch.tensor(net_d.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        batch = ((torch.from_numpy(pair) / 255 - mean) / std).permute(0, 3, 1, 2)
        full, reduced = net_d.pre_logits(net_d.features(batch)).mean((2, 3))
    assert difference(*pair) > 0
    assert torch.cosine_similarity(full, reduced, dim=0) >= 0.9998
