"""Adaptive average pooling to fc6's window, for the maps that do not fit it."""

from dataclasses import dataclass

import numpy as np

from vggzoo.engine.cpu.maps import Maps, as_float32
from vggzoo.engine.streams import Team


@dataclass(frozen=True)
class Resampling:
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
