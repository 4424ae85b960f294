"""Small labelled pictures that even a narrow random net can tell apart, and a run's files read back."""

import json

import numpy as np
from PIL import Image

from tests.plain import noise

THREE = {"red": 6, "green": 6, "blue": 6}


def tinted(path, tint, seed):
    """Red, green or blue, by `tint`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.roll((noise(40, 50, seed) // np.uint8([6, 6, 6])) + np.uint8([200, 0, 0]), tint, axis=2)).save(
        path
    )
    return path


def class_folders(root, counts, first_seed=0):
    for tint, (name, count) in enumerate(counts.items()):
        for index in range(count):
            tinted(root / name / f"{index}.png", tint, first_seed + 1000 * tint + index)
    return root


def results(folder):
    return json.loads((folder / "results.json").read_text())


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
