"""How far the default precision moves a descriptor from fp32's, on pictures that are decoded in full.

python -m benchmarks.accuracy PHOTOS
"""

import random
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

import vggzoo
from benchmarks.drafts import Size, page
from benchmarks.race import unit
from benchmarks.tables import markdown
from vggzoo.data.datasets import find_images
from vggzoo.data.images import read_image

_COUNT = 100


def photo(files: Sequence[Path], brightness: Sequence[float], dice: random.Random, _: Size) -> Image.Image:
    return ImageEnhance.Brightness(read_image(dice.choice(files))).enhance(dice.choice(brightness))


def printed(dice: random.Random, size: Size) -> Image.Image:
    return page(dice, (3 * size[0], 3 * size[1]))


def checkerboard(dice: random.Random, size: Size) -> Image.Image:
    """The hardest kind: every tile is rounded alike, so the errors do not average out."""
    colours = dice.choice([bytes(dice.choices([0, 255], k=6)), dice.randbytes(6)])
    cells = (np.indices(size[::-1]) // dice.choice([1, 2, 3, 4, 6, 8, 16, dice.randint(5, 24)])).sum(axis=0) % 2
    return Image.fromarray(np.frombuffer(colours, np.uint8).reshape(2, 3)[cells])


def main(photos: str) -> None:
    files, rows = find_images([photos]), []
    for kind, side, make in [
        ("photos", 256, partial(photo, files, [1])),
        ("photos at a quarter to a fiftieth of their brightness", 256, partial(photo, files, [0.25, 0.1, 0.02])),
        ("pages of print in random colours", 256, printed),
        *(("checkerboards, with cells of 1 to 24 pixels", side, checkerboard) for side in (256, 768)),
    ]:
        pictures = [make(dice, (dice.randint(side, side + 150), side)) for dice in map(random.Random, range(_COUNT))]
        default, exact = (
            vggzoo.Extractor(scales=[side], precision=one).transform(pictures) for one in ("auto", "fp32")
        )
        cosines = (unit(default) * unit(exact)).sum(axis=1)
        rows.append([kind, str(side), f"{cosines.min():.6f}"])
    print(markdown([f"{_COUNT} of each", "Q", "worst cosine"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
