"""A 1×1, 3×3 or 5×5 convolution with its bias, ReLU and pooling, over maps of any sizes, by Winograd's method.

The tiles of all the maps form one list, which is worked through in chunks that stay in the cache: transform the
inputs, and then, for each panel of output channels, multiply at every point and transform back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from vggzoo.compiling import compiled, if_given
from vggzoo.engine.cpu.isa import PANEL, format_of
from vggzoo.engine.cpu.memory import Scratch
from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.products import multiply
from vggzoo.engine.cpu.rounding import NOTES, round_tile
from vggzoo.engine.cpu.simd import LANES, Constant, constant
from vggzoo.engine.cpu.tiles import MASKS, READS, WRITES, keep_ahead, list_tiles, locate, mark_edges
from vggzoo.engine.cpu.transforms import finish_rows, transform_columns, transform_input
from vggzoo.parallel import Team

_BAND_BYTES = 2**21
TILES_WORTH_A_THREAD = 24
_UNPOOLED, _POOLED = constant(1), constant(2)
_BUFFERS, _RINGS = Scratch(), Scratch()


@dataclass(frozen=True)
class Winograd:
    filters: np.ndarray
    """As `products.filters_shape` says."""
    span: int
    stride: int
    bias: np.ndarray
    relu: bool
    pool: bool
    ceil: bool = False
    """Whether pooling keeps an odd last row or column, as Caffe's does."""
    gains: np.ndarray | None = None
    """What the input's channels are multiplied by, if they do not come balanced."""

    def __call__(self, source: Maps, team: Team) -> Maps:
        return in_bands([self], source, team)

    @property
    def side(self) -> int:
        """Of the square that a tile writes."""
        return self.stride >> self.pool

    @property
    def group(self) -> int:
        """The tiles that are multiplied together."""
        return format_of(self.filters).product_tile[0]

    def chunk(self, inputs: int) -> int:
        """Small filters stay in the cache beside a few tiles. Large ones are read from memory once for each chunk."""
        return self.group * math.ceil(min(inputs, 512) / 5 / self.group)

    def convolve(
        self,
        source: np.ndarray,
        tiles: np.ndarray,
        target: np.ndarray,
        part: slice,
        panels: slice,
        masks: tuple[np.ndarray | None, np.ndarray | None] = (None, None),
        unpool: bool = False,
    ) -> None:
        """The `masks` are those that the source is read through, and those that are written with the target."""
        points, vectors, chunk = self.span**2, math.ceil(source.shape[1] / LANES), self.chunk(source.shape[1])
        layer = self.filters, *map(constant, (self.span, self.stride)), self.group, self.bias, self.relu, self.pool
        with _BUFFERS.lend() as take:
            buffers = (  # odd lengths keep their rows from falling on the same cache sets
                take((points, chunk | 1, vectors * LANES), self.filters.dtype),
                take((chunk, points | 1, PANEL), np.float32),
                take((max(vectors, PANEL // LANES), points | 1, LANES), np.float32),
                take((math.ceil(points / LANES) * LANES, LANES), np.float32),
            )
            reading = source, self.gains, int(unpool), *masks
            _convolve(*reading, tiles[part], panels.start, panels.stop, *layer, *buffers, target)


def in_bands(layers: Sequence[Winograd], source: Maps, team: Team) -> Maps:
    """The layers take turns, a band of tiles each. So the maps between them are only rings, which stay in the cache."""
    # This runs under the interpreter's lock, with cold caches, so it leaves what it can to compiled code.
    sizes, tiles, last = source.sizes, [], layers[-1]
    for layer in layers:
        sizes, listed = list_tiles(sizes, layer.span, layer.stride, layer.pool, layer.ceil)
        tiles.append(listed)
    target, count, channels = Maps.empty(sizes, len(last.bias)), len(tiles[-1]), len(last.bias)

    in_a_band = max(_BAND_BYTES // (last.stride**2 * channels * 4), last.chunk(channels)) * team.size
    bands = math.ceil(count / in_a_band) if len(layers) > 1 else 1
    ends = [np.append(np.arange(bands) * count // bands // last.group * last.group, count)]
    rings: list[tuple[int, int]] = []
    for at in reversed(range(len(layers) - 1)):
        layer, writes, reads = layers[at], tiles[at][:, WRITES], tiles[at + 1][:, READS]
        earlier, pixels = keep_ahead(writes, layer.side, layer.group, reads, layers[at + 1].span, ends[0])
        ends.insert(0, earlier)
        rings.insert(0, (pixels, len(layer.bias)))

    with _RINGS.lend() as take:
        maps = [source.rows, *(take(ring, np.float32) for ring in rings), target.rows]
        for band, (at, layer) in product(range(bands), enumerate(layers)):
            if len(some := tiles[at][ends[at][band] : ends[at][band + 1]]):
                work = partial(layer.convolve, maps[at], some, maps[at + 1])
                team.run(work, team.divide(len(some), TILES_WORTH_A_THREAD, len(layer.filters)))
    return target


@compiled
def _convolve(
    source: np.ndarray,
    gains: np.ndarray | None,
    unpool: int,
    source_masks: np.ndarray | None,
    target_masks: np.ndarray | None,
    tiles: np.ndarray,
    first_panel: int,
    end_panel: int,
    filters: np.ndarray,
    span: Constant,
    stride: Constant,
    group: int,
    bias: np.ndarray,
    relu: bool,
    pool: bool,
    factors: np.ndarray,
    products: np.ndarray,
    spare: np.ndarray,
    squares: np.ndarray,
    target: np.ndarray,
) -> None:
    # Pixels outside a map are read from `padding` and written to `discard`, so no tile is a special case.
    padding, discard = np.zeros(factors.shape[2], np.float32), np.empty(target.shape[1], np.float32)
    floor, unrounded = np.full(1, 0 if relu else -np.inf, np.float32), spare[: factors.shape[2] // LANES]
    steps = filters.shape[3] - 2 * (filters.itemsize == 2)  # the source may have more channels
    size = group * math.ceil(len(tiles) / group / math.ceil(len(tiles) / len(products)))  # so that no chunk is short
    factors[:, len(tiles) : size] = 0  # rows that only fill up a group
    inputs, outputs = np.zeros((size + 1, len(factors)), np.int64), np.zeros((size, len(factors)), np.int64)
    notes, edges = np.zeros((size, NOTES, len(squares)), np.float32), np.zeros((size, len(stride)), np.float32)
    bits = np.zeros_like(outputs)
    reading, writing = if_given(source_masks, bits), if_given(target_masks, bits)

    for start in range(0, len(tiles), size):
        chunk = tiles[start : start + size]
        locate(source, chunk[:, READS], len(span), unpool, padding, inputs)
        if source_masks is not None:
            locate(source_masks, chunk[:, MASKS], len(span), 0, padding, bits)
        if target_masks is not None:
            locate(target_masks, chunk[:, MASKS], len(stride), 0, discard, bits)
        for tile in range(len(chunk)):
            transform_input(span, inputs, tile, gains, reading, unrounded, squares, factors)
            if factors.itemsize == 2:
                round_tile(span, unrounded, squares, factors, notes, tile)
        locate(target, chunk[:, WRITES], len(stride) >> pool, 0, discard, outputs)
        if pool:
            mark_edges(chunk[:, READS], len(span), edges)
        for panel in range(first_panel, end_panel):
            multiply(factors, notes, math.ceil(len(chunk) / group), filters, panel, steps, products)
            for tile in range(len(chunk)):
                transform_columns(span, stride, products, tile, spare)
                if pool:
                    finish_rows(span, stride, _POOLED, spare, tile, panel, edges, bias, floor, outputs, writing)
                else:
                    finish_rows(span, stride, _UNPOOLED, spare, tile, panel, edges, bias, floor, outputs, writing)
