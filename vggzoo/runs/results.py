"""What a run's folder holds: its results, as types, and `vggzoo.open_run`.

People pass on a run's results and report, so those say nothing of the folders on their machine.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct, convert, field, to_builtins

from vggzoo.boxes import Box
from vggzoo.errors import RunError
from vggzoo.files import write_text

FORMAT = 1
"""Of `results.json` and the files that it describes. A field that is added needs a default, for the older files."""
RESULTS, INDEX, BOXES, FEATURES, REPORT = "results.json", "index.jsonl", "boxes.jsonl", "features.npy", "report.html"
BOX_ROWS, MAPS = "rows.npy", "maps.npy"
_PICTURE_KEYS = "path", "test", "train"

Record = dict[str, Any]


class Results(Struct, frozen=True, kw_only=True, tag_field="run"):
    """What every command records. Scores are fractions from 0 to 1."""

    command: str
    data: str
    """The folder of the pictures. In the file, only its last name."""
    skipped: list[Record]
    """The `path` of each unreadable picture, and the `reason`."""
    settings: Record
    weights: list[Record]
    """For each net: its `name`, `origin`, `licence`, `sha256` and all else that its outputs depend on."""
    remarks: list[str]
    paper: Record | None
    """The paper's nearest result."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Empty where nothing was scored."""
    without_leaks: Record | None = None
    """The `metrics` on the held-out `pictures` that have no copy or group in training, if some have."""


class ExtractionResults(Results, frozen=True, kw_only=True, tag="extract"):
    """From `scheme` on, the fields are empty without `--svm`."""

    protocol: str | None
    seed: int
    rows: int
    width: int
    computed: int
    scheme: str = ""
    spread: dict[str, float] = field(default_factory=dict)
    """Each metric's standard deviation between the splits."""
    by_split: list[dict[str, float]] = field(default_factory=list)
    svm: Record | None = None
    classes: list[Record] = field(default_factory=list)
    confusion: list[tuple[int, int, int]] = field(default_factory=list)
    """The cells that are not zero: true class, predicted class, count."""
    mistakes: list[Record] = field(default_factory=list)
    copies: Record | None = None
    duplicates: Record | None = None


class EvaluationResults(Results, frozen=True, kw_only=True, tag="evaluate"):
    split: str | None
    pictures: int
    classes: dict[str, int]
    """How many the `data` and the `model` have."""
    intervals: dict[str, list[float]]
    views: list[Record]
    mistakes: list[Record]


class LocalisationResults(Results, frozen=True, kw_only=True, tag="localise"):
    split: str | None
    pictures: int
    computed: int
    shown: list[Record]
    cases: int = 0
    """The objects scored: a picture counts once for each class in it."""
    intervals: dict[str, list[float]] = field(default_factory=dict)
    classes: list[Record] = field(default_factory=list)


class ComparisonResults(Results, frozen=True, kw_only=True, tag="compare"):
    """`data` is the folder of A, and `metrics` are the mean distances over the `pairs`."""

    complete: bool
    """Whether the means cover every picture of A and B: none is `skipped` or `unpaired`."""
    against: str
    """The folder of B. In the file, it and `data` have only as many last names as tell them apart."""
    pairs: int
    computed: int
    """The distances that this run did not find in the folder."""
    intervals: dict[str, list[float]]
    """Empty for one pair."""
    unpaired: list[Record]
    """For each file without a partner: its name as `path` if it is in A or as `against` if in B, and the `reason`."""
    worst: list[Record]
    """The pairs furthest apart by the first metric, as in the index. Each has a row in `maps.npy`."""


AnyResults = ExtractionResults | EvaluationResults | LocalisationResults | ComparisonResults
R = TypeVar("R", bound=Results)
T = TypeVar("T")


class Entry(Struct, frozen=True):
    """What one row is about. `rank` comes from `evaluate`, the next three from `localise`, the rest from `compare`."""

    path: str
    label: str | list[str] | None = None
    split: str | None = None
    box: Box | None = None
    rank: int | None = None
    labels: list[str] | None = None
    scores: list[float] | None = None
    boxes: list[list[int]] | None = None
    against: str | None = None
    lpips: float | None = None
    dists: float | None = None


@dataclass(frozen=True)
class Run:
    folder: Path
    results: AnyResults

    @cached_property
    def index(self) -> list[Entry]:
        """An entry for each row."""
        return _read(self.folder / (BOXES if isinstance(self.results, LocalisationResults) else INDEX), list[Entry])

    @cached_property
    def rows(self) -> np.ndarray:
        """The descriptors, mapped and not copied, the fused probabilities, the localiser's own rows, or distances."""
        if isinstance(self.results, ComparisonResults):
            return np.array([[getattr(one, name) for name in self.results.metrics] for one in self.index], np.float32)
        if not isinstance(self.results, EvaluationResults):
            name = FEATURES if isinstance(self.results, ExtractionResults) else BOX_ROWS
            return _read(self.folder / name, np.ndarray)
        views = [_read(self.folder / view["file"], np.ndarray) for view in self.results.views]
        if any(len(view) != self.results.pictures for view in views):
            raise RunError(f"The views in {self.folder} skipped different pictures. Evaluate again without those.")
        return np.asarray(sum(views)) / len(views)


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Open what `vggzoo extract`, `evaluate`, `localise` or `compare` wrote.

    Args:
        folder: The command's `--out`.

    Returns:
        A `Run`. Its `results` have the keys of `results.json` as attributes, `rows` is a float32 array with a row for
        each picture or pair, and `index` gives each row's `path`, `label` and `split`.

    Example:
        >>> run = vggzoo.open_run("runs/photos")
        >>> accuracy, paths = run.results.metrics["accuracy"], [entry.path for entry in run.index]
    """
    file = Path(folder, RESULTS)
    if not file.is_file():
        raise RunError(
            f"There is no {RESULTS} in {folder}. Give the --out of a finished extract, evaluate, localise or compare."
        )
    return Run(Path(folder), _read(file, AnyResults))


def _read(file: Path, kind: Any) -> Any:
    try:
        if file.suffix == ".npy":
            return np.load(file, mmap_mode="r")
        if file.suffix == ".jsonl":
            return convert(list(map(json.loads, file.read_bytes().splitlines())), kind)
        if (stored := json.loads(file.read_bytes()))["format"] > FORMAT:
            raise RunError(f"A later vggzoo wrote {file}. Upgrade vggzoo to read it.")
        return convert(stored, kind)
    except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"Cannot read {file} ({error}). Run its command again.") from error


def worth_showing(by_metric: Mapping[str, T], classes: int) -> dict[str, T]:
    """Without top-5 error where five guesses cover every class. Files keep it, for the programs that read them."""
    return {name: value for name, value in by_metric.items() if classes > 5 or not name.startswith("top5_")}


def write_results(folder: Path, results: Results) -> None:
    stored = {"format": FORMAT, **to_builtins(shareable(results)[0])}
    write_text(folder / RESULTS, json.dumps(stored, indent=1, allow_nan=False) + "\n")


def shareable(results: R) -> tuple[R, Callable[[str], Path]]:
    """`results` without absolute paths, and a function from a picture's path in them to its file."""
    root, plain, paths = Path(results.data), to_builtins(results), list[str]()
    _each_picture(plain, paths.append)
    short = short_paths(paths)
    files = {name: path for path, name in short.items()}
    shared = _each_picture(plain, short.__getitem__) | {"data": root.name}
    if isinstance(results, ComparisonResults):
        shared["data"], shared["against"] = endings(results.data, results.against)
    return convert(shared, type(results)), lambda path: root / files.get(path, path)


def _each_picture(value: Any, change: Callable[[str], Any], key: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _each_picture(item, change, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_picture(item, change) for item in value]
    return change(value) if key in _PICTURE_KEYS and isinstance(value, str) else value


def _shortened(paths: Iterable[str], depth: int = 2) -> dict[str, str]:
    """As few of each path's last names as tell them all apart, and at least `depth`."""
    parts = {path: Path(path).parts[1:] for path in paths}
    deepest = max(map(len, parts.values()), default=0)
    while depth < deepest and len({own[-depth:] for own in parts.values()}) < len(parts):
        depth += 1
    return {path: "/".join(own[-depth:]) for path, own in parts.items()}


def endings(*paths: str) -> list[str]:
    """The shortest that tell these absolute paths apart."""
    return list(map(_shortened(paths, 1).__getitem__, paths))


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """What others may see of each picture's path."""
    same = {path: path for path in paths}
    return same | _shortened(filter(os.path.isabs, same))


def short_path(path: str) -> str:
    """A picture's path for a remark."""
    return short_paths([path])[path]
