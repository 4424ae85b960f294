"""Which pictures are copies of one another: resized, recompressed, cropped, turned, brightened, or of one burst.

No fixed distance tells. Two digits can be nearer than a photo is to its own crop, so a pair is judged against its
neighbourhood: the nearer it is than the pictures around it, the less its pixels have to agree.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from vggzoo.data.images import Reading, UnreadableImage, read_scaled
from vggzoo.parallel import run_ahead, thread_count, workers
from vggzoo.splits.alignment import SIDE, agreement
from vggzoo.splits.splitter import components, link, members_of

_NEIGHBOURHOOD = 50  # pictures
_FARTHEST = 0.65  # a copy's squared distance, as a share of its neighbourhood's
_FARTHEST_UNCONFIRMED = 0.3  # the same, where there are no pixels to confirm it
_MISSES = 2  # neighbours that prove to be no copies, before a picture is left alone
_BATCH = 32
_EXPORTED = re.compile(r"(.+_(?:jpe?g|png|bmp|webp|tiff?))\.rf\.\w+\.\w+", re.IGNORECASE)  # by Roboflow

_WIDTH = 512
_CELL, _CELLS_SEARCHED = 512, 8
_BLOCK = _CELL * _CELLS_SEARCHED


def find_copies(
    files: Sequence[Path], contents: Sequence[bytes], reading: Reading, descriptors: np.ndarray | None = None
) -> np.ndarray:
    """A number for each file, which its copies share. `contents` are the files' hashes.

    Neighbours are found by `descriptors` or, without any, by the pictures' colours and layout.
    """
    identical = link(contents)
    distinct = np.unique(identical, return_index=True)[1]
    alike = np.arange(len(distinct))
    if len(distinct) > 3:
        with workers(thread_count()) as pool:
            thumbnails = _Thumbnails([files[row] for row in distinct], reading, pool)
            rows = thumbnails.sketches() if descriptors is None else shortened(descriptors)[distinct]
            alike = _confirmed(*_neighbours(rows), thumbnails, pool)
    return link(alike[identical].tolist(), _named_origins(files))


def find_copies_among_rows(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The same where there are no pictures: rows that are far nearer to one another than to those around them.

    So many that they fill a neighbourhood, or most of a class, are taken for a cluster of distinct rows.
    """
    if len(rows) <= 3:
        return np.arange(len(rows))
    found, distances = _neighbours(shortened(rows))
    ones, ranks = np.nonzero(distances < _FARTHEST_UNCONFIRMED)
    sets = components(len(rows), ones, found[ones, ranks])
    clusters = np.bincount(sets) > _NEIGHBOURHOOD
    for own in (sets[column > 0] for column in targets.T):
        clusters |= np.bincount(own, minlength=len(clusters)) > len(own) / 2
    return np.where(clusters[sets], len(rows) + np.arange(len(rows)), sets)


def _neighbours(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's neighbours, and their squared distances as shares of that across the wider neighbourhood."""
    found, distances = nearest(rows, min(_NEIGHBOURHOOD, len(rows) // 2 + 1))
    reach = np.where(np.isfinite(distances), distances, 0).max(axis=1) + 1e-12
    return found, distances / np.maximum(reach[:, None], reach[found])


def _confirmed(found: np.ndarray, distances: np.ndarray, thumbnails: "_Thumbnails", pool: Executor) -> np.ndarray:
    """Every picture is compared with its nearest neighbour, then with its second, and so on while it finds copies."""
    count = len(found)
    sets, misses, tried = np.arange(count), np.zeros(count, int), np.zeros(0, int)
    for others, distance in zip(found.T, distances.T, strict=True):
        needed = distance / _FARTHEST
        ones = np.flatnonzero((needed < 1) & (misses < _MISSES) & (sets != sets[others]))
        numbers = np.minimum(ones, others[ones]) * count + np.maximum(ones, others[ones])
        _, first = np.unique(numbers, return_index=True)
        if len(new := ones[first[~np.isin(numbers[first], tried)]]):
            tried, pairs = np.union1d(tried, numbers), np.stack([new, others[new]])
            thumbnails.read(pairs)
            batches = np.array_split(pairs, -(-len(new) // _BATCH), axis=1)
            agreed = np.concatenate(list(pool.map(lambda batch: agreement(*thumbnails.grey[batch]), batches)))
            sets = components(count, *sets[pairs[:, agreed > needed[new]]])[sets]
        misses[ones] += sets[ones] != sets[others[ones]]
    return sets


class _Thumbnails:
    """Each is read when it is first needed. A picture that cannot be read is black, which agrees with nothing."""

    def __init__(self, files: Sequence[Path], reading: Reading, pool: Executor) -> None:
        self._files, self._pool = files, pool
        self._read = partial(read_scaled, as_stored=reading.as_stored, ranges=reading.ranges, draft=True)
        self.grey, self._known = np.zeros((len(files), SIDE, SIDE), np.uint8), np.zeros(len(files), bool)

    def read(self, rows: np.ndarray) -> None:
        for _ in self._in_colour(np.unique(rows[~self._known[rows]])):
            pass

    def sketches(self) -> np.ndarray:
        return np.concatenate([shortened(_sketches(batch)) for batch in self._in_colour(np.arange(len(self.grey)))])

    def _in_colour(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        batches = (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
        return run_ahead(self._pool, lambda batch: np.stack(list(map(self._one, batch))), batches, 2 * thread_count())

    def _one(self, row: int) -> np.ndarray:
        try:
            image = Image.fromarray(self._read(self._files[row], [SIDE])[0])
        except UnreadableImage:
            image = Image.new("RGB", (SIDE, SIDE))
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        self.grey[row], self._known[row] = np.asarray(image.convert("L")), True
        return np.asarray(image)


def _sketches(pictures: np.ndarray) -> np.ndarray:
    """A descriptor that needs no net and that alterations change little: the colours and layout of the middle."""
    count, places = len(pictures), np.linspace(-1, 1, SIDE)
    weights = np.clip(1 - np.hypot(places, places[:, None]) / 0.95, 0, 0.5)
    brightness = pictures.mean(axis=3).reshape(count, -1) @ weights.ravel() / weights.sum()
    red, green, blue = np.moveaxis(pictures, 3, 0) / (1 + brightness[:, None, None]).astype(np.float32)
    total = red + green + blue
    hues = 0.5 + np.stack([2.2 * (red - green), 0.75 * (red + green - 2 * blue)]) / (total + 0.15)
    bins = np.ravel_multi_index((16 * np.stack([total / 7.2, *hues])).astype(int), (16,) * 3, mode="clip")
    counts = np.reshape([np.bincount(one.ravel(), weights.ravel(), 16**3) for one in bins], (count, 16, 16, 16))
    colours = np.sqrt(gaussian_filter(counts / weights.sum(), (0, 0.8, 0.6, 0.6))).reshape(count, -1)
    layout = gaussian_filter(total, (0, 5, 5))[:, 12:-11:5, 12:-11:5]
    layout = (layout + layout[:, :, ::-1]).reshape(count, -1)
    layout -= layout.mean(axis=1, keepdims=True)
    layout *= 0.35 / (np.linalg.norm(layout, axis=1, keepdims=True) + 1e-3)
    return np.hstack([colours, layout], dtype=np.float32)


def _named_origins(files: Sequence[Path]) -> list[Hashable | None]:
    """The picture that a file's name says it was made from. A name that very many share, as `image`, tells nothing."""
    names = [(file.parent.name, found[1]) if (found := _EXPORTED.fullmatch(file.name)) else None for file in files]
    counts = Counter(names)
    return [name if counts[name] <= _NEIGHBOURHOOD else None for name in names]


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
