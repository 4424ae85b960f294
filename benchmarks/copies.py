"""What the search for copies costs.

python -m benchmarks.copies share DATA      # beside the whole of `extract --svm`
python -m benchmarks.copies growth PHOTOS   # on up to 100,000 small mosaics of the photos, with planted copies
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image, ImageEnhance

import vggzoo
from benchmarks.processes import VGGZOO
from vggzoo.data.datasets import find_images
from vggzoo.data.files import contents_of
from vggzoo.data.images import AS_SEEN, UnreadableImage, read_image
from vggzoo.splits.copies import find_copies

ROUNDS = 3
SIZES = 12_500, 25_000, 50_000, 100_000
COPY_EVERY = 10
TILE = 48


def search(files: list[Path], descriptors: np.ndarray | None) -> tuple[float, np.ndarray]:
    hashes = [content.sha256 for content in contents_of(files)]
    start = time.perf_counter()
    sets = find_copies(files, hashes, [file.parent for file in files], AS_SEEN, descriptors)
    return time.perf_counter() - start, sets


def share(data: str, scratch: Path) -> None:
    wholes, searches = [], []
    for turn in range(1 + ROUNDS):  # the first fills the caches
        start, out = time.perf_counter(), scratch / str(turn)
        subprocess.run([*VGGZOO, "extract", data, "--svm", "--out", out], check=True, capture_output=True)
        wholes.append(time.perf_counter() - start)
        seconds, sets = search(find_images([data]), np.load(out / "features.npy"))
        searches.append(seconds)
    whole, part = median(wholes[1:]), median(searches[1:])
    print(f"{len(sets):,} pictures, {len(sets) - len(set(sets))} of them copies")
    print(f"extract --svm {whole:.1f} s, of which the search {part:.2f} s: it adds {part / (whole - part):.1%}")


def growth(photos: str, scratch: Path) -> None:
    files = mosaics(photos, scratch)
    descriptors = vggzoo.Extractor(scales=[64], flip=False).transform(files)
    for size in SIZES:
        for name, rows in [("by descriptors", descriptors[:size]), ("without a net", None)]:
            seconds, sets = search(files[:size], rows)
            planted = sets[1::COPY_EVERY] == sets[::COPY_EVERY]
            others = size - len(set(sets)) - planted.sum()
            print(f"{size:,} {name}: {seconds:.1f} s, {planted.mean():.1%} of the copies found, {others} others joined")


def mosaics(photos: str, folder: Path) -> list[Path]:
    """Four photos each. Every tenth is followed by a cropped, turned and brightened copy of itself."""
    tiles, random = [], np.random.default_rng(0)
    for file in find_images([photos]):
        try:
            tiles.append(np.asarray(read_image(file).resize((TILE, TILE))))
        except UnreadableImage:
            continue
    files = [folder / f"{number}.jpg" for number in range(max(SIZES))]
    for number, file in enumerate(files):
        if number % COPY_EVERY == 1:
            turned = Image.open(files[number - 1]).rotate(random.uniform(-8, 8), Image.Resampling.BILINEAR)
            left, top, right, bottom = random.integers(0, 6, 4).tolist()
            image = turned.crop((left, top, 2 * TILE - right, 2 * TILE - bottom))
            image = ImageEnhance.Brightness(image).enhance(random.uniform(0.85, 1.15))
        else:
            rows = [np.hstack([tiles[at] for at in pair]) for pair in random.integers(len(tiles), size=(2, 2))]
            image = Image.fromarray(np.vstack(rows))
        image.save(file, quality=90)
    return files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"share": share, "growth": growth}[sys.argv[1]](sys.argv[2], Path(temporary))
