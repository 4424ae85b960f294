"""The words and the page that present a training run: its data, its plan, and each stage's curves and scores."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from vggzoo.data.samples import describe_classes
from vggzoo.metrics import WITHOUT_LEAKS
from vggzoo.models.load import public_recipe
from vggzoo.reports.classification import sections
from vggzoo.reports.page import thumbnail, write_page
from vggzoo.runs.results import REPORT, Record, short_path, short_paths, worth_showing
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.store import RunFolder
from vggzoo.training.validation import Validation

Points = list[tuple[float, float]]

ERRORS = {"top1_error": "top-1", "top5_error": "top-5", "localisation_error": "localisation"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 310, 10, 170  # the plot's edges, in the template's view box
_MOST_POINTS = 300

_STARTS = {
    "random": "random weights",
    "pretrained": "its pretrained weights",
    "previous": "the stage before",
    "shallower": "seven layers of the stage before",
}


def write_report(folder: RunFolder, pictures: Pictures, seed: int) -> None:
    folder = folder.as_stored()
    recipe, records, stages = public_recipe(folder.recipe.record()), folder.records(), []
    finished, classes = [stage.name for stage in folder.finished()], len(pictures.classes)
    for settings in recipe["stages"]:
        own = [record for record in records if record["stage"] == settings["name"]]
        train, val = ([record for record in own if record["kind"] == kind] for kind in ("train", "val"))
        state = "finished" if settings["name"] in finished else "unfinished" if own else "not begun"
        charts = _charts(train, val, classes if settings["regress"] == "none" else None) if train else []
        stages.append({"settings": settings, "state": state, "last": val[-1] if val else None, "charts": charts})
    skipped = {short_path(path): reason for path, reason in folder.skipped().items()}
    edges = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM}
    columns = {key: f"{name} error" for key, name in worth_showing(ERRORS, classes).items()}
    columns |= {key + WITHOUT_LEAKS: f"{heading} without leaks" for key, heading in columns.items()}
    errors = {key: heading for key, heading in columns.items() if any(key in record for record in records)}
    data = f"{describe_data(pictures)} Seed {seed}."
    values = {"name": recipe["name"], "data": data, "stages": stages, "errors": errors, "skipped": skipped}
    values |= {"lengthened": folder.recipe.lengthened, **_by_class(folder.validation(), pictures)}
    write_page(folder.path / REPORT, "training.html", **values, plot=edges)


def _by_class(validation: Validation | None, pictures: Pictures) -> Record:
    if not validation:
        return {"by_class": None}
    short = short_paths(one["path"] for one in validation.mistakes)
    files = {name: pictures.root / path for path, name in short.items()}
    mistakes = [one | {"path": short[one["path"]]} for one in validation.mistakes]
    by_class = sections(validation.classes, validation.confusion, mistakes)
    return {"validation": validation, "by_class": by_class, "thumbnail": lambda name: thumbnail(files[name])}


def _charts(train: Sequence[Record], val: Sequence[Record], classes: int | None) -> list[Record]:
    """A regressor has no `classes` to guess among."""

    def curve(records: Sequence[Record], key: str) -> Points:
        size = math.ceil(len(records) / _MOST_POINTS) or 1
        groups = [records[start : start + size] for start in range(0, len(records), size)]
        return [(group[-1]["step"], fmean(record[key] for record in group)) for group in groups]

    steps = train[-1]["step"]
    losses = {"training": curve(train, "loss"), "validation": curve(val, "loss")}
    if classes:
        losses["guessing"] = [(0.0, math.log(classes)), (steps, math.log(classes))]
    shown = worth_showing(ERRORS, classes or 0)
    errors = {name: curve(val, key) for key, name in shown.items() if val and key in val[0]}
    return [
        _chart("Loss", losses, steps, "{:.3g}".format),
        _chart("Validation error", errors, steps, lambda error: f"{100 * error:.3g}%"),
        _chart("Learning rate", {"rate": curve(train, "learning_rate")}, steps, "{:.2g}".format),
    ]


def _chart(title: str, lines: dict[str, Points], steps: int, label: Callable[[float], str]) -> Record:
    """In the units of the template's view box."""
    highest = max((y for points in lines.values() for _, y in points), default=0) or 1
    gap, x_gap = _round_gap(highest), max(1, _round_gap(steps))
    rungs = math.ceil(highest / gap - 1e-9)

    def place(x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + (_RIGHT - _LEFT) * x / steps, 1), round(_BOTTOM - (_BOTTOM - _TOP) * y / (rungs * gap), 1)

    return {
        "title": title,
        "lines": {name: [place(*point) for point in points] for name, points in lines.items()},
        "x_ticks": [(place(step, 0)[0], f"{step:,}") for step in range(0, steps + 1, round(x_gap))],
        "y_ticks": [(place(0, rung * gap)[1], label(rung * gap)) for rung in range(rungs + 1)],
    }


def _round_gap(span: float) -> float:
    """1, 2 or 5 times a power of ten that cuts `span` into five parts at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if 5 * factor * power >= span)


def describe_data(pictures: Pictures) -> str:
    samples = "boxes" if pictures.truths else "pictures"
    source = " (held out from the training pictures, as there is no val split)" if pictures.held_out else ""
    sentences = [
        f"{describe_classes(pictures.classes)}.",
        f"{len(pictures.train):,} training {samples} and {len(pictures.val):,} for validation{source}.",
        *pictures.reading.remarks,
    ]
    if pictures.leaked:
        sentences.append(
            f"Validation pictures with a copy or their group in training: {len(pictures.leaked):,}, such as "
            f"{short_path(min(pictures.leaked))}."
        )
    elif copies := [size for size in Counter(pictures.survey.copies.values()).values() if size > 1]:
        sentences.append(f"Copies of one picture lie on one side: {sum(copies):,} files.")
    return " ".join(sentences)


def describe_stage(stage: Stage, length: int) -> str:
    return (
        f"{stage.name}: {stage.model} from {_STARTS[stage.start]}, S={'–'.join(map(str, stage.short_side))}, "
        f"{'at most ' if stage.schedule == 'plateau' else ''}{length:,} steps of {stage.batch}, "
        f"learning rate {stage.learning_rate:g} ({stage.schedule})"
    )


def describe_scores(scores: Mapping[str, float], classes: int) -> str:
    def errors(suffix: str) -> str:
        shown = worth_showing(ERRORS, classes).items()
        return ", ".join(f"{name} error {scores[key + suffix]:.1%}" for key, name in shown if key in scores)

    whole = f"{errors('')}, loss {scores['loss']:.3f} on {scores['images']:,} validation pictures"
    if (clean := scores.get(f"images{WITHOUT_LEAKS}")) is None:
        return whole
    if not clean:
        return f"{whole}, which says nothing of new pictures: each has a copy or its group in training"
    return f"{whole}; {errors(WITHOUT_LEAKS)} on the {clean:,} without a copy or their group in training"


def describe_plan(
    recipe: Recipe, pictures: Pictures, rates: Mapping[str, float], done: Sequence[Stage]
) -> Iterator[str]:
    yield describe_data(pictures)
    total = 0.0
    for stage in recipe.stages:
        length = stage.length(len(pictures.train))
        yield describe_stage(stage, length)
        if stage in done:
            yield "  already finished"
        else:
            taken = max((one.step for one in recipe.changes_of(stage)), default=0)
            seconds = (length - taken) * stage.batch / rates[stage.name]
            total += seconds
            yield f"  {_duration(seconds)} at a measured {rates[stage.name]:,.1f} images/s"
    yield f"In all: about {_duration(total)}, without validation and start-up."


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
