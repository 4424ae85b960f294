"""What lies behind a classifier's validation scores: each class's recall, the confusion matrix and the mistakes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vggzoo.data.samples import Sample
from vggzoo.metrics import recall_by_class
from vggzoo.runs.results import Record

_MISTAKES_KEPT = 24


@dataclass(frozen=True)
class Validation:
    """After the step, the fields are those of `ExtractionResults`."""

    stage: str
    step: int
    classes: list[Record]
    confusion: list[tuple[int, int, int]]
    mistakes: list[Record]


def validation_of(
    stage: str, step: int, classes: Sequence[str], tallies: Mapping[Sample, Sequence[float]]
) -> Validation:
    """From each sample's row of `Classification.tally`."""
    numbers = {name: number for number, name in enumerate(classes)}
    answers = [(sample, int(said), lead) for sample, (readable, *_, said, lead) in tallies.items() if readable]
    pairs = [(numbers[str(sample.label)], said) for sample, said, _ in answers]
    truth, predicted = np.array(pairs).T
    counts, recalls = np.bincount(truth, minlength=len(classes)), recall_by_class(truth, predicted, len(classes))
    wrong = [(sample, classes[said], lead) for sample, said, lead in answers if classes[said] != sample.label]
    return Validation(
        stage,
        step,
        classes=[
            {"name": name, "pictures": count, "predictions": count, "score": None if math.isnan(recall) else recall}
            for name, count, recall in zip(classes, counts.tolist(), recalls.tolist(), strict=True)
        ],
        confusion=sorted((*cell, count) for cell, count in Counter(pairs).items()),
        mistakes=[
            {"path": sample.path, "label": sample.label, "predicted": said, "lead": round(lead, 4)}
            for sample, said, lead in sorted(wrong, key=lambda one: (-one[2], one[0].path))[:_MISTAKES_KEPT]
        ],
    )
