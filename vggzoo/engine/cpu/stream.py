"""Maps of one size go through a net in bands of rows, so that none of them exists whole unless it is asked to.

The maps lie side by side, as (rows, maps, columns, channels). Each stage has a ring of rows, and makes its next band
when the stage after it needs that. While a band is in the cache, visitors read it or change it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from vggzoo.engine.cpu.memory import Allocator
from vggzoo.engine.cpu.winograd import TILES_WORTH_A_THREAD
from vggzoo.parallel import Team

Where = tuple[slice, slice, slice]
"""The rows, maps and columns of a part of a band."""
Visitor = Callable[[np.ndarray, Where], object]
"""Takes the values of a part, and where it lies. Threads visit the parts of one band at once."""
ALL = slice(None)

_BAND_BYTES, _MOST_SHARES = 2**22, 3
"""A band has so much for each thread, up to so many. A ring holds about three bands."""


@dataclass(eq=False)
class Stage:
    height: int
    width: int
    channels: int
    make: Callable[["Stage", Where, slice], object]
    """Fills a part of this stage, in those panels of channels."""
    reads: Callable[[slice], slice] = lambda rows: rows
    """Which rows of the stage before it these rows are made from."""
    tile: int = 1
    """Bands and parts are whole squares of this side."""
    chunk: int = 1
    """The tiles that a thread should have of each band, to be worth its reading the weights."""
    panels: int = 1
    visitors: list[Visitor] = field(default_factory=list)
    is_whole: bool = False
    """Whether its ring holds all rows, for the backward pass."""
    ring: np.ndarray = field(init=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def __getitem__(self, where: Where) -> np.ndarray:
        rows, maps, columns = where
        start = rows.start % len(self.ring)
        return self.ring[start : start + rows.stop - rows.start, maps, columns]


@dataclass
class Stream:
    maps: int
    team: Team
    take: Allocator
    """For what lasts as long as the rings."""
    keep: Allocator
    """For what the backward pass needs."""
    wanted: slice = field(default_factory=lambda: slice(0))
    """The maps that will have a backward pass."""
    fp32_blocks: int = 0
    """How many of the net's first blocks compute in fp32, whatever its number format."""
    noise: float = 0
    """More than the share of a pixel's norm by which rounding has changed the last stage."""
    stages: list[Stage] = field(default_factory=list)

    @property
    def last(self) -> Stage:
        return self.stages[-1]

    @property
    def count_wanted(self) -> int:
        return len(range(self.maps)[self.wanted])

    def kept(self, *each_pixel: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Room for something of each pixel of the last stage's wanted maps."""
        return self.keep((self.last.height, self.count_wanted, self.last.width, *each_pixel), dtype)

    def run(self) -> None:
        bands = [*map(self._bands, self.stages, [self.stages[0], *self.stages])]
        for at, stage in enumerate(self.stages):
            band, rows = bands[at][0].stop, stage.height
            if not stage.is_whole:  # a band never wraps round
                read = map(self.stages[at + 1].reads, bands[at + 1]) if stage is not self.last else bands[at]
                rows = min(rows, band * max(math.ceil(some.stop / band) - some.start // band for some in read))
            stage.ring = self.take((rows, self.maps, stage.width, stage.channels), np.float32)
        for at in reversed(range(len(self.stages))):  # pooling may leave an odd last row unasked for
            self._advance(at, self.stages[at].height, bands)
        for stage in self.stages:
            stage.visitors.clear()  # one may hold its stage, and a cycle would hold the memory

    def _advance(self, at: int, until: int, bands: list[list[slice]]) -> None:
        """Make that stage's remaining `bands` down to that row."""
        while bands[at] and bands[at][0].start < until:
            rows = bands[at].pop(0)
            if at:
                self._advance(at - 1, self.stages[at].reads(rows).stop, bands)
            self._make(self.stages[at], rows)

    def _bands(self, stage: Stage, source: Stage) -> list[slice]:
        floats = max(one.height * one.width * one.channels for one in (stage, source)) * self.maps
        down, across = (math.ceil(side / stage.tile) for side in (stage.height, stage.width))
        share = max(_BAND_BYTES / (floats * 4), stage.chunk / (down * across * self.maps))  # of the map, for a thread
        most = max(1, int(down * share * min(self.team.size, _MOST_SHARES)))
        rows = math.ceil(down / math.ceil(down / most)) * stage.tile
        return [slice(top, min(top + rows, stage.height)) for top in range(0, stage.height, rows)]

    def _make(self, stage: Stage, rows: slice) -> None:
        """Threads take some columns each. Where those are too few, they take some channels each."""
        tile, in_a_column = stage.tile, math.ceil((rows.stop - rows.start) / stage.tile) * self.maps
        shares = self.team.divide(
            math.ceil(stage.width / tile), math.ceil(TILES_WORTH_A_THREAD / in_a_column), stage.panels
        )
        parts = [((rows, ALL, slice(x.start * tile, min(x.stop * tile, stage.width))), some) for x, some in shares]
        is_split = parts[0][1].stop < stage.panels
        self.team.run(partial(_make_and_visit, stage, () if is_split else stage.visitors), parts)
        if is_split:
            for visit in stage.visitors:
                visit(stage[where := (rows, ALL, slice(0, stage.width))], where)


def _make_and_visit(stage: Stage, visitors: Sequence[Visitor], where: Where, panels: slice) -> None:
    stage.make(stage, where, panels)
    values = stage[where]
    for visit in visitors:
        visit(values, where)


Backward = Callable[[Stream], object]
Layer = Callable[[Stream], Backward]
"""Adds its stage or its visitor to a stream. What it returns does the same for the stream of gradients."""
