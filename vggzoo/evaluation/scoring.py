"""Which pictures are scored, and how surely their error is known."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vggzoo.data.datasets import NO_OPTIONS, Dataset, ListOptions, Split, open_dataset
from vggzoo.data.samples import SPLIT_NAMES
from vggzoo.errors import DataError, SettingError

_Z = 1.959964  # a normal variable lies within this many deviations of its mean 95 times in 100


def pictures_to_score(
    data: Path, split: str | None = None, boxes: bool = False, options: ListOptions = NO_OPTIONS
) -> tuple[Dataset, list[str]]:
    """The labelled rows of `split` or else of test, of val or of no split, and remarks on what is left out."""
    if split and split not in SPLIT_NAMES:
        raise SettingError(f'The split must be train, val or test, not "{split}".')
    wanted: list[Split | None] = [SPLIT_NAMES[split]] if split else ["test", "val", None]
    dataset = open_dataset(data, splits=wanted, boxes=boxes, options=options)
    for name in wanted:
        rows = dataset.subset(name).samples
        if kept := tuple(row for row in rows if row.label is not None and (row.box or not boxes)):
            lacking = len({row.path for row in rows} - {row.path for row in kept})
            wanting = f"Pictures left out for want of a {'labelled box' if boxes else 'label'}: {lacking:,}."
            remarks = [*dataset.remarks, *[wanting] * bool(lacking)]
            if name == "train" or not (name or dataset.subset(name).is_benchmark):
                remarks.append("These are not from a val or test split. A model that was trained on them is flattered.")
            return replace(dataset, samples=kept), remarks
    fix = (
        "ILSVRC's labels come from Kaggle's LOC_val_solution.csv or the devkit: put one beside the pictures."
        if dataset.as_stored and dataset.samples
        else "Give a folder for each class or a CSV list with labels, or choose other pictures with --split."
    )
    raise DataError(f"{data} has no labelled pictures {f'in {split}' if split else 'outside train'}. {fix}")


def ranks_of(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """How many classes come before the true one in each row. Of equals the first comes first, as in `predict`."""
    own = np.take_along_axis(probabilities, truth[:, None], axis=1)
    earlier = np.arange(probabilities.shape[1]) < truth[:, None]
    return ((probabilities > own) | ((probabilities == own) & earlier)).sum(axis=1)


def error_rates(wrong: dict[str, np.ndarray]) -> dict[str, dict[str, object]]:
    """From whether each answer is wrong by each measure, the `metrics` and `intervals` of `results.json`."""
    return {
        "metrics": {name: float(np.mean(misses)) for name, misses in wrong.items()},
        "intervals": {name: interval(int(np.sum(misses)), len(misses)) for name, misses in wrong.items()},
    }


def interval(count: int, total: int) -> list[float]:
    """Wilson's 95% interval for a share, which stays sound for few pictures and for shares near 0."""
    middle, reach = count + _Z**2 / 2, _Z * (count * (total - count) / total + _Z**2 / 4) ** 0.5
    return [max(0.0, (middle - reach) / (total + _Z**2)), min(1.0, (middle + reach) / (total + _Z**2))]
