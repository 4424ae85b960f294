"""Real photos, and the altered copies that people make of them."""

import numpy as np
from PIL import Image, ImageEnhance

ALTERATIONS = {
    "resized": lambda image: image.resize((image.width // 2, image.height // 2)),
    "recompressed": lambda image: image,
    "cropped": lambda image: image.crop((image.width // 8, image.height // 16, image.width, image.height * 15 // 16)),
    "turned": lambda image: image.rotate(8, Image.Resampling.BILINEAR),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
}


def caltech_photos(real_data, count):
    """Each is of another class."""
    return sorted(real_data.glob("caltech101/*/[a-z]*/image_0001.jpg"))[:count]


def altered(photo, alteration, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(photo) as image:
        ALTERATIONS[alteration](image.convert("RGB")).save(path, quality=20 if alteration == "recompressed" else 90)
    return path


def copies_with_random_labels(root, photos, each=3):
    """Writes them to the class folders a and b, under names that tell nothing. Returns the paths of each photo's."""
    random = np.random.default_rng(0)
    labels, names = random.permutation(len(photos)) % 2, iter(random.permutation(each * len(photos)))
    sets = []
    for photo, label in zip(photos, labels, strict=True):
        paths = {f"{'ab'[label]}/{next(names)}.jpg": kind for kind in random.permutation(list(ALTERATIONS))[:each]}
        sets.append(list(paths))
        for path, kind in paths.items():
            altered(photo, kind, root / path)
    return sets
