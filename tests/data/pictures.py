"""Pictures, profiles and folders for the data layer's tests."""

import struct
import zlib
from io import BytesIO

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from vggzoo.data.images import UnreadableImage, read_image

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged, so that the right result is known: the channels reversed.
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")

# How a camera stores an upright array under each EXIF orientation.
STORE = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def scene(width=48, height=32, seed=0):
    """Smooth colours with no symmetry, which lossy formats keep well."""
    knots = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return np.array(Image.fromarray(knots).resize((width, height), Image.Resampling.BICUBIC))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def save(path, pixels, kind=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    if kind == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(image).save(path, **options)
    else:
        image.save(path, kind, **options)
    return path


def add_chunk(path, name, content):
    """To a PNG file, after its IHDR."""
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
    data = path.read_bytes()
    path.write_bytes(data[:33] + chunk + data[33:])
    return path


def difference(one, other):
    """The mean difference in levels."""
    one, other = np.asarray(one, float), np.asarray(other, float)
    assert one.shape == other.shape
    return np.abs(one - other).mean()


def check_damaged_copies(path):
    """With a few of its first bytes changed, the file gives a picture or our error."""
    sound = path.read_bytes()

    @given(st.dictionaries(st.integers(0, min(len(sound), 700) - 1), st.integers(0, 255), min_size=1, max_size=4))
    def check(damage):
        path.write_bytes(bytes(damage.get(place, byte) for place, byte in enumerate(sound)))
        try:
            assert read_image(path).mode == "RGB"
        except UnreadableImage as error:
            assert error.reason

    check()


def jpeg_claiming(width, height):
    """A small file whose header states another size."""
    Image.new("RGB", (16, 16)).save(file := BytesIO(), "JPEG")
    return file.getvalue().replace(b"\x08\x00\x10\x00\x10", struct.pack(">BHH", 8, height, width), 1)


def tree(root, *paths):
    """A 40×30 picture at each path."""
    Image.fromarray(scene(40, 30)).save(file := BytesIO(), "PNG")
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(file.getvalue())
    return root


def write_xml(path, size, *objects):
    """VOC's format. An object is its name, four corners and, perhaps, 1 for difficult."""
    template = (
        "<object><name>{}</name><part><name>head</name><bndbox><xmin>7</xmin></bndbox></part><bndbox>"
        "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox><difficult>{}</difficult></object>"
    )
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size) if size else ""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<annotation>{sides}{''.join(template.format(*one, 0) for one in objects)}</annotation>", "utf-8")
