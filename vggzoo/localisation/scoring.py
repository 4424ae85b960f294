"""ILSVRC's rule: an object is found when a guess has its class and overlaps one of that class's true boxes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vggzoo.data.datasets import Box, Dataset
from vggzoo.evaluation.scoring import error_rates
from vggzoo.localisation.boxes import HIT, overlap
from vggzoo.localisation.found import Found

Truth = dict[str, list[Box]]
"""One picture's true boxes, by class."""

_SIMPLE = "net D, the central crop and the true class"
PAPER = {
    "single-crop": {"errors": [0.331, 0.364], "about": f"{_SIMPLE}; per-class with all layers tuned, to shared"},
    "dense": {"errors": [0.269, 0.295], "about": "net D, top-5; a fusion of nets, to one net at S=Q=256"},
}
"""The least and the greatest error that the paper reports on ILSVRC-2012's validation set (tables 8 and 9)."""


def truths_of(dataset: Dataset) -> dict[str, Truth]:
    truths: dict[str, Truth] = defaultdict(lambda: defaultdict(list))
    for sample in dataset.samples:
        if sample.label is not None and sample.box:
            truths[sample.path][sample.label].append(sample.box)
    return dict(truths)


def is_hit(answers: Iterable[Any], true_boxes: Sequence[Box]) -> bool:
    return any(overlap(answer, box) > HIT for answer in answers for box in true_boxes)


def answers_for(found: Found, label: str) -> list[np.ndarray]:
    """The simple protocol is told the class. The dense one must have it among its guesses."""
    return [found.central[label]] if found.central else [guess.box for guess in found.guesses if guess.label == label]


def errors(pictures: Iterable[tuple[Found, Truth]], mean_boxes: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Each picture counts once for each class in it. The class's mean box is scored as well, and is told the class."""
    wrong, blind, by_class = [], [], defaultdict(list)
    for found, truth in pictures:
        for label, true_boxes in truth.items():
            wrong.append(not is_hit(answers_for(found, label), true_boxes))
            blind.append(not is_hit([np.multiply(mean_boxes.get(label, 0), found.size * 2)], true_boxes))
            by_class[label].append(wrong[-1])
    return {
        "cases": len(wrong),
        **error_rates({"localisation_error": np.array(wrong), "mean_box_error": np.array(blind)}),
        "classes": [
            {"name": name, "cases": len(misses), "error": float(np.mean(misses))}
            for name, misses in sorted(by_class.items())
        ],
    }
