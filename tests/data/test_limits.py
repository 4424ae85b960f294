import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.pictures import RED_FOR_BLUE, exif, jpeg_claiming, save, scene
from vggzoo.data.images import UnreadableImage, find_ranges, read_image, read_scaled

CAPPED = """
import resource, sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from vggzoo.data.images import UnreadableImage, read_scaled

def outcome(path):
    try:
        return read_scaled(path, [int(side)])[0].shape
    except UnreadableImage as error:
        return error.reason

megabytes, side, *paths = sys.argv[1:]
pillows_limit = Image.MAX_IMAGE_PIXELS
resource.setrlimit(resource.RLIMIT_DATA, (int(megabytes) << 20,) * 2)
print(*ThreadPoolExecutor(2).map(outcome, paths), sep="\\n")
assert Image.MAX_IMAGE_PIXELS == pillows_limit
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")


def capped(megabytes, side, *paths):
    """What two threads of a process with only so much memory make of the pictures. A warning is an error."""
    command = [sys.executable, "-W", "error", "-c", CAPPED, str(megabytes), str(side), *paths]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(command, env=environment, encoding="utf-8", timeout=300).splitlines()


@linux
def test_past_a_limit_a_picture_is_refused_before_it_is_decoded(tmp_path):
    sizes = {(16000, 15626): "250 megapixels", (65000, 1299): "50:1", (60000, 2000): "12 megapixels"}
    for size in sizes:
        (tmp_path / str(size)).write_bytes(jpeg_claiming(*size))
    reasons = capped(200, 768, *(tmp_path / str(size) for size in sizes))
    assert all(limit in reason for limit, reason in zip(sizes.values(), reasons, strict=True)), reasons


@linux
def test_a_scientific_tiff_past_a_limit_is_refused_before_it_is_decoded(tmp_path):
    claims = {
        "250 megapixels": {"ImageWidth": 16000, "ImageLength": 16000},
        "take 2.4 GB": {"ImageWidth": 10000, "ImageLength": 10000},
        "take 6.1 GB": {"TileWidth": 16000, "TileLength": 16000},
    }
    for name, tags in claims.items():
        tifffile.imwrite(tmp_path / name, scene() / 255, photometric="rgb", tile=(16, 16))
        with tifffile.TiffFile(tmp_path / name, mode="r+") as tiff:
            for tag, value in tags.items():
                tiff.pages[0].tags[tag].overwrite(value)
    reasons = capped(200, 256, *(tmp_path / name for name in claims))
    assert all(limit in reason for limit, reason in zip(claims, reasons, strict=True)), reasons


@linux
def test_two_huge_deep_pictures_need_the_memory_of_one(tmp_path):
    samples = np.broadcast_to(np.uint16(4000), (8100, 8100))
    tifffile.imwrite(tmp_path / "a.tif", samples, compression="zstd")
    assert capped(550, 256, tmp_path / "a.tif", tmp_path / "a.tif") == ["(256, 256, 3)"] * 2


@linux
def test_two_turned_100_megapixel_photos_need_the_memory_of_one(tmp_path):
    path = save(tmp_path / "a.jpg", Image.new("RGB", (11600, 8700), "teal"), exif=exif(6))
    assert capped(1000, 256, path, path) == ["(341, 256, 3)"] * 2
    assert capped(200, 256, path) == ["there is not enough memory to decode it"]


@linux
def test_a_panorama_and_an_icon_work_at_the_papers_largest_scale(tmp_path):
    panorama = save(tmp_path / "a.jpg", scene(16000, 800), icc_profile=RED_FOR_BLUE)
    icon = save(tmp_path / "b.png", scene(10, 10))
    assert capped(400, 768, panorama, icon) == ["(768, 15360, 3)", "(768, 768, 3)"]


def test_a_scan_past_pillows_own_limit_is_read_and_that_limit_stays(tmp_path, monkeypatch):
    path = save(tmp_path / "a.tif", Image.new("1", (9000, 8000), 1), compression="group4")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30_000_000)
    assert np.min(read_scaled(path, [8])) == 255
    assert Image.MAX_IMAGE_PIXELS == 30_000_000


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(UnreadableImage, match="not a file"):
        read_image(tmp_path / "a.jpg")
    os.mkfifo(tmp_path / "a.tif")
    assert find_ranges([tmp_path / "a.tif"]) == {}
