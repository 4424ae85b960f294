"""OverFeat's greedy merging: the two closest boxes become one, again and again, until no two are close."""

import numba
import numpy as np

from vggzoo.compiling import compiled
from vggzoo.localisation.boxes import overlap

CLOSE = 0.5
"""The overlap above which two boxes merge. Neither paper gives its threshold, so this one is ours."""

_overlap = numba.njit(overlap)


def merge(boxes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (n, 4) and (n,) to the merged boxes, each the mean of its members, and the sums of their weights."""
    merged = np.array(boxes, np.float64, order="C")
    groups = _merge_in_place(merged, CLOSE)
    leaders = np.unique(groups)
    return merged[leaders], np.bincount(groups, weights)[leaders]


@compiled
def _merge_in_place(boxes: np.ndarray, close: float) -> np.ndarray:
    """The row that each box has joined. Each row remembers its closest partner, so no n×n table is needed."""
    count = len(boxes)
    groups, members = np.arange(count), np.ones(count)
    partners, closeness = np.zeros(count, np.int64), np.zeros(count)
    stale = np.ones(count, np.bool_)
    while True:
        for row in np.flatnonzero(stale):
            closeness[row] = 0.0
            for other in range(count):
                if members[row] and members[other] and other != row:
                    shared = _overlap(boxes[row], boxes[other])
                    if shared > closeness[row]:
                        partners[row], closeness[row] = other, shared
        kept = int(np.argmax(closeness))
        if closeness[kept] <= close:
            return groups
        gone = partners[kept]
        boxes[kept] += (boxes[gone] - boxes[kept]) * members[gone] / (members[kept] + members[gone])
        members[kept], members[gone] = members[kept] + members[gone], 0.0
        groups[groups == gone] = kept
        stale = ((partners == kept) | (partners == gone)) & (members > 0)
        stale[gone] = True
