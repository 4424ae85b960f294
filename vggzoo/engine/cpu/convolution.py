"""A convolution that learns, with its ReLU and pooling, on a whole batch: forward, and back to both its factors.

Maps are (n, height, width, channels). The forward pass leaves masks: a bit for each output before pooling, which is
set if ReLU and pooling let its gradient through. The backward kernels read the gradient through those, so the
gradient before pooling never exists.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.filter_gradients import by_winograd, directly
from vggzoo.engine.cpu.filters import pack_filters
from vggzoo.engine.cpu.grid import Grid, Places, locate_in_grid
from vggzoo.engine.cpu.isa import PANEL, NumberFormat, this_processor
from vggzoo.engine.cpu.memory import Allocator, Scratch
from vggzoo.engine.cpu.simd import BITS, LANES, finish_stores
from vggzoo.engine.cpu.trunk import BOOST
from vggzoo.engine.cpu.winograd import TILES_WORTH_A_THREAD, Buffers, Layer, Winograd, convolve_chunk, empty_chunk
from vggzoo.parallel import Team

_FILTERS = Scratch(2**27)
_LEAST_NORM = 1e-12


@dataclass(frozen=True)
class BatchConvolution:
    """The filters are packed anew for each pass, so no change to them can go unnoticed."""

    weight: np.ndarray
    """(outputs, inputs, side, side), in whole panels unless it has fewer inputs than one."""
    relu: bool
    pool: bool
    """It drops an odd last row or column."""
    numbers: NumberFormat
    team: Team
    take: Allocator

    def forward(self, x: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The output, and its masks. Large tiles would flip more of those, except where nothing is rounded."""
        n, height, width, inputs = x.shape
        y = self.take((n, height >> self.pool, width >> self.pool, len(bias)), np.float32)
        masks = self.take((n, height, width, len(bias) // LANES), BITS)
        grid = self._grid(x, 8 if inputs < PANEL else 6)
        places = grid.places(x, with_margin=True), grid.places(y, pooled=self.pool, step=1 + self.pool)
        norms = np.sqrt(_squares_by_input(self.weight))
        self._convolve(_forward, self.weight, norms, (bias, self.relu, self.pool), grid, *places, grid.places(masks))
        return y, masks

    def input_gradient(self, gradient: np.ndarray, masks: np.ndarray, mosaic: bool) -> np.ndarray:
        """In whole panels. In a `mosaic`, a picture's may be lost in the rounding of a far larger one."""
        weight, flat = self.weight.swapaxes(0, 1)[:, :, ::-1, ::-1], _flat(self.weight)
        if spare := -len(weight) % PANEL:
            weight = np.pad(weight, ((0, spare), (0, 0), (0, 0), (0, 0)))
        of_x, norms = self.take((*masks.shape[:3], len(weight)), np.float32), np.sqrt(np.einsum("ij,ij->i", flat, flat))
        grid = self._grid(masks, 8)
        grid = grid.as_mosaic() if mosaic else grid
        places = grid.places(gradient, True, self.pool), grid.places(of_x), grid.places(masks, with_margin=True)
        self._convolve(
            _backward, weight, norms * BOOST, (np.zeros(len(weight), np.float32), False, False), grid, *places
        )
        return of_x

    def weight_gradient(self, x: np.ndarray, gradient: np.ndarray, masks: np.ndarray, to: np.ndarray) -> np.ndarray:
        """Fills `to`, which is like the weights, and returns the bias's gradient."""
        if x.shape[3] < PANEL:
            return directly(x, gradient, masks, self.pool, self.team, self.take, to)
        grid = self._grid(x, 8).as_mosaic()
        places = grid.places(x, with_margin=True), grid.places(gradient, pooled=self.pool), grid.places(masks)
        return by_winograd(places, len(grid), self.numbers, self.team, to)

    def _grid(self, maps: np.ndarray, span: int) -> Grid:
        (n, height, width, _), side = maps.shape, self.weight.shape[2]
        return Grid(n, height, width, 2 if side == 1 else span - side + 1, side // 2)

    def _convolve(
        self,
        drive: Callable[..., None],
        weight: np.ndarray,
        norms: np.ndarray,
        ending: tuple[np.ndarray, bool, bool],
        grid: Grid,
        *places: Places,
    ) -> None:
        """Channels share a scale when they are rounded. So each is first multiplied by the norm of its weights."""
        (outputs, inputs), span = weight.shape[:2], grid.stride + 2 * grid.margin
        numbers = self.numbers if inputs >= PANEL else this_processor().fp32
        gains = norms.clip(_LEAST_NORM) if numbers.rounds else np.ones(inputs + -inputs % LANES, np.float32)

        def work(tiles: slice, panels: slice) -> None:
            with kernel.lend(inputs, panels) as lent:
                drive(*places, tiles.start, tiles.stop, gains, *lent)

        with _FILTERS.lend() as take:
            filters = pack_filters(weight, gains[:inputs], np.ones(outputs, np.float32), span, numbers, take, self.team)
            kernel = Winograd(filters, span, grid.stride, *ending)
            self.team.run(work, self.team.divide(len(grid), TILES_WORTH_A_THREAD, len(filters)))


def _flat(weight: np.ndarray) -> np.ndarray:
    """A row for each output, in the order of its memory."""
    return (weight if weight.flags.c_contiguous else weight.transpose(0, 2, 3, 1)).reshape(len(weight), -1)


def _squares_by_input(weight: np.ndarray) -> np.ndarray:
    squares, inputs = np.einsum("ij,ij->j", *[_flat(weight)] * 2), weight.shape[1]
    return squares.reshape(inputs, -1).sum(1) if weight.flags.c_contiguous else squares.reshape(-1, inputs).sum(0)


@compiled
def _forward(
    x: Places, y: Places, masks: Places, first: int, end: int, gains: np.ndarray, layer: Layer, buffers: Buffers
) -> None:
    chunk = empty_chunk(end - first, layer, buffers)
    bits = np.empty_like(chunk.outputs)
    for start in range(first, end, len(bits)):
        tiles = min(len(bits), end - start)
        locate_in_grid(x, start, tiles, chunk.padding, chunk.inputs)
        locate_in_grid(y, start, tiles, chunk.discard, chunk.outputs)
        locate_in_grid(masks, start, tiles, chunk.discard, bits)
        convolve_chunk(tiles, chunk, layer, buffers, gains, None, bits)
    finish_stores(end)


@compiled
def _backward(
    of_y: Places, of_x: Places, masks: Places, first: int, end: int, gains: np.ndarray, layer: Layer, buffers: Buffers
) -> None:
    chunk = empty_chunk(end - first, layer, buffers)
    bits = np.zeros_like(chunk.inputs)
    for start in range(first, end, len(chunk.outputs)):
        tiles = min(len(chunk.outputs), end - start)
        locate_in_grid(of_y, start, tiles, chunk.padding, chunk.inputs)
        locate_in_grid(of_x, start, tiles, chunk.discard, chunk.outputs)
        locate_in_grid(masks, start, tiles, chunk.padding, bits)
        convolve_chunk(tiles, chunk, layer, buffers, gains, bits, None)
    finish_stores(end)
