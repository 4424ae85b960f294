"""A 1×1, 3×3 or 5×5 convolution with its bias, ReLU and pooling, over maps of any sizes, by Winograd's method.

The tiles of all the maps form one list, which is worked through in chunks that stay in the cache: transform the
inputs, and then, for each panel of output channels, multiply at every point and transform back.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from vggzoo.compiling import compiled, subroutine
from vggzoo.engine.cpu.isa import PANEL, format_of
from vggzoo.engine.cpu.memory import Scratch
from vggzoo.engine.cpu.ops import Maps
from vggzoo.engine.cpu.products import multiply
from vggzoo.engine.cpu.rounding import NOTES, round_tile
from vggzoo.engine.cpu.simd import LANES, VECTOR, Constant, constant
from vggzoo.engine.cpu.tiles import READS, WRITES, keep_ahead, list_tiles, locate, mark_edges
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

    def convolve(self, source: np.ndarray, tiles: np.ndarray, target: np.ndarray, part: slice, panels: slice) -> None:
        with self.lend(source.shape[1], panels) as (layer, buffers):
            _convolve(source, tiles[part], target, layer, buffers)

    @contextmanager
    def lend(self, inputs: int, panels: slice) -> Iterator[tuple["Layer", "Buffers"]]:
        """What `convolve_chunk` needs, to make those panels from maps of so many channels."""
        points, vectors, chunk = self.span**2, math.ceil(inputs / LANES), self.chunk(inputs)
        floor = np.full(1, 0 if self.relu else -np.inf, np.float32)
        sides = constant(self.span), constant(self.stride)
        with _BUFFERS.lend() as take:
            yield (
                Layer(self.filters, panels.start, panels.stop, *sides, self.group, self.bias, floor, self.pool),
                Buffers(  # odd lengths keep their rows from falling on the same cache sets
                    take((points, chunk | 1, vectors * LANES), self.filters.dtype),
                    take((chunk, points | 1, PANEL), np.float32),
                    take((max(vectors, PANEL // LANES), points | 1, LANES), np.float32),
                    take((math.ceil(points / LANES) * LANES, LANES), np.float32),
                ),
            )


class Layer(NamedTuple):
    """A `Winograd`, or some of its panels, as compiled code takes it."""

    filters: np.ndarray
    first_panel: int
    end_panel: int
    span: Constant
    stride: Constant
    group: int
    bias: np.ndarray
    floor: np.ndarray
    pool: bool


class Buffers(NamedTuple):
    factors: np.ndarray
    products: np.ndarray
    spare: np.ndarray
    squares: np.ndarray


class Chunk(NamedTuple):
    """For each tile of a chunk. Pixels outside a map are read from `padding` and written to `discard`."""

    inputs: np.ndarray
    outputs: np.ndarray
    """Both hold the addresses of pixels."""
    edges: np.ndarray
    notes: np.ndarray
    padding: np.ndarray
    discard: np.ndarray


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
def _convolve(source: np.ndarray, tiles: np.ndarray, target: np.ndarray, layer: Layer, buffers: Buffers) -> None:
    chunk = empty_chunk(len(tiles), layer, buffers)
    for start in range(0, len(tiles), len(chunk.outputs)):
        some = tiles[start : start + len(chunk.outputs)]
        locate(source, some[:, READS], len(layer.span), chunk.padding, chunk.inputs)
        locate(target, some[:, WRITES], len(layer.stride) >> layer.pool, chunk.discard, chunk.outputs)
        if layer.pool:
            mark_edges(some[:, READS], len(layer.span), chunk.edges)
        convolve_chunk(len(some), chunk, layer, buffers, None, None, None)


@subroutine
def empty_chunk(tiles: int, layer: Layer, buffers: Buffers) -> Chunk:
    """Of the size that divides so many tiles evenly, so that no chunk is short."""
    points, _, channels = buffers.factors.shape
    size = layer.group * math.ceil(tiles / layer.group / math.ceil(tiles / len(buffers.products)))
    buffers.factors[:, tiles:size] = 0  # rows that only fill up a group
    discard = np.empty(len(layer.bias) + LANES, np.float32)
    return Chunk(
        np.zeros((size + 1, points), np.int64),
        np.zeros((size, points), np.int64),
        np.zeros((size, len(layer.stride)), np.float32),
        np.zeros((size, NOTES, len(buffers.squares)), np.float32),
        np.zeros(channels, np.float32),
        discard[-np.int64(discard.ctypes.data) % VECTOR // 4 :],
    )


@subroutine
def convolve_chunk(
    tiles: int,
    chunk: Chunk,
    layer: Layer,
    buffers: Buffers,
    gains: np.ndarray | None,
    input_masks: np.ndarray | None,
    output_masks: np.ndarray | None,
) -> None:
    """The `gains` and the masks are for training, and are as `transforms.py` takes them.

    With `gains`, the maps are a whole batch's, and too large to be kept in the cache.
    """
    filters, first_panel, end_panel, span, stride, group, bias, floor, pool = layer
    (factors, products, spare, squares), (inputs, outputs, edges, notes, _, _) = buffers, chunk
    unrounded = spare[: factors.shape[2] // LANES]
    steps = filters.shape[3] - 2 * (filters.itemsize == 2)  # the source may have more channels
    for tile in range(tiles):
        transform_input(span, inputs, tile, 0, gains, input_masks, unrounded, squares, factors)
        if factors.itemsize == 2:
            round_tile(span, unrounded, squares, factors, notes, tile)
    for panel in range(first_panel, end_panel):
        multiply(factors, notes, math.ceil(tiles / group), filters, panel, steps, products)
        for tile in range(tiles):
            transform_columns(span, stride, products, tile, spare)
            if pool:
                finish_rows(span, stride, _POOLED, spare, tile, panel, edges, bias, floor, outputs, output_masks, gains)
            else:
                finish_rows(
                    span, stride, _UNPOOLED, spare, tile, panel, edges, bias, floor, outputs, output_masks, gains
                )
