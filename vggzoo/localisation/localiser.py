"""From pictures to classes with boxes, by the simple protocol or the dense one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vggzoo.boxes import clipped, decode, overlap
from vggzoo.compiling import compiled
from vggzoo.data.images import AS_SEEN, Reading, Source, UnreadableImage, scaled_size
from vggzoo.engine.engine import Engine
from vggzoo.engine.load import load_engine
from vggzoo.errors import RunError, SettingError
from vggzoo.evaluation.fusion import Fusion, View, crop_starts
from vggzoo.metrics import softmax
from vggzoo.models.outputs import labels_of, output_names
from vggzoo.paper import CROP, WINDOW
from vggzoo.parallel import in_step
from vggzoo.weights.folder import LOCALISER_FORMAT, LocaliserFile

VIEWS = ("single-crop", "dense")
GUESSES = 5
"""As many as ILSVRC's rule allows."""

CLOSE = 0.5
"""The overlap above which two boxes merge. Neither paper gives its threshold, so this one is ours."""

_overlap = numba.njit(overlap)


class Guess(NamedTuple):
    label: str
    score: float
    box: np.ndarray
    """(x0, y0, x1, y1): edges between the pixels of the original picture."""


@dataclass(frozen=True)
class Found:
    size: tuple[int, int]
    guesses: list[Guess]
    """Best first."""
    central: dict[str, np.ndarray]
    """By the simple protocol, the box of every class. Empty by the dense one."""


class _Look(NamedTuple):
    """What one run sees of a picture at one scale."""

    probabilities: np.ndarray
    """(classes,), as section 3.2 has them."""
    by_window: np.ndarray
    """(windows, classes): each window's own probabilities."""
    outputs: np.ndarray
    """(windows, classes, 4): the regressor's."""
    corners: np.ndarray
    """(windows, 2): where each window begins in the rescaled picture."""
    steps: np.ndarray
    """(2,): the original's pixels to one of the rescaled picture's."""

    def boxes(self, classes: Sequence[int] | np.ndarray) -> np.ndarray:
        """(windows, classes, 4) in the original's pixels."""
        return (decode(self.outputs[:, classes]) + np.tile(self.corners, 2)[:, None]) * np.tile(self.steps, 2)


class Localiser:
    """Finds classes with their boxes: called with pictures, it yields a `Found` or an `UnreadableImage` for each.

    Args:
        runs: Folders that `vggzoo train localise` wrote. Several are fused.
        views: "dense", or "single-crop" for the simple protocol.
        scales: Short sides. By default the one that each run was trained at.

    Example:
        >>> [found] = Localiser(["runs/finder"])(["photo.jpg"])
        >>> label, score, box = found.guesses[0]
    """

    def __init__(
        self,
        runs: Sequence[str | Path],
        views: str = "dense",
        scales: Sequence[int] | None = None,
        device: str = "auto",
        precision: str = "auto",
        reading: Reading = AS_SEEN,
    ) -> None:
        if views not in VIEWS:
            raise SettingError(f'For localisation the views must be single-crop or dense, not "{views}".')
        if scales and min(scales) < CROP:
            raise SettingError(
                f"A window of {CROP} pixels does not fit a short side of {min(scales)}. Raise the scale."
            )
        self.simple = views == "single-crop"
        self.trained = [LocaliserFile.load(Path(run)) for run in runs]
        classifiers = [f"local-dir:{Path(run, one.classifier)}" for run, one in zip(runs, self.trained, strict=True)]
        fusion = Fusion(classifiers, views, scales, device, precision)
        self.labels = fusion.labels or []
        self.regressors = [load_engine(f"local-dir:{run}", "fc8", device, precision) for run in runs]
        self.nets = [*self.regressors, *fusion.nets]
        self.reading = self.regressors[0].as_trained(reading)
        self._pairs: list[tuple[View, View]] = []
        for regressor, classifier in zip(self.regressors, fusion.nets, strict=True):
            names = labels_of(regressor.config, regressor.channels)
            if names not in (output_names(self.labels, True), output_names(self.labels, False)):
                raise RunError(f"{regressor.name} is no regressor for the classes of {classifier.name}. Train again.")
            if not self.simple:
                _check_dense(regressor, classifier)
            for scale in scales or [regressor.short_side]:
                own = regressor.as_trained(reading)
                self._pairs.append((View(classifier, views, scale, own), View(regressor, views, scale, own)))
        self.scales = list(dict.fromkeys(view.short_side for view, _ in self._pairs))

    def __call__(self, sources: Sequence[Source]) -> Iterator[Found | UnreadableImage]:
        for row in self.rows(sources):
            yield row if isinstance(row, UnreadableImage) else self.found(row)

    def record(self) -> dict[str, Any]:
        """Everything that a row depends on, apart from the picture."""
        return {
            "format": LOCALISER_FORMAT,
            "close": CLOSE,
            "views": [view.record() for pair in self._pairs for view in pair],
        }

    @property
    def width(self) -> int:
        return 2 + 6 * GUESSES + 4 * len(self.labels) * self.simple

    def rows(self, sources: Sequence[Source]) -> Iterator[np.ndarray | UnreadableImage]:
        """A `Found` as `width` numbers: the size, each guess's class, score and box, and any central boxes."""
        streams = [
            view.outputs(sources, flip=flip, pooled=False)
            for pair in self._pairs
            for view, flip in zip(pair, (not self.simple, False), strict=True)
        ]
        for at, maps in enumerate(in_step(streams)):
            if errors := [one for one in maps if isinstance(one, UnreadableImage)]:
                yield errors[0]
                continue
            size = self.reading.size(sources[at])
            pairs: Any = zip(self._pairs, maps[::2], maps[1::2], strict=True)
            looks = [self._look(size, view, logits[0], outputs[0, 0]) for (_, view), logits, outputs in pairs]
            yield np.concatenate([size, *self._answers(looks, size)], axis=None)

    def found(self, row: np.ndarray) -> Found:
        size, guesses, central = np.split(np.array(row, float), [2, 2 + 6 * GUESSES])
        return Found(
            (int(size[0]), int(size[1])),
            [Guess(self.labels[int(one[0])], float(one[1]), one[2:]) for one in guesses.reshape(-1, 6) if one[0] >= 0],
            dict(zip(self.labels, central.reshape(-1, 4), strict=False)),
        )

    def _look(self, size: tuple[int, int], view: View, logits: np.ndarray, outputs: np.ndarray) -> _Look:
        """`logits` are (flips, height, width, classes), and `outputs` (height, width, 4 or 4 × classes)."""
        scaled, stride, classes = scaled_size(size, view.short_side), view.net.stride, len(self.labels)
        outputs = _by_crop(outputs, stride)
        height, width = outputs.shape[:2]
        if self.simple:
            lefts, tops = (crop_starts("single-crop", length - CROP) for length in scaled)
        else:
            lefts, tops = stride * np.arange(width), stride * np.arange(height)
        return _Look(
            probabilities=softmax(logits.mean(axis=(1, 2))).mean(axis=0),
            by_window=softmax(_by_crop(logits[0], stride).reshape(-1, classes).astype(float)),
            outputs=np.broadcast_to(outputs.reshape(height * width, -1, 4), (height * width, classes, 4)),
            corners=np.stack(np.meshgrid(lefts, tops), axis=-1).reshape(-1, 2),
            steps=np.divide(size, scaled),
        )

    def _answers(self, looks: list[_Look], size: tuple[int, int]) -> list[np.ndarray]:
        """A class's probability is shared among its merged boxes, as their windows believe in the class."""
        probabilities = np.mean([look.probabilities for look in looks], axis=0)
        likeliest, central = np.argsort(-probabilities, kind="stable")[:GUESSES], []
        if self.simple:
            every = np.concatenate([look.boxes(np.arange(len(self.labels))) for look in looks])
            central = [clipped(every, size).mean(axis=0)]
            candidates, beliefs = central[0][None, likeliest], np.ones((1, len(likeliest)))
        else:
            candidates = clipped(np.concatenate([look.boxes(likeliest) for look in looks]), size)
            beliefs = np.concatenate([look.by_window[:, likeliest] / len(look.by_window) for look in looks]) + 1e-300
        guesses = [
            (output, probabilities[output] * belief / beliefs[:, place].sum(), *box)
            for place, output in enumerate(likeliest)
            for box, belief in zip(*merge(candidates[:, place], beliefs[:, place]), strict=True)
        ]
        guesses.sort(key=lambda guess: -guess[1])
        return [np.array([*guesses, *[(-1,) * 6] * GUESSES][:GUESSES]), *central]


def _check_dense(regressor: Engine, classifier: Engine) -> None:
    if (window := WINDOW * regressor.stride) > CROP:
        raise SettingError(
            f"Each position of {regressor.name} sees {window} pixels, and its boxes were learnt on crops of {CROP}. "
            "Use --views single-crop."
        )
    if regressor.stride != classifier.stride:
        raise RunError(f"{regressor.name} and {classifier.name} have different strides. Use --views single-crop.")


def _by_crop(maps: np.ndarray, stride: int) -> np.ndarray:
    """From the positions of a map (height, width, outputs) to the windows of a training crop's size.

    With five poolings they are the same. With fewer, a crop holds several positions, and the net learnt their mean.
    """
    span = max(1, CROP // stride - WINDOW + 1)
    for axis in (0, 1):
        maps = sliding_window_view(maps, min(span, maps.shape[axis]), axis).mean(axis=-1)
    return maps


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
