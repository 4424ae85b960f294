"""`vggzoo extract`: from DATA to descriptors and, with an SVM, to a score and a classifier."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from PIL import Image

from vggzoo.data.datasets import open_dataset
from vggzoo.data.images import BENCHMARKS, Reading, are_named_as
from vggzoo.data.samples import describe_classes
from vggzoo.distributed import Ranks
from vggzoo.errors import DataError, RunError, SettingError
from vggzoo.features import classifier
from vggzoo.features.assessment import Scheme, assess, random_splits
from vggzoo.features.descriptor import Describer, Settings
from vggzoo.features.protocols import Protocol, Task
from vggzoo.files import replacing, write_lines
from vggzoo.paper import transfer_result
from vggzoo.runs.job import Job, Work, claimed
from vggzoo.runs.results import FEATURES, INDEX, REPORT, RESULTS, ExtractionResults, Record, open_run, write_results
from vggzoo.runs.rows import Filled, Item, RowFile
from vggzoo.splits.splitter import link, without_leaks

_PREDICTIONS = "predictions.jsonl"
_EACH_DIGIT = 20


@dataclass
class Extraction(Job[ExtractionResults]):
    NAME = "extract"
    data: Path | None
    """None for the built-in sample."""
    settings: Settings = field(default_factory=Settings)
    protocol: Protocol | None = None
    svm: bool = False
    seed: int = 0

    def _prepare(self, ranks: Ranks) -> Work:
        protocol, box = self.protocol, self.settings.box
        self._task = task = self._read(self.data or ranks.on_first(self._write_sample))
        draw = protocol and protocol.draw
        self._draws = random_splits(task, *draw, np.random.default_rng(self.seed)) if draw else None
        self._describer = Describer(self.settings, self.device, self.precision, protocol.scales if protocol else None)
        as_stored = are_named_as(BENCHMARKS, task.files) if protocol else task.as_stored
        self._reading = Reading.of(task.files, as_stored, self.pixel_range)
        stale = RESULTS, _PREDICTIONS, REPORT, *[classifier.FILE] * self.overwrite
        self._findings, describer = [self.out / name for name in stale], self._describer
        settings, compute = describer.record(self._reading), partial(describer, reading=self._reading)
        file = RowFile(self.out / FEATURES, describer.width, settings, compute, [self.out / INDEX, *self._findings])
        items = [Item(task.root / row.path, row.box if box else None) for row in task.rows]
        return Work(task.root, task.source or task.root, [row.path for row in task.rows], items, [file], bool(protocol))

    def _read(self, data: Path) -> Task:
        if self.protocol:
            task = self.protocol.read(data)
        else:
            dataset = open_dataset(data, boxes=self.settings.box, options=self.options)
            if self.svm:
                dataset.require_classes()
            task = Task.of(dataset, self.settings.box)
        if self.settings.box and not any(row.box for row in task.rows):
            raise DataError(f"{data} has no boxes. Give a CSV list with box columns, or leave out --box.")
        return task

    def _write_sample(self) -> Path:
        folder = self.out / "digits"
        if (self.out / FEATURES).exists() and not folder.exists() and not self.overwrite:
            raise SettingError(f"{self.out} holds a run on other pictures, which the sample would replace. Give DATA.")
        self._note(
            f"No DATA was given, so this uses a built-in sample: {10 * _EACH_DIGIT} handwritten digits "
            "(Alpaydin and Kaynak, 1998, by way of scikit-learn)."
        )
        with claimed(self.out, self.NAME):
            write_digits(folder)
        return folder

    def _begin(self) -> None:
        self._note(f"{len({row.path for row in self._task.rows}):,} pictures, {describe_classes(self._task.classes)}.")

    def _finish(self, filled: list[Filled], common: Record) -> ExtractionResults:
        [done], draws, describer, protocol = filled, self._draws, self._describer, self.protocol
        task = self._task.keep(done.kept)
        hashes = [done.contents[task.root / row.path].sha256 for row in task.rows]
        if draws:
            identical = link(hashes)
            draws = replace(draws, splits=[without_leaks(split, identical) for split in draws.splits])
        write_lines(self.out / INDEX, _index(task, draws), dependents=self._findings)
        record, nets = describer.record(self._reading), [net.config["architecture"] for net in describer.nets]
        standing = results = ExtractionResults(
            **common,
            **record,
            protocol=protocol.title if protocol else None,
            seed=self.seed,
            rows=len(done.kept),
            width=describer.width,
            computed=done.computed,
            remarks=[*task.remarks, *self._reading.remarks, *self._departures(record["settings"])],
            paper=transfer_result(protocol.title, nets, protocol.box and not self.settings.box) if protocol else None,
        )
        with suppress(RunError):  # results that are still there are about these very rows and labels, and stand
            if isinstance(earlier := open_run(self.out).results, ExtractionResults) and earlier.metrics:
                standing = structs.replace(earlier, computed=done.computed, skipped=results.skipped, data=results.data)
        if not self.svm:
            return standing

        write_results(self.out, standing)
        self._note("Training the SVM.")
        rows = np.load(self.out / FEATURES, mmap_mode="r")
        outcome = assess(task, rows, hashes, self._reading, protocol, draws, self.seed)
        settings = replace(self.settings, models=[net.name for net in describer.nets], scales=describer.scales)
        about = task.classes, task.multi_label, settings, [net.sha256 for net in describer.nets], self._reading
        write_lines(self.out / _PREDICTIONS, outcome.predictions)
        classifier.Classifier(outcome.weight, outcome.bias, *about).save(self.out)
        return structs.replace(results, **outcome.findings, remarks=[*results.remarks, *outcome.remarks])

    def _departures(self, used: dict[str, Any]) -> Iterator[str]:
        if self.protocol:
            papers = {"scales": self.protocol.scales, "combine": self.protocol.combine, "flip": True, "layer": "relu7"}
            for name, value in papers.items():
                if used[name] != value:
                    yield f"This departs from the paper: {name} is {_shown(used[name])}, not {_shown(value)}."


def write_digits(folder: Path) -> None:
    """A folder for each digit, with 8×8 pictures of dark ink on white."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit in digits.target_names:
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        rows = np.flatnonzero(digits.target == digit)
        for row in rows[:: len(rows) // _EACH_DIGIT][:_EACH_DIGIT]:  # the set is in the order of its writers
            with replacing(folder / str(digit) / f"{row:04}.png") as temporary:
                Image.fromarray((255 - digits.images[row] * 255 / 16).round().astype(np.uint8)).save(temporary)


def _shown(value: object) -> str:
    match value:
        case tuple():
            return ",".join(map(str, value))
        case bool():
            return "on" if value else "off"
    return str(value or "the model's own")


def _index(task: Task, draws: Scheme | None) -> Iterator[dict[str, Any]]:
    """Of several random splits, `split` gives the first."""
    for row, sample in enumerate(task.rows):
        split = sample.split
        if draws:
            split = "train" if draws.splits[0].train[row] else "test" if draws.splits[0].test[row] else None
        box = {"box": sample.box} if sample.box else {}
        yield {"path": sample.path, "label": task.label(row), "split": split, **box}
