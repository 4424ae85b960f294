"""The two sides of a pair are read by the same rules."""

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from tests.plain import noise
from vggzoo.data.pair_reading import Incomparable, PairReading, Trait
from vggzoo.errors import DataError

PIXELS = noise(40, 48)
UNIT = np.float32(PIXELS / 255)
ALPHA = np.pad(np.full((20, 28, 1), 255, np.uint8), ((10, 10), (10, 10), (0, 0)))


@pytest.fixture
def read(tmp_path):
    def write(name, samples):
        if not isinstance(samples, np.ndarray):
            return samples
        if samples.dtype == np.uint8:
            Image.fromarray(samples).save(tmp_path / name, "PNG")
        else:
            tifffile.imwrite(tmp_path / name, samples, photometric="rgb")
        return tmp_path / name

    def difference_and_traits(a, b, pixel_range=None):
        files = write("a", a), write("b", b)
        x, y, traits = PairReading.of([files], pixel_range).pair(files)
        return np.abs(np.asarray(x, int) - np.asarray(y)).max(), traits

    return difference_and_traits


def test_deep_samples_take_a_conventional_range(read):
    for deep in UNIT, 2 * UNIT - 1, 255 * UNIT, PIXELS.astype(np.int32):
        assert read(deep, PIXELS) == (0, 0)
    assert read(PIXELS // 5 * np.uint16(257) + 1, PIXELS // 5) == (0, 0)


def test_a_small_object_on_black_shows_its_range(read):
    sparse = np.pad(PIXELS[:3, :3], ((20, 20), (20, 20), (0, 0)))
    assert read(np.float32(sparse), sparse) == (0, 0)


def test_floats_of_two_ranges_on_one_side_are_refused(tmp_path):
    files = [tmp_path / f"{number}.tif" for number in range(3)]
    for file, white in zip(files, (1, 1, 255), strict=True):
        tifffile.imwrite(file, white * UNIT, photometric="rgb")
    with pytest.raises(DataError, match="--pixel-range"):
        PairReading.of([(file, file) for file in files], None)


def test_overshoot_is_clipped_and_does_not_widen_the_range(read):
    spotted = UNIT.copy()
    spotted[:3, :3] = 50
    for deep in spotted, 1.4 * UNIT - 0.2:
        assert read(np.uint8((255 * deep.clip(0, 1)).round()), deep) == (0, Trait.B_CLIPPED)


@pytest.mark.parametrize(("samples", "white"), [(PIXELS * np.uint16(16), 4080), (1000 * UNIT, 1000)])
def test_samples_that_fit_no_convention_need_a_range(read, samples, white):
    with pytest.raises(DataError, match="--pixel-range"):
        read(samples, samples)
    assert read(samples, PIXELS, (0, white)) == (0, 0)


def test_both_sides_get_one_ground(read):
    for colours in PIXELS, PIXELS // 16 + 240:
        clear = np.dstack([colours, ALPHA])
        assert read(clear, np.where(ALPHA, colours, 255)) == (0, Trait.OVER_WHITE)
        assert read(np.where(ALPHA, colours, 0), clear) == (0, Trait.OVER_BLACK)
    darker, paler = (np.dstack([np.full_like(PIXELS, level), ALPHA]) for level in (214, 216))
    assert read(darker, paler) == (2, Trait.BOTH_TRANSPARENT)


def test_a_profile_on_one_side_is_noted(read, tmp_path):
    tags, wide = PngImagePlugin.PngInfo(), tmp_path / "wide.png"
    tags.add(b"cICP", bytes([12, 13, 0, 1]))
    Image.fromarray(PIXELS).save(wide, pnginfo=tags)
    assert read(wide, PIXELS)[1] == Trait.PROFILES_DIFFER and read(wide, wide) == (0, 0)


def test_nan_and_further_frames_have_no_distance(read, tmp_path):
    with pytest.raises(Incomparable, match=r"A .* NaN"):
        read(np.where(ALPHA, UNIT, np.nan), PIXELS)
    several = [tmp_path / f"several.{suffix}" for suffix in ("tif", "gif", "png", "webp")]
    for file in several:
        Image.fromarray(PIXELS).save(file, save_all=True, append_images=[Image.fromarray(~PIXELS)])
    for frames in *several, np.stack([UNIT, UNIT]):
        with pytest.raises(Incomparable, match=r"B .* several frames"):
            read(PIXELS, frames)


@pytest.mark.parametrize("samples", [PIXELS, UNIT])
def test_a_thumbnail_is_no_further_frame(read, tmp_path, samples):
    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as file:
        file.write(samples, photometric="rgb")
        file.write(samples[::2, ::2], photometric="rgb", subfiletype=1)
    assert read(tmp_path / "pyramid.tif", PIXELS) == (0, 0)


def test_two_white_drawings_are_not_lost_on_white(tmp_path):
    files = tmp_path / "a.png", tmp_path / "b.png"
    for left, file in zip((5, 20), files, strict=True):
        drawing = Image.new("RGBA", (40, 40), (255, 255, 255, 0))
        drawing.paste((255, 255, 255, 255), (left, 5, left + 10, 30))
        drawing.save(file)
    a, b, _ = PairReading.of([files], None).pair(files)
    assert (a.getpixel((8, 10)), b.getpixel((8, 10))) == ((255, 255, 255), (0, 0, 0))
