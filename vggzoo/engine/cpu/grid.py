"""Where the tiles of a batch of maps of one size lie. The maps are laid out in a grid, as if they were one picture.

Tiles of 6×6 cover a map of 14×14 with two fifths to spare. In a mosaic, only a convolution's padding lies between the
maps, and tiles run on from one into the next. Maps then share their rounding, so only gradients go that way.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vggzoo.compiling import subroutine
from vggzoo.engine.cpu.simd import Constant, constant

_NOWHERE = -(2**61)
_MOST_ACROSS = 8


class Places(NamedTuple):
    """A pixel's address is that of its row plus that of its column, unless this is negative or past the `end`."""

    rows: np.ndarray
    """(tiles down, a tile's side)"""
    columns: np.ndarray
    side: Constant
    end: int


@dataclass(frozen=True)
class Grid:
    maps: int
    height: int
    width: int
    stride: int
    margin: int
    across: int = 0
    """How many maps lie side by side in the mosaic. With 0, each has tiles of its own."""

    def as_mosaic(self) -> "Grid":
        """The narrowest that has nearly the fewest tiles."""
        sizes = self.maps, self.height, self.width, self.stride, self.margin
        grids = [Grid(*sizes, across) for across in range(min(self.maps, _MOST_ACROSS) + 1)]
        return next(grid for grid in grids if len(grid) <= 1.01 * min(map(len, grids)))

    def __len__(self) -> int:
        """How many tiles there are."""
        return math.prod(self._tiles(*axis) for axis in self._axes)

    def places(self, maps: np.ndarray, with_margin: bool = False, pooled: bool = False, step: int = 1) -> Places:
        """Of every `step`-th pixel of each tile in `maps`, (n, height, width, channels), which may be `pooled`."""
        offsets = np.arange(-self.margin * with_margin, self.stride + self.margin * with_margin, step)
        between_maps, lines = (maps.strides[0] * max(1, self.across), maps.strides[0]), []
        for axis, (count, length) in enumerate(self._axes):
            tiles = np.arange(self._tiles(count, length))[:, None]
            if self.across:
                index, position = np.divmod(tiles * self.stride + offsets, length + self.margin)
            else:
                index, tile = np.divmod(tiles, len(tiles) // count)
                position = tile * self.stride + offsets
            inside = (index >= 0) & (index < count) & (position >= 0) & (position < length)
            inside &= position >> pooled < maps.shape[1 + axis]  # pooling may have dropped an odd last one
            line = index * between_maps[axis] + (position >> pooled) * maps.strides[1 + axis]
            lines.append(np.where(inside, line, _NOWHERE))
        return Places(lines[0] + maps.ctypes.data, lines[1], constant(len(offsets)), maps.ctypes.data + maps.nbytes)

    @property
    def _axes(self) -> tuple[tuple[int, int], ...]:
        """Down and then across: how many maps there are, and their length."""
        across = max(1, self.across)
        return (math.ceil(self.maps / across), self.height), (across, self.width)

    def _tiles(self, maps: int, length: int) -> int:
        if self.across:
            return math.ceil((maps * (length + self.margin) - self.margin) / self.stride)
        return maps * math.ceil(length / self.stride)


@subroutine
def locate_in_grid(places: Places, first: int, tiles: int, outside: np.ndarray, to: np.ndarray) -> None:
    """Note the address of each pixel of so many tiles, counted in reading order."""
    (rows, columns, side, end), elsewhere = places, np.int64(outside.ctypes.data)
    y, x = divmod(first, len(columns))
    for tile in range(tiles):
        for i in range(len(side)):
            row = rows[y, i]
            for j in range(len(side)):
                address = row + columns[x, j]
                to[tile, i * len(side) + j] = address if np.uint64(address) < np.uint64(end) else elsewhere
        y, x = (y + 1, 0) if x + 1 == len(columns) else (y, x + 1)
