"""Each row's nearest others, in a time that grows with the rows and not with their square."""

from functools import cache

import numpy as np

from vggzoo.splits.splitter import members_of

_WIDTH = 512
_CELL, _CELLS_SEARCHED = 512, 8
_BLOCK = _CELL * _CELLS_SEARCHED


def shortened(rows: np.ndarray) -> np.ndarray:
    """Rows of at most 512 numbers whose distances are in the same proportions, to within a few per cent."""
    return rows @ _projection(rows.shape[1]) if rows.shape[1] > _WIDTH else np.array(rows, np.float32)


@cache
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, _WIDTH), np.float32)


def nearest(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` other rows that are nearest to each, nearest first, and their squared distances.

    Up to 4,096 rows, every pair is compared. More are sorted into cells by k-means, and each row is compared with those
    in the eight cells nearest to it. Where those hold too few, the last distances are infinite.
    """
    rows = rows - rows.mean(axis=0)
    found, distances = np.zeros((len(rows), count), np.int32), np.full((len(rows), count), np.inf, np.float32)
    cells = _nearest_cells(rows) if len(rows) > _BLOCK else np.zeros((len(rows), 1), int)
    for members, visitors in zip(members_of(cells[:, 0], cells.max() + 1), members_of(cells), strict=True):
        members = members[:_BLOCK]  # only rows that are all but equal crowd a cell so
        for start in range(0, len(visitors), _CELL):
            some = visitors[start : start + _CELL]
            new = _distances(rows[some], rows[members])
            new[some[:, None] == members] = np.inf
            merged = np.hstack([distances[some], new])
            numbers = np.hstack([found[some], np.broadcast_to(members.astype(np.int32), new.shape)])
            best = np.argpartition(merged, count - 1, axis=1)[:, :count]
            found[some], distances[some] = np.take_along_axis(numbers, best, 1), np.take_along_axis(merged, best, 1)
    order = np.argsort(distances, axis=1, kind="stable")
    return np.take_along_axis(found, order, 1), np.take_along_axis(distances, order, 1)


def _nearest_cells(rows: np.ndarray) -> np.ndarray:
    """(rows, 8), a row's own cell first."""
    centres = rows[np.random.default_rng(0).choice(len(rows), len(rows) // _CELL, replace=False)]
    for _ in range(3):
        blocks = (_distances(rows[start : start + _BLOCK], centres) for start in range(0, len(rows), _BLOCK))
        cells = np.concatenate([block.argsort(axis=1)[:, :_CELLS_SEARCHED].copy() for block in blocks])
        for cell, members in enumerate(members_of(cells[:, 0])):
            if len(members):
                centres[cell] = rows[members].mean(axis=0)
    return cells


def _distances(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = (-2 * ones) @ others.T
    squares += np.vecdot(ones, ones)[:, None]
    squares += np.vecdot(others, others)
    return squares.clip(0, out=squares)
