"""How far drafts of large JPEGs move a descriptor, on pictures that are hard for them.

python -m benchmarks.drafts PHOTOS [PROFILE.icc ...]    PHOTOS is a folder of photos of several megapixels
"""

import random
import string
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

import vggzoo
from benchmarks.tables import markdown
from vggzoo.data.datasets import find_images
from vggzoo.data.images import read_image, read_scaled

Size = tuple[int, int]
_SIZES = (4032, 3024), (4032, 3024), (6000, 4000), (8064, 6048)
_COUNT = 60


def photo(files: Sequence[Path], brightness: Sequence[float], dice: random.Random, size: Size) -> Image.Image:
    """Cut or mirrored to the size, so that its detail stays as fine as it was."""
    pixels = np.asarray(read_image(dice.choice(files)))[: size[1], : size[0]]
    missing = (0, size[1] - pixels.shape[0]), (0, size[0] - pixels.shape[1]), (0, 0)
    whole = Image.fromarray(np.pad(pixels, missing, "symmetric"))
    return ImageEnhance.Brightness(whole).enhance(dice.choice(brightness))


def page(dice: random.Random, size: Size) -> Image.Image:
    ink, tint = (tuple(dice.choice([0, 255, *dice.sample(range(256), 2)]) for _ in "rgb") for _ in range(2))
    image, letter = Image.new("RGB", size, dice.choice(["white", tint])), dice.choice([20, 30, 50, 90])
    for top in range(0, size[1] // dice.choice([1, 1, 5]), letter * 3 // 2):
        line = "".join(dice.choices(string.ascii_lowercase + 5 * " ", k=2 * size[0] // letter))
        ImageDraw.Draw(image).text((0, top), line, ink, font_size=letter)
    return image


def surface(dice: random.Random, size: Size) -> Image.Image:
    """Unevenly lit, with a sensor's noise, and perhaps with fine stripes."""
    light = Image.frombytes("RGB", (2, 2), dice.randbytes(12)).resize(size, Image.Resampling.BICUBIC)
    stripes = dice.choice([0, 10, 40]) * np.sin(np.arange(size[0], dtype=np.float32) * dice.uniform(0.3, 2))
    noise = np.random.default_rng(dice.getrandbits(32)).integers(-3, 4, size[::-1], np.int8)
    return Image.fromarray((np.asarray(light) + (stripes + noise)[..., None]).clip(0, 255).astype(np.uint8))


def saved(make: Callable[..., Image.Image], profiles: Sequence[bytes], folder: str) -> Iterator[Path]:
    for index in range(_COUNT):
        dice, file = random.Random(index), Path(folder, f"{index}.jpg")
        profile = dice.choice(profiles) if profiles and index % 2 else None
        make(dice, dice.choice(_SIZES)).save(file, quality=dice.choice([80, 92]), icc_profile=profile)
        yield file


def measure(files: Sequence[Path]) -> list[str]:
    default, exact = vggzoo.Extractor(), vggzoo.Extractor(precision="fp32").transform(files)
    in_full = sum(np.array_equal(*(read_scaled(file, [256], draft=draft) for draft in (False, True))) for file in files)
    checked = default.transform(files)
    with patch("vggzoo.data.images.is_faithful", lambda *_: True):
        unchecked = default.transform(files)
    return [f"{in_full} of {len(files)}", *(f"{(rows * exact).sum(axis=1).min():.4f}" for rows in (checked, unchecked))]


def main(photos: str, *profile_files: str) -> None:
    files, profiles = find_images([photos]), [Path(file).read_bytes() for file in profile_files]
    kinds = {
        "photos": partial(photo, files, [1]),
        "photos at a half to a tenth of their brightness": partial(photo, files, [0.5, 0.25, 0.1]),
        "pages of print in random colours": page,
        "smooth or finely striped surfaces": surface,
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = [[kind, *measure(list(saved(make, profiles, folder)))] for kind, make in kinds.items()]
    print(markdown(["pictures", "decoded in full", "worst cosine", "if no reduced decode were dropped"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
