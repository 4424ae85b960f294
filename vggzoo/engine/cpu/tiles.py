"""Where the tiles of a convolution lie in its maps, and how far one convolution must be ahead of the next.

A tile is two squares, the one that it reads and the one that it writes. A square is six integers: its map's first
pixel among all the maps', the map's height and width, its own top and left, and the pixels from one row to the next.
"""

import numpy as np

from vggzoo.compiling import compiled, subroutine

READS, WRITES = 0, 1


@compiled
def list_tiles(sources: np.ndarray, span: int, stride: int, pool: bool, ceil: bool) -> tuple[np.ndarray, np.ndarray]:
    """From the maps' sizes: the sizes of their outputs, and the tiles in reading order, (tiles, 2, 6)."""
    targets, side, margin = (sources + ceil) >> pool, stride >> pool, (span - stride) // 2
    count = 0
    for rows, columns in targets:
        count += -(-rows // side) * -(-columns // side)
    tiles, tile, source, target = np.empty((count, 2, 6), np.int64), 0, 0, 0
    for index in range(len(sources)):
        (height, width), (rows, columns) = sources[index], targets[index]
        for y in range(0, rows, side):
            for x in range(0, columns, side):
                reads = source, height, width, (y << pool) - margin, (x << pool) - margin, width
                for at, written in enumerate((target, rows, columns, y, x, columns)):  # a whole row compiles slowly
                    tiles[tile, READS, at], tiles[tile, WRITES, at] = reads[at], written
                tile += 1
        source += height * width
        target += rows * columns
    return targets, tiles


@compiled
def tiles_of_band(
    maps: int, height: int, width: int, top: int, bottom: int, left: int, right: int, span: int, stride: int
) -> np.ndarray:
    """The tiles in that part of maps of one size that lie side by side, for a convolution that does not pool."""
    tiles, tile = np.empty((maps * -((top - bottom) // stride) * -((left - right) // stride), 2, 6), np.int64), 0
    for y in range(top, bottom, stride):
        for image in range(maps):
            for x in range(left, right, stride):
                for square, margin in enumerate(((span - stride) // 2, 0)):
                    for at, number in enumerate((image * width, height, width, y - margin, x - margin, maps * width)):
                        tiles[tile, square, at] = number
                tile += 1
    return tiles


@compiled
def keep_ahead(writes: np.ndarray, side: int, group: int, reads: np.ndarray, span: int, ends: np.ndarray) -> tuple:
    """One convolution `writes` the maps that the next `reads`, in bands of tiles that lie between `ends`.

    Returns the same for the first, in whole groups of tiles, and the most pixels that are ever in use at once.
    """
    earlier, most, tile = np.zeros(len(ends), np.int64), 0, 0
    for band in range(1, len(ends)):
        if ends[band] > ends[band - 1]:
            while tile < len(writes) and _pixels_above(writes[tile], 0) < _pixels_above(reads[ends[band] - 1], span):
                tile = min(tile + group, len(writes))
            most = max(most, _pixels_above(writes[tile - 1], side) - _pixels_above(reads[ends[band - 1]], 0))
        earlier[band] = tile
    return earlier, most


@subroutine
def _pixels_above(square: np.ndarray, row: int) -> int:
    """Of all the maps, above that row of the square."""
    return square[0] + min(max(square[3] + row, 0), square[1]) * square[2]


@subroutine
def locate(rows: np.ndarray, squares: np.ndarray, side: int, outside: np.ndarray, to: np.ndarray) -> None:
    """Note the address of each pixel in these squares. If `rows` are too few for all pixels, they are a ring."""
    origin, elsewhere, pitch = np.int64(rows.ctypes.data), np.int64(outside.ctypes.data), rows.strides[0]
    for at in range(len(squares)):
        first, height, width, y, x = squares[at, 0], squares[at, 1], squares[at, 2], squares[at, 3], squares[at, 4]
        for i in range(side):
            start = (first + (y + i) * squares[at, 5] + x) % len(rows)
            if 0 <= y + i < height and x >= 0 and x + side <= width and start + side <= len(rows):
                for j in range(side):
                    to[at, i * side + j] = origin + (start + j) * pitch
            else:
                for j in range(side):
                    inside = 0 <= y + i < height and 0 <= x + j < width
                    to[at, i * side + j] = origin + (start + j) % len(rows) * pitch if inside else elsewhere


@subroutine
def mark_edges(reads: np.ndarray, span: int, edges: np.ndarray) -> None:
    """For each pair of a tile's columns and then of its rows: minus infinity if its second lies outside the map."""
    pairs, margin = edges.shape[1] // 2, (span - edges.shape[1]) // 2
    for at in range(len(reads)):
        height, width, y, x = reads[at, 1], reads[at, 2], reads[at, 3], reads[at, 4]
        for pair in range(pairs):
            second = margin + 2 * pair + 1
            edges[at, pair] = 0 if x + second < width else -np.inf
            edges[at, pairs + pair] = 0 if y + second < height else -np.inf
