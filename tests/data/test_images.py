import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageFilter

from tests.data.pictures import (
    RED_FOR_BLUE,
    SRGB,
    STORE,
    add_chunk,
    check_damaged_copies,
    difference,
    exif,
    save,
    scene,
)
from vggzoo.data.images import UnreadableImage, read_image, upright_size
from vggzoo.errors import DataError

SCENE = scene()
GREY = SCENE[..., 1]
GREY_SEEN = np.dstack([GREY] * 3)
KINDS = {
    "JPEG": {"quality": 98, "subsampling": 0},
    "PNG": {},
    "TIFF": {},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 98, "subsampling": "4:4:4"},
    "HEIF": {"quality": 98, "chroma": 444},
    "GIF": {},
    "BMP": {},
    "PPM": {},
    "JPEG2000": {},
}
TOLERANCE = {"JPEG": 1.5, "MPO": 1.5, "AVIF": 1.5, "HEIF": 1.5, "GIF": 6}


def saved_as(kind, folder, pixels=SCENE, **options):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif")
    return save(folder / "picture", pixels, kind, **KINDS.get(kind, KINDS["JPEG"]) | options)


def test_public_odd_files_look_as_imagemagick_renders_them(real_data):
    files = sorted((real_data / "odd-images/files").iterdir())
    assert files
    for file in files:
        image = read_image(file)
        with Image.open(real_data / f"odd-images/expected/{file.name}.png") as expected:
            assert image.width / image.height == pytest.approx(expected.width / expected.height, rel=0.01)
            assert difference(image.resize(expected.size, Image.Resampling.LANCZOS), expected.convert("RGB")) < 1.5, (
                file
            )
        assert upright_size(file) == image.size


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_read_whatever_its_extension(tmp_path, kind):
    image = read_image(saved_as(kind, tmp_path).rename(tmp_path / "wrong.GIF"))
    assert image.mode == "RGB"
    assert difference(image, SCENE) <= TOLERANCE.get(kind, 0)


@pytest.mark.parametrize(
    ("mode", "options", "expected"), [("RGB", {"progressive": True}, SCENE), ("CMYK", {}, SCENE), ("L", {}, GREY_SEEN)]
)
def test_progressive_cmyk_and_grey_jpegs(tmp_path, mode, options, expected):
    image = Image.fromarray(expected).convert(mode)
    assert difference(read_image(saved_as("JPEG", tmp_path, image, **options)), expected) < 1.5


@pytest.mark.parametrize("kind", ["MPO", "PNG", "TIFF", "WEBP", "GIF", "AVIF"])
def test_the_first_frame_is_used(tmp_path, kind):
    path = saved_as(kind, tmp_path, save_all=True, append_images=[Image.fromarray(scene(seed=1))])
    assert difference(read_image(path), SCENE) <= TOLERANCE.get(kind, 0)


@pytest.mark.parametrize("orientation", STORE)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_turned_picture_is_set_upright(tmp_path, kind, orientation):
    path = saved_as(kind, tmp_path, STORE[orientation](SCENE), exif=exif(orientation).tobytes())
    assert difference(read_image(path), SCENE) <= TOLERANCE.get(kind, 0)
    assert upright_size(path) == (48, 32)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_colour_profile_is_applied(tmp_path, kind):
    path = saved_as(kind, tmp_path, SCENE[..., ::-1], icc_profile=RED_FOR_BLUE)
    assert difference(read_image(path), SCENE) <= TOLERANCE.get(kind, 0.1)


@pytest.mark.parametrize(("pixels", "profile"), [(SCENE, SRGB), (SCENE, SRGB[:200]), (GREY, RED_FOR_BLUE)], ids="abc")
def test_a_profile_that_is_srgb_or_damaged_or_for_another_mode_changes_nothing(tmp_path, pixels, profile):
    assert difference(read_image(saved_as("PNG", tmp_path, pixels, icc_profile=profile)), read_image(pixels)) == 0


def test_as_stored_ignores_rotation_and_profile(tmp_path):
    path = saved_as("PNG", tmp_path, exif=exif(6), icc_profile=RED_FOR_BLUE)
    assert difference(read_image(path, as_stored=True), SCENE) == 0


@pytest.mark.parametrize("tags", [exif(0).tobytes(), exif(9).tobytes(), b"Exif\0\0not a TIFF header"], ids="abc")
def test_meaningless_exif_data_is_ignored(tmp_path, tags):
    assert difference(read_image(saved_as("JPEG", tmp_path, exif=tags)), SCENE) < 1.5


@pytest.mark.parametrize(("kind", "pixels"), [("PNG", SCENE), ("PNG", GREY), ("TIFF", SCENE), ("WEBP", SCENE)])
def test_transparency_lies_over_white(tmp_path, kind, pixels):
    alpha = scene(seed=2)[..., :1]
    expected = np.atleast_3d(pixels) * (alpha / 255) + (255 - alpha) + np.zeros(3)
    assert np.abs(read_image(saved_as(kind, tmp_path, np.dstack([pixels, alpha]))) - expected).max() < 1


@pytest.mark.parametrize(
    ("kind", "mode", "clear"),
    [("GIF", "P", 0), ("PNG", "P", 0), ("PNG", "L", 0), ("PNG", "RGB", (0, 0, 0)), ("PNG", "I;16", 0)],
)
def test_a_transparent_colour_becomes_white(tmp_path, kind, mode, clear):
    path = saved_as(kind, tmp_path, Image.new(mode, (4, 4)), transparency=clear)
    assert np.min(read_image(path)) == 255


def icon(fill, outline=None):
    image = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(image).ellipse((8, 12, 50, 56), fill, outline)
    return image


def laid_over(ground, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA")).convert("RGB")


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("GIF", "P"), ("WEBP", "RGBA"), ("TIFF", "RGBA")]
)
@pytest.mark.parametrize(("fill", "ground"), [("white", "black"), ("#e4e4e4", "black"), ("#999", "white")])
def test_a_light_icon_lies_over_black(tmp_path, kind, mode, fill, ground):
    image = icon(fill).convert(mode)
    if mode == "P":
        image = icon(fill).convert("RGB").quantize(2)
        image.info["transparency"] = image.getpixel((0, 0))
    for source in (saved_as(kind, tmp_path, image), image, np.array(icon(fill))):
        assert difference(read_image(source), laid_over(ground, icon(fill))) == 0


@pytest.mark.parametrize(
    ("image", "ground"),
    [
        (icon("white").filter(ImageFilter.GaussianBlur(1)), "black"),  # its edge is grey
        (icon("#ffffff60"), "black"),
        (icon("white", "black"), "white"),
        (icon("yellow"), "white"),
        (icon("#00000020"), "white"),
    ],
)
def test_the_ground_is_black_only_where_white_would_hide_the_drawing(image, ground):
    assert np.abs(np.array(read_image(image), int) - laid_over(ground, image)).max() <= 1


def encoded(pixels, primaries, transfer):
    """sRGB as signals from 0 to 1, by the matrices and curves that ITU-R BT.2087 and BT.2100 and CSS print."""
    from_srgb = {
        9: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
        12: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
    }
    light = np.where(pixels > 10, ((pixels / 255 + 0.055) / 1.055) ** 2.4, pixels / 3294.6)
    light = light @ np.transpose(from_srgb[primaries])
    if transfer == 16:
        power = (light * 203 / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == 18:
        light = light * 0.203 * (light * 0.203 @ [[0.2627], [0.6780], [0.0593]]) ** (-1 / 6)
        upper = 0.17883277 * np.log(np.maximum(12 * light, 1) - 0.28466892) + 0.55991073
        return np.where(light > 1 / 12, upper, np.sqrt(3 * light))
    return np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(("primaries", "transfer"), [(12, 13), (9, 16), (9, 18)], ids=["P3", "PQ", "HLG"])
def test_colour_tags_are_applied(tmp_path, kind, primaries, transfer):
    pixels, path = SCENE.clip(20, 225), tmp_path / "picture"  # HDR's highlights are compressed above that
    signal = encoded(pixels, primaries, transfer)
    levels = np.uint8((signal * 255).round())
    if kind == "PNG":
        path.write_bytes(imagecodecs.png_encode(np.uint16((signal * 65535).round())))
        add_chunk(path, b"cICP", bytes([primaries, transfer, 0, 1]))
    elif kind == "AVIF":
        samples = np.uint16((signal * 1023).round())
        path.write_bytes(
            imagecodecs.avif_encode(samples, 100, bitspersample=10, primaries=primaries, transfer=transfer)
        )
    else:
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 0}
        saved_as(kind, tmp_path, levels, quality=-1, **tags)
    assert difference(read_image(path), pixels) < (2 if transfer == 16 else 1.5)  # rounding PQ to 8 bits costs 1.4
    assert difference(read_image(path, as_stored=True), levels) < 0.5
    assert difference(levels, pixels) > 3


@pytest.mark.parametrize(
    ("kind", "samples"),
    [
        ("PNG", GREY.astype("<u2") * 257),
        ("TIFF", GREY.astype("<u2") * 257),
        ("TIFF", (GREY.astype("<u2") * 257).astype(">u2")),
        ("TIFF", GREY.astype("i4") * 257),
        ("TIFF", GREY.astype("f4") / 255),
        ("TIFF", GREY.astype("f4")),
    ],
)
def test_deep_samples_are_scaled(tmp_path, kind, samples):
    assert difference(read_image(saved_as(kind, tmp_path, samples)), GREY_SEEN) == 0


def test_a_deep_scan_in_which_zero_is_white(tmp_path):
    path = saved_as("TIFF", tmp_path, (255 - GREY).astype("<u2") * 257, tiffinfo={262: 0})
    assert difference(read_image(path), GREY_SEEN) == 0


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([-1000, 0, 4000, np.nan, np.inf], [0, 51, 255, 0, 255]), ([np.nan, np.nan], [0, 0]), ([0, 0], [0, 0])],
)
def test_floats_in_no_usual_range_span_black_to_white(samples, expected):
    assert np.array(read_image(Image.fromarray(np.float32([samples]))))[0, :, 0].tolist() == expected


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow_becomes_rgb(mode):
    image = read_image(Image.new(mode, (3, 2)))
    assert (image.mode, image.size) == ("RGB", (3, 2))


def test_a_callers_image_is_read_like_its_file_and_left_unchanged(tmp_path):
    stored = STORE[6](SCENE[..., ::-1])
    path = saved_as("PNG", tmp_path, stored, exif=exif(6), icc_profile=RED_FOR_BLUE)
    with Image.open(path) as mine, ThreadPoolExecutor(4) as threads:
        assert all(difference(image, read_image(path)) == 0 for image in threads.map(read_image, [mine] * 8))
        assert difference(mine, stored) == 0
        assert (mine.getexif()[0x0112], mine.info["icc_profile"]) == (6, RED_FOR_BLUE)


def test_drawing_on_the_result_leaves_the_callers_image_alone():
    mine = Image.fromarray(SCENE)
    read_image(mine).paste("red", (0, 0, 9, 9))
    assert difference(mine, SCENE) == 0


def test_reading_a_result_again_changes_nothing(tmp_path):
    once = read_image(saved_as("JPEG", tmp_path, exif=exif(6), icc_profile=RED_FOR_BLUE))
    assert difference(read_image(once), once) == 0


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (SCENE[:, ::-1], SCENE[:, ::-1]),
        (GREY, GREY_SEEN),
        (GREY[..., None], GREY_SEEN),
        (np.dstack([SCENE, 0 * GREY]), np.full_like(SCENE, 255)),
    ],
)
def test_arrays_are_grey_rgb_or_rgba(array, expected):
    assert difference(read_image(array), expected) == 0


@pytest.mark.parametrize(
    "array", [SCENE / 255, SCENE.astype(int), SCENE.transpose(2, 0, 1), SCENE[None], SCENE[:0], SCENE.ravel()]
)
def test_an_ambiguous_array_is_refused_with_what_is_expected(array):
    with pytest.raises(DataError, match=r"must be uint8.*height, width"):
        read_image(array)


def test_another_type_is_refused():
    with pytest.raises(DataError, match="not list"):
        read_image([[0]])


@pytest.mark.parametrize("host_pads", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_unreadable(tmp_path, monkeypatch, kind, host_pads):
    path = saved_as(kind, tmp_path, scene(160, 120))
    whole = read_image(path)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", host_pads)
    assert difference(read_image(path), whole) == 0
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableImage, match="damaged"):
        read_image(path)
    assert host_pads == ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jpg", None, "no such file"),
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<html>404</html>", "not a picture"),
        ("a.svg", b"<svg/>", "SVG is not supported"),
        ("a.CR3", b"\0\0\0\x18ftypcrx ", "camera RAW"),
    ],
)
def test_the_error_names_the_file_and_the_reason_apart(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableImage) as raised:
        read_image(tmp_path / name)
    error = pickle.loads(pickle.dumps(raised.value))  # as it would come back from a loader's process
    assert reason in error.reason
    assert name not in error.reason
    assert str(error) == f"Cannot read {tmp_path / name}: {error.reason}."


def test_a_raw_files_thumbnail_is_not_taken_for_the_photo(tmp_path):
    with pytest.raises(UnreadableImage, match="camera RAW"):
        read_image(save(tmp_path / "a.NEF", SCENE, "TIFF"))


def test_without_the_heif_plugin_only_heif_is_unreadable(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(UnreadableImage, match="pip install pillow_heif"):
        read_image(tmp_path / "a.heic")
    assert difference(read_image(saved_as("PNG", tmp_path)), SCENE) == 0


def test_ordinary_pictures_need_neither_the_heif_plugin_nor_the_scientific_libraries(tmp_path):
    paths = [saved_as(kind, tmp_path / kind) for kind in KINDS if kind not in ("HEIF", "TIFF")]
    program = """
import sys
sys.modules.update(pillow_heif=None, tifffile=None, imagecodecs=None)
from vggzoo.data.images import find_ranges, read_image
print(find_ranges(sys.argv[1:]), {read_image(path).size for path in sys.argv[1:]})
"""
    assert subprocess.check_output([sys.executable, "-c", program, *paths], text=True).strip() == "{} {(48, 32)}"


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_gives_a_picture_or_our_error(tmp_path, kind):
    check_damaged_copies(saved_as(kind, tmp_path))
