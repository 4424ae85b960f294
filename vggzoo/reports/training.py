"""A training run's page: each stage's curves, its last scores, and the recipe."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from vggzoo.metrics import WITHOUT_LEAKS
from vggzoo.reports.page import write_page
from vggzoo.runs.sharing import short_path

Points = list[tuple[float, float]]

ERRORS = {"top1_error": "top-1", "top5_error": "top-5", "localisation_error": "localisation"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 310, 10, 170  # the plot's edges, in the template's view box
_MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    """In the view box's units."""

    title: str
    lines: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write_training_report(
    path: Path,
    *,
    recipe: Mapping[str, Any],
    data: str,
    classes: int,
    records: Sequence[Mapping[str, Any]],
    finished: Collection[str],
) -> None:
    """`records` are the lines of `metrics.jsonl`, and `finished` names stages."""
    stages = []
    for settings in recipe["stages"]:
        own = [record for record in records if record["stage"] == settings["name"]]
        train, val = ([record for record in own if record["kind"] == kind] for kind in ("train", "val"))
        state = "finished" if settings["name"] in finished else "unfinished" if own else "not begun"
        charts = _charts(train, val, classes if settings["regress"] == "none" else None) if train else []
        stages.append({"settings": settings, "state": state, "last": val[-1] if val else None, "charts": charts})
    skipped = {short_path(record["path"]): record["reason"] for record in records if record["kind"] == "skipped"}
    edges = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM}
    columns = {key: f"{name} error" for key, name in ERRORS.items()}
    columns |= {key + WITHOUT_LEAKS: f"{heading} without leaks" for key, heading in columns.items()}
    errors = {key: heading for key, heading in columns.items() if any(key in record for record in records)}
    values = {"name": recipe["name"], "data": data, "stages": stages, "errors": errors, "skipped": skipped}
    write_page(path, "training.html", **values, plot=edges)


def _charts(train: Sequence[Mapping[str, Any]], val: Sequence[Mapping[str, Any]], classes: int | None) -> list[Chart]:
    """A regressor has no `classes` to guess among."""

    def curve(records: Sequence[Mapping[str, Any]], key: str) -> Points:
        size = math.ceil(len(records) / _MOST_POINTS) or 1
        groups = [records[start : start + size] for start in range(0, len(records), size)]
        return [(group[-1]["step"], fmean(record[key] for record in group)) for group in groups]

    steps = train[-1]["step"]
    losses = {"training": curve(train, "loss"), "validation": curve(val, "loss")}
    if classes:
        losses["guessing"] = [(0.0, math.log(classes)), (steps, math.log(classes))]
    errors = {name: curve(val, key) for key, name in ERRORS.items() if val and key in val[0]}
    return [
        _chart("Loss", losses, steps, "{:.3g}".format),
        _chart("Validation error", errors, steps, lambda error: f"{100 * error:.3g}%"),
        _chart("Learning rate", {"rate": curve(train, "learning_rate")}, steps, "{:.2g}".format),
    ]


def _chart(title: str, lines: dict[str, Points], steps: int, label: Callable[[float], str]) -> Chart:
    highest = max((y for points in lines.values() for _, y in points), default=0) or 1
    gap, x_gap = _round_gap(highest), max(1, _round_gap(steps))
    rungs = math.ceil(highest / gap - 1e-9)

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + (_RIGHT - _LEFT) * x / steps, 1), round(_BOTTOM - (_BOTTOM - _TOP) * y / (rungs * gap), 1)

    return Chart(
        title,
        {name: [place(*point) for point in points] for name, points in lines.items()},
        [(place(step, 0)[0], f"{step:,}") for step in range(0, steps + 1, round(x_gap))],
        [(place(0, rung * gap)[1], label(rung * gap)) for rung in range(rungs + 1)],
    )


def _round_gap(span: float) -> float:
    """1, 2 or 5 times a power of ten that cuts `span` into five parts at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if 5 * factor * power >= span)
