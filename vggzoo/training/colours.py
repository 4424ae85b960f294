"""The training set's colours: the mean that is subtracted, and the axes of AlexNet's colour shift."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from vggzoo.data.datasets import Sample
from vggzoo.data.images import UnreadableImage
from vggzoo.errors import DataError
from vggzoo.training.pictures import Pictures

_GRID = (32, 32)


@dataclass(frozen=True)
class Colours:
    """Statistics of RGB in 0–1."""

    mean: list[float]
    deviation: list[float]
    axes: list[list[float]]
    """A row for each principal component: the eigenvector times its eigenvalue."""


def measure_colours(pictures: Pictures, most: int = 4096) -> Colours:
    """From a grid of pixels in each of at most `most` training pictures, spread evenly through the set."""

    def grid(sample: Sample) -> np.ndarray:
        try:
            image = pictures.reading.image(pictures.root / sample.path)
        except UnreadableImage:  # the loader reports it
            return np.empty((0, 3), np.uint8)
        return np.asarray(image.resize(_GRID, resample=0)).reshape(-1, 3)  # averaging would shrink the variance

    with ThreadPoolExecutor(8) as pool:
        pixels = np.concatenate(list(pool.map(grid, pictures.train[:: -(-len(pictures.train) // most)]))) / 255
    if not len(pixels):
        raise DataError(f"None of the training pictures in {pictures.root} can be read. Are they damaged?")
    values, vectors = np.linalg.eigh(np.cov(pixels.T))
    axes = (vectors * values).T[::-1]
    return Colours(pixels.mean(0).tolist(), pixels.std(0).clip(1 / 255).tolist(), axes.tolist())
