"""The terms' sums on the CPU's kernels, from each band of both pictures' maps while it is in the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vggzoo.engine.autograd import engine_maps
from vggzoo.engine.cpu import distances
from vggzoo.engine.cpu.isa import NumberFormat
from vggzoo.engine.cpu.simd import BF16, constant
from vggzoo.engine.cpu.stream import ALL, Backward, Stream, Where
from vggzoo.engine.cpu.trunk import BOOST, FP32_BLOCKS_FOR_A_GRADIENT, CpuTrunk, groups_of, in_groups, side_by_side
from vggzoo.engine.plan import Plan
from vggzoo.parallel import Team, one_blas_thread
from vggzoo.perceptual.terms import (
    BackwardPass,
    Difference,
    Gram,
    Pair,
    Read,
    Region,
    Tap,
    TextureAndStructure,
    UnitDifference,
)

R = TypeVar("R")
_FEW_PIXELS = 224**2  # with fewer, rounding does not average out
_Side = tuple[np.ndarray, np.ndarray]
"""Some of a side's maps, and their units."""


class OnCpu:
    window = 2**30, 4096
    """The most rows and columns to read at once. Rings grow with the width alone."""

    def __init__(self, plan: Plan, taps: Sequence[Tap], numbers: NumberFormat) -> None:
        self.trunk, self.taps, self.precision = CpuTrunk(plan, numbers), taps, numbers.name

    def maps(self, pictures: Tensor) -> dict[int, Tensor]:
        maps, _ = engine_maps(self.trunk, pictures, True, self._fp32_blocks(pictures, True), backward=False)
        return dict(zip(self.trunk.plan.outputs, map(torch.from_numpy, maps), strict=True))

    def _fp32_blocks(self, x: Tensor, for_learning: bool) -> int:
        """A fixed target is read as a picture that needs a gradient is, so that the same picture has no distance."""
        if not for_learning and x.shape[2] * x.shape[3] >= _FEW_PIXELS:
            return 0
        is_delicate = any(tap.term.IS_DELICATE for tap in self.taps)
        return len(self.trunk.plan.steps) if is_delicate else FP32_BLOCKS_FOR_A_GRADIENT

    def in_groups(self, work: Callable[[slice, Read], R], pair: Pair) -> list[R]:
        blocks = self._fp32_blocks(pair.x, any(pair.wanted) or pair.y is None)
        self.trunk.prepare(blocks, backward=any(pair.wanted))
        pixels = pair.x.shape[2] * pair.x.shape[3] * len(pair.pictures)
        with one_blas_thread() if any(isinstance(tap.term, Gram) for tap in self.taps) else nullcontext():
            groups = groups_of(len(pair.x), pixels)
            return in_groups(lambda group, team: work(group, partial(self._read, team, blocks)), groups, pixels)

    @contextmanager
    def _read(
        self, team: Team, fp32_blocks: int, pair: Pair, regions: Sequence[Region]
    ) -> Iterator[tuple[list[Tensor], BackwardPass]]:
        count, (of_x, of_y) = len(pair.x), pair.wanted
        features: Sequence[Tensor | None] = pair.features or [None] * len(self.taps)
        readers = [
            _READERS[type(tap.term)](tap, self.trunk, pair, fixed, region)
            for tap, fixed, region in zip(self.taps, features, regions, strict=True)
        ]

        def backward(slopes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
            for reader, both in zip(readers, slopes, strict=True):
                reader.slopes = [one.numpy() for one in both]
            gradients = np.empty((stream.count_wanted, *pair.x.shape[1:]), np.float32)
            tape.backward(gradients, team, take)
            return list(torch.from_numpy(gradients).split(count))

        with self.trunk.scratch.lend() as take:
            wanted = slice(0 if of_x else count, count + count * of_y)
            stream = Stream(count * len(pair.pictures), team, take, take, wanted, fp32_blocks)
            layers = [(tap.step, reader) for tap, reader in zip(self.taps, readers, strict=True)]
            tape = self.trunk.forward(stream, [one.numpy(force=True) for one in pair.pictures], layers)
            yield [torch.from_numpy(reader.sums()) for reader in readers], backward


class _Reader(ABC):
    """A term as a `Layer`. The stream's maps are x's and then, unless the target's features are given, y's."""

    slopes: list[np.ndarray]
    """The term's, which are known before the backward pass."""

    def __init__(self, tap: Tap, trunk: CpuTrunk, pair: Pair, features: Tensor | None, region: Region) -> None:
        self.trunk = trunk
        self.term, self.units, self.channels, self.region = tap.term, trunk.units[tap.step], tap.channels, region
        self.count, self.features = len(pair.x), features if features is None else features.numpy()
        # Each side that has a gradient, and which maps of the backward pass are its own.
        sides = [side for side in (0, 1) if pair.wanted[side]]
        self.wanted = {side: slice(at * self.count, (at + 1) * self.count) for at, side in enumerate(sides)}
        self.by_column: dict[int, np.ndarray] = {}
        """The sums of the parts that start at each column. Two threads never have the same one at once."""

    def __call__(self, stream: Stream) -> Backward:
        if self.features is not None and self.features.ndim == 4:
            maps = side_by_side(self.features)
            self.features = maps if len(self.units) == self.channels and maps.strides[3] == 4 else self._padded(maps)
        self._start(stream)
        stream.last.visitors.append(self._visit)
        return lambda gradients: gradients.last.visitors.append(self._adding())

    def _padded(self, by_channel: np.ndarray) -> np.ndarray:
        padded = np.zeros((*by_channel.shape[:-1], len(self.units)), np.float32)
        padded[..., : self.channels] = by_channel
        return padded

    def _sides(self, values: np.ndarray, where: Where) -> tuple[_Side, _Side]:
        x = values[:, : self.count], self.units
        if self.features is None:
            return x, (values[:, self.count :], self.units)
        return x, (self.features[where], np.sign(self.units))

    def _within_region(self, values: np.ndarray, where: Where) -> np.ndarray:
        rows, columns = (
            slice(max(0, inside.start - part.start), max(0, inside.stop - part.start))
            for inside, part in zip(self.region, where[::2], strict=True)
        )
        return values[rows, :, columns]

    def _add_sums(self, where: Where, sums: np.ndarray) -> None:
        self.by_column[where[2].start] = sums + self.by_column.get(where[2].start, 0)

    def _all_sums(self) -> np.ndarray:
        return np.sum([self.by_column[column] for column in sorted(self.by_column)], axis=0)

    @abstractmethod
    def _start(self, stream: Stream) -> None: ...

    @abstractmethod
    def _visit(self, values: np.ndarray, where: Where) -> None: ...

    @abstractmethod
    def sums(self) -> np.ndarray: ...

    @abstractmethod
    def _adding(self) -> Callable[[np.ndarray, Where], None]:
        """The visitor that adds this term's gradient."""


class _LocalReader(_Reader):
    """A position's gradient depends on that position alone, so it is kept in place of both maps."""

    settings: tuple[object, ...]

    def _start(self, stream: Stream) -> None:
        self.values = np.empty((stream.last.height, self.count, stream.last.width), np.float32)
        self.gradients = stream.kept(len(self.units), dtype=BF16 if self.trunk.numbers.rounds else np.float32)
        if isinstance(self.term, UnitDifference):
            self.kernel = distances.unit_differences
            self.settings = self._padded(self.term.by_channel.numpy()), np.full(1, self.term.EPSILON, np.float32)
        else:
            assert isinstance(self.term, Difference)
            self.kernel = distances.differences
            self.settings = constant(self.term.power), np.full(1, stream.noise, np.float32)

    def _visit(self, values: np.ndarray, where: Where) -> None:
        sides, kept = self._sides(values, where), self.gradients[where]
        for side, maps in (self.wanted or {0: ALL}).items():
            gradient = kept[:, maps] if self.wanted else kept[..., :0]
            self.kernel(*sides[side], *sides[1 - side], self.values[where], gradient, *self.settings)

    def sums(self) -> np.ndarray:
        return self.values.swapaxes(0, 1)[:, *self.region]

    def _adding(self) -> Callable[[np.ndarray, Where], None]:
        weights = np.concatenate([self.slopes[side] for side in self.wanted])[:, None] * (self.units * BOOST)
        return lambda values, where: distances.add_weighted(values, self.gradients[where], weights)


class _MomentsReader(_Reader):
    """Its gradient needs both maps, so they stay whole. Nothing may change them after it."""

    def _start(self, stream: Stream) -> None:
        self.stage = stream.last
        stream.last.is_whole |= bool(self.wanted)

    def _visit(self, values: np.ndarray, where: Where) -> None:
        (x, x_units), (y, y_units) = self._sides(values, where)
        x, y = self._within_region(x, where), self._within_region(y, where)
        if positions := x.shape[0] * x.shape[2]:
            distances.moments(x, x_units, y, y_units, sums := np.zeros((self.count, 3, 3, len(self.units)), np.float32))
            first, offsets, squares = sums.astype(np.float64).swapaxes(0, 1)
            total = offsets + positions * first
            self._add_sums(where, np.stack([total, squares + first * (offsets + total)], 1))

    def sums(self) -> np.ndarray:
        return self._all_sums()[..., : self.channels]

    def _adding(self) -> Callable[[np.ndarray, Where], None]:
        weights = {side: self._padded(self.slopes[side]) * (self.units * BOOST) for side in self.wanted}

        def add(values: np.ndarray, where: Where) -> None:
            sides = self._sides(self.stage[where], where)
            for side, maps in self.wanted.items():
                distances.add_linear(values[:, maps], *sides[side], *sides[1 - side], weights[side])

        return add


class _GramReader(_Reader):
    def _start(self, stream: Stream) -> None:
        self.maps, self.kept = stream.wanted, stream.kept(len(self.units))
        self.positions = (self.region[0].stop - self.region[0].start) * (self.region[1].stop - self.region[1].start)

    def _visit(self, values: np.ndarray, where: Where) -> None:
        self.kept[where] = values[:, self.maps]
        rows = (one.reshape(-1, len(self.units)) for one in self._within_region(values, where).swapaxes(0, 1))
        grams = np.stack([one.T @ one for one in rows])
        self._add_sums(where, grams if self.features is not None else grams[: self.count] - grams[self.count :])

    def sums(self) -> np.ndarray:
        sums = (self._all_sums() * np.outer(self.units, self.units))[:, : self.channels, : self.channels]
        return sums if self.features is None else sums - self.features * self.positions

    def _adding(self) -> Callable[[np.ndarray, Where], None]:
        slopes = np.concatenate([self.slopes[side] for side in self.wanted])
        matrices = self._padded(self._padded(slopes).mT) * (np.outer(self.units, self.units) * BOOST)

        def add(values: np.ndarray, where: Where) -> None:
            for to, kept, matrix in zip(values.swapaxes(0, 1), self.kept[where].swapaxes(0, 1), matrices, strict=True):
                to += (kept.reshape(-1, len(matrix)) @ matrix).reshape(to.shape)

        return add


_READERS: dict[type, type[_Reader]] = {
    Difference: _LocalReader,
    UnitDifference: _LocalReader,
    TextureAndStructure: _MomentsReader,
    Gram: _GramReader,
}
