import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.pictures import SRGB, STORE, add_chunk, difference, exif, save, scene
from vggzoo.data.images import UnreadableImage, find_ranges, fixed_ranges, read_image, read_scaled
from vggzoo.errors import SettingError

SCENE = scene()
GREY = SCENE[..., 1]
FORMATS = "png", "tif", "jp2", "pnm"
both_colours = pytest.mark.parametrize("pixels", [GREY, SCENE], ids=["grey", "colour"])


def deep(pixels, white, dtype=np.uint16):
    samples = pixels * (white / 255)
    return (samples if np.dtype(dtype).kind == "f" else samples.round()).astype(dtype)


def write(path, samples, bits=16, **options):
    if path.suffix == ".tif":
        tifffile.imwrite(path, samples, photometric="rgb" if samples.ndim == 3 else None, **options)
    elif path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))
    elif path.suffix == ".jp2":
        path.write_bytes(imagecodecs.jpeg2k_encode(samples, bitspersample=bits, reversible=True, **options))
    else:
        header = f"P{samples.ndim + 3} {samples.shape[1]} {len(samples)} {2**bits - 1}\n"
        path.write_bytes(header.encode() + samples.astype(">u2").tobytes())
    return path


def in_set(*paths):
    ranges = json.loads(json.dumps(find_ranges(paths)))
    assert find_ranges(paths[::-1]) == {kind: tuple(ends) for kind, ends in ranges.items()}
    return [read_image(path, ranges=ranges) for path in paths]


@both_colours
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_a_16_bit_file_look_like_the_original(tmp_path, suffix, bits, pixels):
    path = write(tmp_path / f"a.{suffix}", deep(pixels, 2**bits - 1))
    assert difference(read_image(path), read_image(pixels)) == 0
    assert find_ranges([path]) == {"uint16": (0, 2**bits - 1)}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_dark_picture_stays_dark_in_its_set_and_one_bright_one_is_not_clipped(tmp_path, suffix):
    dark, bright = (write(tmp_path / f"{n}.{suffix}", deep(SCENE // n, 4095)) for n in (5, 1))
    ranges = find_ranges([dark] * 150 + [bright] + [dark] * 150)
    assert ranges == {"uint16": (0, 4095)}
    assert difference(read_scaled(dark, [16], ranges=ranges), read_scaled(SCENE // 5, [16])) == 0


def test_each_kind_of_sample_has_its_range(tmp_path):
    kinds = {"u2": 65535, "f4": 1, "f8": 1, "i2": 4095, "u1": 255}
    paths = [write(tmp_path / f"{dtype}.tif", deep(SCENE, white, dtype)) for dtype, white in kinds.items()]
    assert find_ranges(paths) == {"uint16": (0, 65535), "float": (0, 1), "int": (0, 4095)}
    assert [difference(image, SCENE) for image in in_set(*paths)] == [0] * len(kinds)


def test_floats_from_0_to_1_are_not_black_beside_larger_ones(tmp_path):
    unit, levels, twice = (write(tmp_path / f"{white}.tif", deep(SCENE, white, "f4")) for white in (1, 255, 2))
    assert [difference(image, SCENE) for image in in_set(unit, levels)] == [0, 0]
    assert difference(in_set(unit, twice)[0], SCENE / 2) <= 0.5


@both_colours
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_the_full_range_gives_what_pillow_and_plain_division_give(tmp_path, suffix, pixels):
    samples = np.random.default_rng(0).integers(0, 4096, pixels.shape, np.uint16)
    path = write(tmp_path / f"a.{suffix}", samples)
    with Image.open(path) as image:
        expected = image if pixels is SCENE else read_image(np.uint8((samples / 257).round()))
        assert difference(read_image(path, ranges={"uint16": [0, 65535]}), expected) == 0


@pytest.mark.parametrize("top", [1, 255, 4095, 65535])
def test_floats_just_below_and_above_a_usual_white_look_alike(tmp_path, top):
    pixels = np.pad(GREY, 2, constant_values=255)
    paths = [write(tmp_path / f"{by}.tif", deep(pixels, top * by, "f4")) for by in (4090 / 4095, 4100 / 4095)]
    for image in (*in_set(*paths), *map(read_image, paths)):
        assert difference(image, read_image(pixels)) == 0


@pytest.mark.parametrize(
    ("dtype", "white", "odd", "place"),
    [
        *[("f4", 1, fill, np.s_[:9]) for fill in (-9999, -3.4e38, 3.4e38, np.nan, np.inf, 9.96921e36)],
        ("f8", 1, -1.7e308, np.s_[:9]),
        ("u2", 4095, 65535, np.s_[:9]),
        ("i2", 4095, -32768, np.s_[:9]),
        ("u2", 4095, 50000, np.s_[7, 7]),
        ("u2", 4095, 9000, np.s_[:, 7]),
        ("f4", 1, -500, np.s_[7, 7]),
        ("f4", 1, 1.3, np.s_[7, 7]),
        ("f4", 1, -0.03, np.s_[:9]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_fill_values_hot_pixels_and_overshoot_leave_the_rest_alone(tmp_path, dtype, white, odd, place):
    samples, expected = deep(GREY, white, dtype), GREY.copy()
    samples[place], expected[place] = odd, 255 * (odd > 0)
    assert difference(in_set(write(tmp_path / "a.tif", samples))[0], read_image(expected)) == 0


def test_a_declared_no_data_value_and_an_empty_tile_do_not_count(tmp_path):
    samples = deep(GREY, 1, "f4")
    samples[:9] = -123.4
    tags = {"extratags": [(42113, "s", 0, "-123.4")]}
    paths = write(tmp_path / "a.tif", samples, **tags), write(tmp_path / "b.tif", samples * np.nan)
    assert find_ranges(paths) == {"float": (0, 1)}


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        ("i2", -1024, 3071, (-1100, 3100)),  # CT
        ("f4", -1, 1, (-1, 1)),
        ("f4", 281.5, 309.2, (281, 310)),  # kelvin
        ("u2", 29050, 31020, (29000, 31100)),
        ("f4", 0.0001, 0.00234, (0, 0.0024)),
        ("f4", 0, 4400, (0, 4400)),
        ("u2", 100, 4096, (0, 4095)),
        ("u4", 0, 10**6, (0, 10**6)),
        ("f4", -5, -5, (-5, 0)),
    ],
)
def test_samples_that_fill_no_usual_range_get_their_own(tmp_path, dtype, low, high, expected):
    samples = np.linspace(low, high, 8).repeat(4) * np.ones((20, 1))
    path = write(tmp_path / "a.tif", samples.astype(dtype))
    assert list(find_ranges([path]).values()) == [expected]
    assert np.abs(np.array(read_image(path))[..., 0] - np.interp(samples, expected, (0, 255))).max() < 0.6


@both_colours
@pytest.mark.parametrize("suffix", ["jp2", "pnm"])
def test_a_file_that_states_its_range_is_believed(tmp_path, suffix, pixels):
    path = write(tmp_path / f"a.{suffix}", deep(pixels // 5, 4095), bits=12)
    assert find_ranges([path]) == {}
    assert difference(read_image(path, ranges={"uint16": (0, 65535)}), read_image(pixels // 5)) == 0
    assert difference(read_image(path, ranges=fixed_ranges(0, 819)), read_image(pixels // 5 * 5)) == 0


def test_a_packed_12_bit_tiff_is_believed(tmp_path):
    pairs = deep(GREY // 5, 4095).reshape(32, -1, 2)
    first, second = pairs[..., 0], pairs[..., 1]
    path = write(
        tmp_path / "a.tif", np.dstack([first >> 4, first << 4 | second >> 8, second]).astype("u1").reshape(32, -1)
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(12)
        tiff.pages[0].tags["ImageWidth"].overwrite(48)
    assert difference(in_set(path)[0], read_image(GREY // 5)) == 0


def test_plain_text_pnm(tmp_path):
    (tmp_path / "a.ppm").write_text("P3 48 32 65535\n# note 1\n" + " ".join(map(str, deep(SCENE, 4095).ravel())))
    assert difference(read_image(tmp_path / "a.ppm"), SCENE) == 0


def test_a_dark_16_bit_photo_is_not_brightened(tmp_path):
    dark = SCENE // 5
    paths = (
        write(tmp_path / "widened.png", deep(dark, 65535)),
        write(tmp_path / "profile.tif", deep(dark, 65535) + 1, iccprofile=SRGB),
        add_chunk(write(tmp_path / "sbit.png", deep(dark, 4095) * 16), b"sBIT", b"\x0c" * 3),
    )
    assert all(difference(read_image(path), dark) < 0.1 for path in paths)


def test_significant_bits_that_were_not_widened(tmp_path):
    path = add_chunk(write(tmp_path / "a.png", deep(SCENE, 4095)), b"sBIT", b"\x0c" * 3)
    assert difference(read_image(path), SCENE) == 0


@both_colours
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_deep_alpha_is_no_part_of_the_range(tmp_path, pixels, opaque):
    alpha = np.pad(scene(44, 28, seed=2)[..., 0], 2, constant_values=255)
    path = write(tmp_path / "a.png", np.dstack([deep(pixels, 4095), deep(alpha, opaque)]))
    assert difference(in_set(path)[0], read_image(np.dstack([read_image(pixels), alpha]))) == 0


def test_a_deep_colour_png_is_set_upright_and_keeps_its_clear_colour(tmp_path):
    pixels, expected = SCENE.copy(), SCENE.copy()
    pixels[:4], expected[:4] = 0, 255
    path = add_chunk(write(tmp_path / "a.png", deep(STORE[6](pixels), 4095)), b"eXIf", exif(6).tobytes()[6:])
    assert difference(read_image(add_chunk(path, b"tRNS", bytes(6))), expected) == 0


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"bigtiff": True}])
@both_colours
def test_deep_and_signed_tiffs_are_found_in_any_layout(tmp_path, pixels, options):
    samples = deep(pixels, 4095), np.int8(pixels - np.int16(128)), pixels
    paths = [write(tmp_path / f"{one.dtype}.tif", one, **options) for one in samples]
    assert list(find_ranges(paths)) == ["int", "uint16"]


def test_white_in_16_bit_colour_jpeg_2000_stays_white(tmp_path):
    pixels = np.pad(SCENE, [(2, 2), (2, 2), (0, 0)], constant_values=255)
    assert difference(read_image(write(tmp_path / "a.jp2", deep(pixels, 65535))), pixels) == 0


def test_images_in_memory_count():
    dark, bright = (Image.fromarray(deep(GREY // n, 4095)) for n in (5, 1))
    ranges = find_ranges([dark, SCENE, Image.fromarray(SCENE), bright])
    assert difference(read_image(dark, ranges=ranges), read_image(GREY // 5)) == 0


def test_8_bit_and_unreadable_pictures_have_no_range(tmp_path, monkeypatch):
    paths = [save(tmp_path / f"a.{suffix}", SCENE) for suffix in ("png", "tif", "ppm", "jp2")]
    cut = write(tmp_path / "cut.png", deep(GREY, 4095))
    cut.write_bytes(cut.read_bytes()[:99])
    assert find_ranges([*paths, cut, tmp_path, tmp_path / "missing.tif", SCENE / 255, None]) == {}
    assert all(difference(read_image(path, ranges=fixed_ranges(0, 9)), SCENE) == 0 for path in paths)
    monkeypatch.delattr("vggzoo.data.decoding.open_regular")
    assert find_ranges([tmp_path / "a.JPG"]) == {}


@both_colours
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_truncated_deep_file_is_unreadable(tmp_path, suffix, pixels):
    path = write(tmp_path / f"a.{suffix}", deep(pixels, 4095))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableImage, match="damaged"):
        read_image(path)


@pytest.mark.parametrize("ends", [(5, 5), (9, 0), (0, np.inf), (np.nan, 1)])
def test_a_fixed_range_must_rise(ends):
    with pytest.raises(SettingError, match="black below white"):
        fixed_ranges(*ends)


@pytest.mark.parametrize("odd", ["a bright spot", "bright all over", "widened from 8 bits"])
def test_one_odd_file_does_not_darken_the_rest(tmp_path, odd):
    spotted = deep(GREY, 4095)
    spotted[:3, :3] = 60000
    first = write(
        tmp_path / "odd.tif",
        {"a bright spot": spotted, "bright all over": deep(GREY, 65500)}.get(odd, deep(GREY, 65535)),
    )
    paths = [first, *(write(tmp_path / f"{number}.tif", deep(GREY, 4095)) for number in range(11))]
    for image in in_set(*paths):
        assert np.abs(np.asarray(image)[3:, :, 0] - GREY[3:].astype(int)).max() <= 1


def test_many_bright_files_set_the_range(tmp_path):
    paths = [write(tmp_path / f"{at}.tif", deep(GREY, 4095 if at > 2 else 60000)) for at in range(12)]
    assert find_ranges(paths) == {"uint16": (0, 65535)}
