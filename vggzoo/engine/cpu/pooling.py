"""Pooling as a step of its own. Most of it is done by the convolution before it instead."""

from dataclasses import dataclass

import numpy as np

from vggzoo.engine.cpu.maps import Maps, as_float32
from vggzoo.engine.streams import Team


@dataclass(frozen=True)
class MaxPooling:
    """2×2, as after LRN."""

    ceil: bool
    pool: bool = True

    def __call__(self, source: Maps, team: Team) -> Maps:
        target = Maps.empty((source.sizes + self.ceil) // 2, source.rows.shape[1], np.float32)
        team.run(_max_pool, zip(source, target, strict=True))
        return target


def _max_pool(source: np.ndarray, target: np.ndarray) -> None:
    source = as_float32(source)[: 2 * target.shape[0], : 2 * target.shape[1]]
    target[:] = source[::2, ::2]
    for others in (source[::2, 1::2], source[1::2, ::2], source[1::2, 1::2]):
        reached = target[: others.shape[0], : others.shape[1]]
        np.maximum(reached, others, out=reached)


@dataclass(frozen=True)
class Resampling:
    """Adaptive average pooling to fc6's window, for the maps that do not fit it."""

    side: int
    shrink: bool
    pool: bool = False

    def __call__(self, source: Maps, team: Team) -> Maps:
        sizes = np.clip(source.sizes, self.side, self.side if self.shrink else None)
        if np.array_equal(sizes, source.sizes):
            return source
        pairs = zip(source, sizes, strict=True)
        return Maps.join([_along(_along(as_float32(one), 0, height), 1, width) for one, (height, width) in pairs])


def _along(one: np.ndarray, axis: int, cells: int) -> np.ndarray:
    length = one.shape[axis]
    spans = (range(cell * length // cells, -(-(cell + 1) * length // cells)) for cell in range(cells))
    return np.stack([one.take(span, axis).mean(axis) for span in spans], axis)
