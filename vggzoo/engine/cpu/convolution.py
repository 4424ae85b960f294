"""A convolution that learns, with its ReLU and pooling, on a whole batch: forward, and back to both its factors.

Maps are (n, height, width, channels). The forward pass leaves a mask: a bit for each output before pooling, which is
set if ReLU and pooling let its gradient through. The backward kernels read the gradient through that mask, so the
gradient before pooling never exists.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vggzoo.engine.cpu.filters import filter_gradients, pack_filters
from vggzoo.engine.cpu.isa import PANEL, NumberFormat, this_processor
from vggzoo.engine.cpu.memory import Allocator, Scratch
from vggzoo.engine.cpu.simd import BITS, LANES
from vggzoo.engine.cpu.tiles import READS, list_tiles
from vggzoo.engine.cpu.trunk import BOOST
from vggzoo.engine.cpu.winograd import TILES_WORTH_A_THREAD, Winograd
from vggzoo.parallel import Team

_FILTERS = Scratch(2**27)
SPANS = {}


@dataclass(frozen=True)
class BatchConvolution:
    """The filters are packed anew for each pass, so no change to them can go unnoticed."""

    weight: np.ndarray
    """(outputs, inputs, side, side), in whole panels unless it has fewer inputs than one."""
    relu: bool
    pool: bool
    ceil: bool
    numbers: NumberFormat
    team: Team
    take: Allocator

    def forward(self, x: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output, and its masks."""
        (n, *size, inputs), side = x.shape, self.weight.shape[-1]
        span = 2 if side == 1 else SPANS.get(("f", size[0], inputs), 8 if inputs < PANEL else 6)
        y = self.take((n, *((length + self.ceil) >> self.pool for length in size), len(bias)), np.float32)
        masks = self.take((n, *size, len(bias) // LANES), BITS)
        tiles = _tiles(x, span, span - side + 1, self.pool, self.ceil)
        tiles[:, 2, 3:5] += side // 2
        with _FILTERS.lend() as take:
            kernel = replace(self._packed(self.weight, span, 1, take), bias=bias, relu=self.relu, pool=self.pool)
            self._run(kernel, x, tiles, y, masks=(None, _rows(masks)))
        return y, masks

    def input_gradient(self, gradient: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """In whole panels."""
        weight, span = self.weight.swapaxes(0, 1)[:, :, ::-1, ::-1], self._backward_span(masks, "b")
        if spare := -len(weight) % PANEL:
            weight = np.pad(weight, ((0, spare), (0, 0), (0, 0), (0, 0)))
        of_x = self.take((*masks.shape[:3], len(weight)), np.float32)
        tiles = _tiles(masks, span, span - weight.shape[-1] + 1)
        _point_at(gradient, masks, tiles[:, READS])
        with _FILTERS.lend() as take:
            kernel = self._packed(weight, span, BOOST, take)
            self._run(kernel, gradient, tiles, of_x, masks=(_rows(masks), None), unpool=self.pool)
        return of_x

    def weight_gradients(
        self, x: np.ndarray, gradient: np.ndarray, masks: np.ndarray, of_weight: np.ndarray
    ) -> np.ndarray:
        """Fill `of_weight`, and return the bias's gradient."""
        span, side = self._backward_span(masks, "w"), self.weight.shape[-1]
        tiles = _tiles(x, span, span - side + 1)
        tiles[:, 2] = tiles[:, 1]
        _point_at(gradient, masks, tiles[:, 1])
        maps = _rows(x), _rows(gradient), _rows(masks)
        return filter_gradients(maps, tiles, self.pool, span, self._numbers(x.shape[-1]), self.team, of_weight)

    def _backward_span(self, masks: np.ndarray, kind) -> int:
        return 2 if self.weight.shape[-1] == 1 else SPANS.get((kind, masks.shape[1]), 8 if masks.shape[1] > 30 else 6)

    def _numbers(self, inputs: int) -> NumberFormat:
        return self.numbers if inputs >= PANEL else this_processor().fp32

    def _packed(self, weight: np.ndarray, span: int, boost: float, take: Allocator) -> Winograd:
        outputs, inputs, side, _ = weight.shape
        numbers, gains = self._numbers(inputs), np.ones(-(-inputs // LANES) * LANES, np.float32)
        if numbers.rounds:
            gains = _input_norms(weight) * np.float32(boost)
        filters = pack_filters(weight, (gains[:inputs], np.ones(outputs, np.float32)), span, numbers, take, self.team)
        return Winograd(filters, span, span - side + 1, np.zeros(outputs, np.float32), False, False, gains=gains)

    def _run(self, kernel: Winograd, source: np.ndarray, tiles: np.ndarray, target: np.ndarray, **options) -> None:
        work = partial(kernel.convolve, _rows(source), tiles, _rows(target), **options)
        self.team.run(work, self.team.divide(len(tiles), TILES_WORTH_A_THREAD, len(kernel.filters)))


def _input_norms(weight: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("kcyx,kcyx->c", weight, weight)).clip(1e-12)


def _rows(maps: np.ndarray) -> np.ndarray:
    return maps.reshape(-1, maps.shape[-1])


def _tiles(maps: np.ndarray, span: int, stride: int, pool: bool = False, ceil: bool = False) -> np.ndarray:
    _, tiles = list_tiles(np.tile(maps.shape[1:3], (len(maps), 1)), span, stride, pool, ceil)
    return np.ascontiguousarray(tiles[:, [0, 1, 0]])


def _point_at(pooled: np.ndarray, masks: np.ndarray, squares: np.ndarray) -> None:
    _, height, width, _ = pooled.shape
    squares[:, 0] = squares[:, 0] // (masks.shape[1] * masks.shape[2]) * (height * width)
    squares[:, [1, 2, 5]] = height, width, width
