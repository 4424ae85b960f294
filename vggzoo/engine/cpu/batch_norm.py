"""Batch norm with the ReLU and pooling after it, forward and back, in two passes over the batch each way.

Maps and masks are as in `convolution.py`. Sums are taken for each row of pixels, and those are added up in fp64.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from vggzoo.engine.cpu.memory import Allocator
from vggzoo.engine.cpu.simd import BF16, BITS, LANES, Array, Integer, Vector, constant, for_python, vectorised
from vggzoo.engine.cpu.transforms import rectified
from vggzoo.parallel import Team, shares


@dataclass(frozen=True)
class BatchNorm:
    weight: np.ndarray
    bias: np.ndarray
    eps: float
    relu: bool
    pool: bool
    """The maps' sides must then be even."""
    team: Team
    take: Allocator

    def moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and variance."""
        pivot = x[0, x.shape[1] // 2, x.shape[2] // 2]  # or a large mean would leave the variance no digits
        mean, square = self._sums(_sum_powers, [x], pivot) / (x.size // x.shape[3])
        return mean + pivot, (square - mean**2).clip(0)

    def forward(
        self, x: np.ndarray, mean: np.ndarray, variance: np.ndarray, rounded: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The output, its masks, and the standardised input for the backward pass, in bf16 if it may be `rounded`."""
        n, height, width, channels = x.shape
        y = self.take((n, height >> self.pool, width >> self.pool, channels), np.float32)
        masks = self.take((n, height, width, channels // LANES), BITS)
        standard = self.take(x.shape, BF16 if rounded else np.float32)
        floor = np.full(channels, 0 if self.relu else -np.inf)
        terms = np.array([mean, (variance + self.eps) ** -0.5, self.weight, self.bias, floor], np.float32)
        self._by_image(_normalise, [x, y, masks, standard], terms, constant(1 + self.pool))
        return y, masks, standard

    def backward(
        self, gradient: np.ndarray, masks: np.ndarray, standard: np.ndarray, variance: np.ndarray, of_batch: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gradients of the input, the weight and the bias. `of_batch` is whether the moments were the input's."""
        maps, of_x = [standard, gradient, masks], self.take(standard.shape, np.float32)
        of_bias, of_weight = sums = self._sums(_sum_gradients, maps, int(self.pool)).astype(np.float32)
        means = sums * (of_batch * standard.shape[3] / standard.size)
        terms = np.array([*means, self.weight * (variance + self.eps) ** -0.5], np.float32)
        self._by_image(_input_gradient, [of_x, *maps], int(self.pool), terms)
        return of_x, of_weight, of_bias

    def _sums(self, kernel: Callable[..., None], maps: list[np.ndarray], *shared: object) -> np.ndarray:
        n, height, _, channels = maps[0].shape
        by_row = self.take((n, height, 2, channels), np.float32)
        by_row.fill(0)
        self._by_image(kernel, [by_row, *maps], *shared)
        return by_row.sum(axis=(0, 1), dtype=np.float64)

    def _by_image(self, kernel: Callable[..., None], maps: list[np.ndarray], *shared: object) -> None:
        parts = shares(len(maps[0]), self.team.size)
        self.team.run(kernel, ((*(one[part] for one in maps), *shared) for part in parts))


def _add(sums: Array, image: Integer, y: Integer, channel: Integer, *terms: Vector) -> None:
    for at, term in enumerate(terms):
        place = sums[image, y, at, channel]
        place.store(place.load() + term)


@for_python
@vectorised
def _sum_powers(sums: Array, x: Array, pivot: Array) -> None:
    for pixel in x.pixels():
        for channel in x.vectors():
            value = x.read(*pixel, channel) - pivot.read(channel)
            _add(sums, *pixel[:2], channel, value, value * value)


@for_python
@vectorised
def _normalise(x: Array, y: Array, masks: Array, standard: Array, terms: Array, window: int) -> None:
    for image, row, column in y.pixels():
        corners = [(image, row * window + i, column * window + j) for i, j in product(range(window), repeat=2)]
        for channel in y.vectors():
            mean, inverse, weight, bias, floor = (terms[at, channel].load() for at in range(5))
            scaled = []
            for corner in corners:
                standard.write(value := (x.read(*corner, channel) - mean) * inverse, *corner, channel)
                scaled.append(value * weight)
            value, bits = rectified([scaled[at * window :][:window] for at in range(window)], bias, floor)
            y.write(value, image, row, column, channel)
            for corner, passes in zip(corners, bits, strict=True):
                masks[*corner, channel // LANES].store_bits(passes)


def _gradients(
    standard: Array, gradient: Array, masks: Array, pool: Integer
) -> Iterator[tuple[tuple[Integer, ...], Vector, Vector]]:
    """A loop that gives each vector's index, the gradient before ReLU and pooling, and the standardised input."""
    for image, y, x in standard.pixels():
        for channel in standard.vectors():
            passes = masks[image, y, x, channel // LANES].load_bits()
            index = image, y, x, channel
            yield index, gradient.read(image, y >> pool, x >> pool, channel).where(passes), standard.read(*index)


@for_python
@vectorised
def _sum_gradients(sums: Array, standard: Array, gradient: Array, masks: Array, pool: Integer) -> None:
    for (image, y, _, channel), passed, value in _gradients(standard, gradient, masks, pool):
        _add(sums, image, y, channel, passed, passed * value)


@for_python
@vectorised
def _input_gradient(of_x: Array, standard: Array, gradient: Array, masks: Array, pool: Integer, terms: Array) -> None:
    for index, passed, value in _gradients(standard, gradient, masks, pool):
        mean, slope, gain = (terms[at, index[-1]].load() for at in range(3))
        of_x.write((passed - mean - value * slope) * gain, *index)
