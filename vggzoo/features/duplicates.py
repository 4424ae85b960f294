"""Test pictures that have a twin among the training pictures, which flatters a score."""

from collections.abc import Iterator, Sequence

import numpy as np

from vggzoo.features.splits import Split

NEAR = 0.97
"""The cosine from which two descriptors count as those of one picture."""
_BUCKET = 8192
_TREES = 3


def twins(rows: np.ndarray, splits: Sequence[Split], random: np.random.Generator) -> dict[int, tuple[float, int]]:
    """For each test row that has one, the cosine with its nearest training row, and that row.

    Up to 8,192 rows, every pair is compared. More are halved along random directions until the parts are that small,
    three times over, so that the time grows with the rows and not with their square. A few twins can then be missed.
    """
    found: dict[int, tuple[float, int]] = {}
    for _ in range(_TREES if len(rows) > _BUCKET else 1):
        directions = rows @ random.standard_normal((rows.shape[1], 32), np.float32)
        for bucket in _halves(np.arange(len(rows)), directions):
            vectors = rows[bucket]
            cosines = vectors @ vectors.T
            for split in splits:
                train = np.flatnonzero(split.train[bucket])
                for test in np.flatnonzero(split.test[bucket]) if len(train) else ():
                    nearest = train[cosines[test, train].argmax()]
                    twin = min(float(cosines[test, nearest]), 1.0), int(bucket[nearest])
                    if twin > found.get(int(bucket[test]), (NEAR, -1)):
                        found[int(bucket[test])] = twin
    return found


def _halves(bucket: np.ndarray, directions: np.ndarray) -> Iterator[np.ndarray]:
    if len(bucket) <= _BUCKET:
        yield np.sort(bucket)
    else:
        for half in np.array_split(bucket[np.argsort(directions[bucket, 0])], 2):
            yield from _halves(half, directions[:, 1:])
