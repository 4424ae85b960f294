"""Where a convolution's tiles lie in maps of any sizes.

A square is five numbers: its map's first row among all the maps' pixels, the map's height and width, and its corner.
"""

import numpy as np

from vggzoo.compiling import compiled


@compiled
def list_tiles(sources: np.ndarray, span: int, stride: int, pool: bool, ceil: bool) -> tuple[np.ndarray, np.ndarray]:
    """From the maps' sizes: the sizes of their outputs, and for each tile the squares that it reads and writes."""
    targets, side, margin = (sources + ceil) >> pool, stride >> pool, (span - stride) // 2
    counts = (targets + side - 1) // side
    tiles = np.empty(((counts[:, 0] * counts[:, 1]).sum(), 2, 5), np.int64)
    tile, source, target = 0, 0, 0
    for index in range(len(sources)):
        (height, width), (rows, columns) = sources[index], targets[index]
        for y in range(0, rows, side):
            for x in range(0, columns, side):
                tiles[tile, 0] = source, height, width, (y << pool) - margin, (x << pool) - margin
                tiles[tile, 1] = target, rows, columns, y, x
                tile += 1
        source += height * width
        target += rows * columns
    return targets, tiles


@compiled
def locate(rows: np.ndarray, squares: np.ndarray, side: int, outside: np.ndarray, to: np.ndarray) -> None:
    """Note the address of each pixel in these squares."""
    origin, elsewhere = np.int64(rows.ctypes.data), np.int64(outside.ctypes.data)
    for square, (first, height, width, y, x) in enumerate(squares):
        for i in range(side):
            for j in range(side):
                inside = 0 <= y + i < height and 0 <= x + j < width
                address = origin + (first + (y + i) * width + x + j) * rows.strides[0]
                to[square, i * side + j] = address if inside else elsewhere


@compiled
def mark_edges(read: np.ndarray, span: int, edges: np.ndarray) -> None:
    """For each pair of a tile's columns and then of its rows: minus infinity if its second lies outside the map."""
    _, height, width, y, x = read
    pairs, margin = len(edges) // 2, (span - len(edges)) // 2
    for pair in range(pairs):
        second = margin + 2 * pair + 1
        edges[pair] = 0 if x + second < width else -np.inf
        edges[pairs + pair] = 0 if y + second < height else -np.inf
