"""Which picture comes when, and how it is altered: a function of the seed, the stage, the epoch and the index alone.

Epochs follow one another without a gap, so every batch is full and the step is the position in the data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from zlib import crc32

import numpy as np

from vggzoo.data.datasets import Sample
from vggzoo.distributed import Ranks
from vggzoo.training.pictures import Colours, Pictures
from vggzoo.training.recipe import Stage

_ORDER, _MIXUP, _DROPOUT = range(3)


@dataclass(frozen=True)
class Request:
    """The n crops that go through the net together."""

    samples: list[Sample]
    short_sides: np.ndarray
    """(n,): the S to which each picture is rescaled."""
    places: np.ndarray
    """(n, 2): where the crop lies across and down the rescaled picture, each in [0, 1)."""
    flips: np.ndarray
    """(n,), bool."""
    shifts: np.ndarray
    """(n, 3): what is added to R, G and B, in 0–255."""
    on_boxes: bool = False
    """Whether `places` ranges over only those crops that contain the centre of the sample's box, if it has one."""


class Sampler:
    """One rank's part of a stage's batches, in pieces of at most `micro_batch` pictures."""

    def __init__(
        self, stage: Stage, pictures: Pictures, colours: Colours, seed: int, ranks: Ranks, micro_batch: int
    ) -> None:
        self._stage, self._pictures, self._axes, self._ranks = stage, pictures, np.array(colours.axes), ranks
        self._seed = (seed, crc32(stage.name.encode()))
        self._epoch = lru_cache(2)(self._draw_epoch)
        self._unit = 2 if stage.mixup else 1  # a pair that mixup blends stays together
        units = _share(range(stage.batch // self._unit), ranks.size)[ranks.rank]
        self._pieces = _share(units, -(-len(units) // max(1, micro_batch // self._unit)))
        self._micro_batch = micro_batch

    @property
    def pieces(self) -> int:
        """How many requests make one step."""
        return len(self._pieces)

    def training(self, steps: range) -> Iterator[Request]:
        for step in steps:
            for piece in self._pieces:
                places = np.arange(piece.start * self._unit, piece.stop * self._unit)
                if self._stage.mixup:  # it blends the first with the last, and so on inwards
                    places = np.concatenate([places[::2], places[::-2]])
                yield self._request(step * self._stage.batch + places)

    def validation(self, pictures: Sequence[Sample]) -> Iterator[Request]:
        """Central crops. Between them the ranks see each picture once, with no padding."""
        own = pictures[self._ranks.rank :: self._ranks.size]
        for start in range(0, len(own), self._micro_batch):
            samples = list(own[start : start + self._micro_batch])
            n = len(samples)
            sides = np.full(n, self._stage.test_side)
            yield Request(samples, sides, np.full((n, 2), 0.5), np.zeros(n, bool), np.zeros((n, 3)))

    def blend(self, step: int) -> float:
        """Mixup's weight, the same on every rank."""
        alpha = self._stage.mixup
        return float(self._random(_MIXUP, step).beta(alpha, alpha)) if alpha else 1.0

    def dropout_seed(self, step: int) -> int:
        return int(self._random(_DROPOUT, step).integers(2**31)) + self._ranks.rank

    def _random(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, purpose, number])

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The pictures' order, and for each index four uniform numbers and three normal ones."""
        random, count = self._random(_ORDER, epoch), len(self._pictures.train)
        return random.permutation(count), np.hstack([random.random((count, 4)), random.standard_normal((count, 3))])

    def _request(self, positions: np.ndarray) -> Request:
        stage, train = self._stage, self._pictures.train
        epochs, places = np.divmod(positions, len(train))
        indices, draws = np.empty(len(positions), int), np.empty((len(positions), 7))
        for epoch in np.unique(epochs):
            order, drawn = self._epoch(int(epoch))
            inside = epochs == epoch
            indices[inside] = order[places[inside]]
            draws[inside] = drawn[indices[inside]]
        least, most = stage.short_side[0], stage.short_side[-1]
        return Request(
            samples=[train[index] for index in indices],
            short_sides=least + (draws[:, 0] * (most - least + 1)).astype(int),
            places=draws[:, 1:3],
            flips=(draws[:, 3] < 0.5) & stage.flip,
            shifts=255 * stage.colour_shift * draws[:, 4:] @ self._axes,
            on_boxes=True,
        )


def _share(whole: range, parts: int) -> list[range]:
    """Consecutive parts whose lengths differ by one at most."""
    return [whole[start:stop] for start, stop in pairwise(len(whole) * part // parts for part in range(parts + 1))]
