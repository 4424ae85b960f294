"""Which pictures are copies of one another: resized, recompressed, cropped, turned, brightened, or of one burst.

No fixed distance tells. Two digits can be nearer than a photo is to its own crop, so a pair is judged against its
neighbourhood: the nearer it is than the pictures around it, the less its pixels have to agree.
"""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # which loads its parts when they are used
from PIL import Image

from vggzoo.data.files import Content, contents_of
from vggzoo.data.images import Reading, UnreadableImage
from vggzoo.data.samples import Dataset, Sample
from vggzoo.parallel import run_ahead, thread_count, workers_for_numpy
from vggzoo.splits.alignment import SIDE, agreement, standardised
from vggzoo.splits.splitter import components, link, members_of

_NEIGHBOURHOOD = 50  # pictures
_FARTHEST = 0.65  # a copy's squared distance, as a share of its neighbourhood's
_FARTHEST_UNCONFIRMED = 0.3  # the same, where there are no pixels to confirm it
_MISSES = 2  # neighbours that prove to be no copies, before a picture is left alone
_CERTAIN = 0.4  # an agreement that will do at any distance, and the least where brightness alone suggests a pair
_LEAST_IN_A_SCENE, _SMALLEST_SCENE = 0.95, 8
_BATCH = 32
_BLACK = 20  # levels
_EXPORTED = re.compile(r"(.+_(?:jpe?g|png|bmp|webp|tiff?))\.rf\.\w+\.\w+", re.IGNORECASE)  # by Roboflow

_WIDTH = 512
_CELL, _CELLS_SEARCHED = 512, 8
_BLOCK = _CELL * _CELLS_SEARCHED


def find_copies(
    files: Sequence[Path],
    contents: Sequence[bytes],
    labels: Sequence[Hashable],
    reading: Reading,
    descriptors: np.ndarray | None = None,
) -> np.ndarray:
    """A number for each file, which its copies share. `contents` are the files' hashes.

    Neighbours are found by colours and layout, and then by `descriptors` or, without any, by brightness alone. Each
    finds copies that the other misses.
    """
    identical = link(contents)
    distinct = np.unique(identical, return_index=True)[1]
    alike = np.arange(len(distinct))
    if len(distinct) > 3:
        with workers_for_numpy(thread_count()) as pool:
            batches = ([files[row] for row in distinct[at : at + _BATCH]] for at in range(0, len(distinct), _BATCH))
            looks = run_ahead(pool, partial(_look_at, reading), batches, 2 * thread_count())
            thumbnails, in_colour, in_grey = map(np.concatenate, zip(*looks, strict=True))
            search = _Search(thumbnails, pool)
            second = (in_grey, _CERTAIN) if descriptors is None else (shortened(descriptors)[distinct], 0)
            lists = [(*_neighbours(rows), least) for rows, least in [(in_colour, 0), second]]
            alike = search.sets(lists)
            if (in_scenes := _are_scenes(alike, link(labels)[distinct])).any():
                alike = search.sets([(*own, np.where(in_scenes, _LEAST_IN_A_SCENE, least)) for *own, least in lists])
    return link(alike[identical].tolist(), _named_origins(files, labels))


def copies_in(dataset: Dataset, contents: Sequence[Content], reading: Reading) -> dict[str, int]:
    """`find_copies` by path, for a data set that has each picture once."""
    samples, hashes = dataset.samples, [content.sha256 for content in contents]
    sets = find_copies(list(map(dataset.file, samples)), hashes, [sample.label for sample in samples], reading)
    return {sample.path: number for sample, number in zip(samples, sets.tolist(), strict=True)}


def leaks(train: Sequence[Sample], held_out: Sequence[Sample], copies: Mapping[str, int]) -> frozenset[str]:
    """The paths of the held-out pictures that have a copy, or their group, in training."""
    groups = groups_of([*train, *held_out], copies)
    return frozenset(one.path for one in compress(held_out, np.isin(groups[len(train) :], groups[: len(train)])))


def leaks_into(scored: Dataset, reading: Reading) -> frozenset[str]:
    """`leaks` from a data set's `train` into its pictures to score."""
    if not scored.train:
        return frozenset()
    both = replace(scored, samples=tuple({one.path: one for one in (*scored.train, *scored.samples)}.values()))
    contents = contents_of(list(map(both.file, both.samples)))
    return leaks(scored.train, scored.samples, copies_in(both, contents, reading))


def groups_of(samples: Sequence[Sample], copies: Mapping[str, int]) -> np.ndarray:
    return link(*zip(*((sample.path, sample.group, copies.get(sample.path)) for sample in samples), strict=True))


def find_copies_among_rows(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`find_copies` where there are no pictures: rows that are far nearer to one another than to those around them.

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


def shortened(rows: np.ndarray) -> np.ndarray:
    """Rows of at most 512 numbers whose distances are in the same proportions, to within a few per cent."""
    return rows @ _projection(rows.shape[1]) if rows.shape[1] > _WIDTH else np.array(rows, np.float32)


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


def _neighbours(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's neighbours, and their squared distances as shares of that across the wider neighbourhood."""
    found, distances = nearest(rows, min(_NEIGHBOURHOOD, len(rows) // 2 + 1))
    reach = np.where(np.isfinite(distances), distances, 0).max(axis=1) + 1e-12
    return found, distances / np.maximum(reach[:, None], reach[found])


def _are_scenes(sets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each picture, whether its set mixes classes as those of a fixed camera do, which share a background."""
    flags = np.zeros(len(sets), bool)
    for members in members_of(sets):
        if len(members) >= _SMALLEST_SCENE:
            flags[members] = len(members) - max(Counter(labels[members]).values()) >= 3
    return flags


class _Search:
    """Joins the pictures whose pixels confirm what their distance suggests. No pair is compared twice."""

    def __init__(self, thumbnails: np.ndarray, pool: Executor) -> None:
        self._thumbnails, self._pool = thumbnails, pool
        self._known: dict[tuple[int, int], float] = {}

    def sets(self, lists: Sequence[tuple[Any, ...]]) -> np.ndarray:
        """Every picture is compared with its nearest neighbour, then with its second, and so on while it finds copies.

        Each list has the neighbours, their distances, and the least agreement that will do.
        """
        sets = np.arange(len(self._thumbnails))
        for found, distances, least in lists:
            misses = np.zeros(len(sets), int)
            for others, distance in zip(found.T, distances.T / _FARTHEST, strict=True):
                needed = np.maximum(np.minimum(distance, _CERTAIN), least)
                tried = np.flatnonzero((distance < 1) & (misses < _MISSES) & (sets != sets[others]))
                ones = tried[self._agreement(tried, others[tried]) > needed[tried]]
                sets = components(len(sets), sets[ones], sets[others[ones]])[sets]
                misses[tried] += sets[tried] != sets[others[tried]]
        return sets

    def _agreement(self, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        pairs = list(zip(np.minimum(ones, others).tolist(), np.maximum(ones, others).tolist(), strict=True))
        new = np.array([pair for pair in dict.fromkeys(pairs) if pair not in self._known])
        batches = np.array_split(new, -(-len(new) // _BATCH)) if len(new) else []
        agreed = self._pool.map(lambda batch: agreement(*self._thumbnails[batch.T]), batches)
        self._known |= zip(map(tuple, new.tolist()), chain.from_iterable(agreed), strict=True)
        return np.array([self._known[pair] for pair in pairs])


def _look_at(reading: Reading, files: Sequence[Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grey thumbnails, and two descriptors that need no net. An unreadable picture is black, and has no copy."""
    pictures = [_thumbnail(file, reading) for file in files]
    grey = np.stack([np.asarray(picture.convert("L")) for picture in pictures])
    weights = np.clip(1 - np.hypot(*np.meshgrid(*[np.linspace(-1, 1, SIDE // 2)] * 2)) / 0.95, 0, 0.5).ravel()
    small = np.stack([np.asarray(picture.reduce(2)) for picture in pictures]).reshape(len(files), -1, 3)
    red, green, blue = np.moveaxis(small / (1 + small.mean(axis=2) @ weights / weights.sum())[:, None, None], 2, 0)
    total = red + green + blue
    hues = 0.5 + np.stack([2.2 * (red - green), 0.75 * (red + green - 2 * blue)]) / (total + 0.15)
    bins = np.ravel_multi_index((16 * np.stack([total / 7.2, *hues])).astype(int), (16,) * 3, mode="clip")
    counts = np.array([np.bincount(one, weights / weights.sum(), 16**3) for one in bins], np.float32)
    counts = _blur(16, 0.6) @ counts.reshape(-1, 16, 16, 16) @ _blur(16, 0.6)
    colours = np.sqrt(_blur(16, 0.8) @ counts.reshape(-1, 16, 256))
    middle = _blur(SIDE, 5)[12:-11:5]
    layout = middle @ grey @ middle.T
    layout = standardised((layout + layout[:, :, ::-1]).reshape(len(files), -1))
    return grey, shortened(np.hstack([colours.reshape(len(files), -1), 0.35 * layout])), layout


def _thumbnail(file: Path, reading: Reading) -> Image.Image:
    try:
        image = reading.preview(file, SIDE)
    except UnreadableImage:
        return Image.new("RGB", (SIDE, SIDE))
    whole = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    lit = np.asarray(whole.convert("L")) > _BLACK
    columns, rows = np.flatnonzero(lit.any(axis=0)), np.flatnonzero(lit.any(axis=1))
    if max(len(columns), len(rows)) == SIDE and min(len(columns), len(rows)) < 0.8 * SIDE:  # black bars, as on a screen
        box = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / SIDE * (image.size * 2)
        return image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, tuple(box.tolist()))
    return whole


@cache
def _blur(length: int, deviation: float) -> np.ndarray:
    """A Gaussian filter, as a matrix."""
    return scipy.ndimage.gaussian_filter1d(np.eye(length, dtype=np.float32), deviation)


def _named_origins(files: Sequence[Path], labels: Sequence[Hashable]) -> list[Hashable | None]:
    """The picture that a file's name says it was made from. A name that very many share, as `image`, tells nothing."""
    matches = (_EXPORTED.fullmatch(file.name) for file in files)
    names = [found and (label, found[1]) for found, label in zip(matches, labels, strict=True)]
    counts = Counter(names)
    return [name if counts[name] <= _NEIGHBOURHOOD else None for name in names]


@cache
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, _WIDTH), np.float32)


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
