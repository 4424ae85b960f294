"""What a run of the `localise` recipe leaves beside its regressor: where its classifier is, and its mean boxes."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from vggzoo.data.datasets import Dataset
from vggzoo.data.images import UnreadableImage, size_as_read
from vggzoo.errors import RunError
from vggzoo.evaluation.classes import BOX_OUTPUTS
from vggzoo.files import write_text

FORMAT = 1
"""Of the file, and of the way in which `boxes.encode` turns a box into the regressor's outputs."""
_FILE = "localisation.json"
_MOST_FOR_MEANS = 50_000


@dataclass(frozen=True)
class Trained:
    classifier: str
    """Its model folder, relative to the run's."""
    mean_boxes: dict[str, list[float]]
    """Each class's mean training box, in fractions of the picture: the answer of one who does not look."""

    def save(self, run: Path) -> None:
        write_text(run / _FILE, json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, run: Path) -> "Trained":
        if not (run / _FILE).is_file():
            raise RunError(f"{run} is no finished run of `vggzoo train localise`: it has no {_FILE}.")
        try:
            stored = json.loads((run / _FILE).read_bytes())
            if stored["format"] != FORMAT:
                raise RunError(f"Another version of vggzoo wrote {run}. Use that one, or train again.")
            means = {name: np.reshape(box, 4).astype(float).tolist() for name, box in stored["mean_boxes"].items()}
            trained = cls(str(stored["classifier"]), means)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"Cannot read {run / _FILE} ({error!r}). Repeat the run's `vggzoo train`.") from error
        if not (run / trained.classifier).is_dir():
            raise RunError(f"The localiser needs its classifier, {run / trained.classifier}. Put that folder back.")
        return trained


def output_names(classes: Sequence[str], per_class: bool) -> list[str]:
    return [f"{name}: {part}" for name in classes for part in BOX_OUTPUTS] if per_class else list(BOX_OUTPUTS)


def mean_boxes(dataset: Dataset) -> dict[str, list[float]]:
    """Each box needs its picture's header, so of a very large set only evenly spaced ones count."""
    fractions = defaultdict(list)
    for sample in dataset.samples[:: -(-len(dataset.samples) // _MOST_FOR_MEANS)]:
        with suppress(UnreadableImage):
            size = size_as_read(dataset.file(sample), dataset.as_stored)
            fractions[str(sample.label)].append(np.array(sample.box) / (size * 2))
    return {name: np.mean(boxes, axis=0).tolist() for name, boxes in sorted(fractions.items())}
