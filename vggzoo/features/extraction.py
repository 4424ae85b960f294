"""`vggzoo extract`: from DATA to a run's folder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.datasets import NO_OPTIONS, ListOptions, open_dataset
from vggzoo.data.reading import BENCHMARKS, PixelRange, Reading, are_named_as
from vggzoo.data.samples import describe_classes
from vggzoo.engine.ranks import is_leader, joined
from vggzoo.errors import DataError
from vggzoo.features import assessment, classifier
from vggzoo.features.descriptor import Describer, Settings
from vggzoo.features.protocols import Protocol
from vggzoo.features.scoring import Scheme, drawn
from vggzoo.features.task import Task
from vggzoo.runs.contents import contents_of
from vggzoo.runs.filling import Filled, Item, Progress, assist, fill
from vggzoo.runs.folder import FORMAT, claimed, read_results, write_lines, write_results
from vggzoo.runs.rerun import continue_run
from vggzoo.splits.splitter import link, without_leaks


@dataclass(frozen=True)
class Extraction:
    data: Path
    out: Path
    settings: Settings = field(default_factory=Settings)
    protocol: Protocol | None = None
    svm: bool = False
    strict: bool = False
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    command: str = ""
    """How the user asked for this, for the record."""
    pixel_range: PixelRange | None = None
    options: ListOptions = NO_OPTIONS
    overwrite: bool = False
    """Whether to replace the results for other DATA."""

    def run(self, progress: Progress, note: Callable[[str], None], report: Callable[[dict[str, Any]], None]) -> None:
        """Write the folder, and hand `report` the content of `results.json` while the folder is still held."""
        with joined():
            # Whatever can be wrong with the request is found before the long part.
            task = self._task()
            draws = self._draws(task)
            describer, reading = self._describer(), self._reading(task)
            if not is_leader():
                assist(describer.record(reading), partial(describer, reading=reading))
                return
            with claimed(self.out, "extract"):
                report(self._write(task, draws, describer, reading, progress, note))

    def _task(self) -> Task:
        if self.protocol:
            task = self.protocol.read(self.data)
        else:
            dataset = open_dataset(self.data, boxes=self.settings.box, options=self.options)
            if self.svm:
                dataset.require_classes()
            task = Task.of(dataset, self.settings.box)
        if self.settings.box and not any(row.box for row in task.rows):
            raise DataError(f"{self.data} has no boxes. Give a CSV list with box columns, or leave out --box.")
        return task

    def _draws(self, task: Task) -> Scheme | None:
        if self.protocol and self.protocol.draw:
            return drawn(task, *self.protocol.draw, np.random.default_rng(self.seed))
        return None

    def _reading(self, task: Task) -> Reading:
        files = task.files
        return Reading.of(files, are_named_as(BENCHMARKS, files) if self.protocol else task.as_stored, self.pixel_range)

    def _describer(self) -> Describer:
        if not self.protocol:
            return Describer(self.settings, self.device, self.precision)
        return Describer(self.settings, self.device, self.precision, usual_scales=self.protocol.scales)

    def _write(
        self,
        task: Task,
        draws: Scheme | None,
        describer: Describer,
        reading: Reading,
        progress: Progress,
        note: Callable[[str], None],
    ) -> dict[str, Any]:
        features, index = self.out / "features.npy", self.out / "index.jsonl"
        findings = [self.out / name for name in ("results.json", assessment.PREDICTIONS, "report.html")]
        contents = contents_of(task.files)
        pictures = {row.path: content for row, content in zip(task.rows, contents, strict=True)}
        continue_run(self.out, "extract", task.source or task.root, task.root, pictures, self.overwrite)
        findings += [self.out / classifier.FILE] * self.overwrite
        note(f"{len(pictures):,} pictures, {describe_classes(task.classes)}.")
        items = [Item(task.root / row.path, row.box if self.settings.box else None) for row in task.rows]
        strict, terms = self.strict or bool(self.protocol), describer.record(reading)
        filled = fill(
            features,
            describer.width,
            terms,
            partial(describer, reading=reading),
            items,
            contents,
            strict,
            progress,
            [index, *findings],
        )
        results = self._results(task, describer, terms, filled)
        for skipped in results["skipped"]:
            note(f"Skipped {skipped['path']}: {skipped['reason']}.")

        task, hashes = task.keep(filled.kept), [content.sha256 for content in filled.contents]
        if draws:
            groups = link(hashes)
            draws = replace(draws, splits=[without_leaks(split, groups) for split in draws.splits])
        write_lines(index, _index(task, draws), dependents=findings)
        # Findings that have outlived both steps are about these very rows and labels. They stand until replaced.
        standing = read_results(self.out)
        if standing.get("metrics") and standing.get("format") == FORMAT:
            standing |= {key: results[key] for key in ("computed", "skipped", "data")}
        else:
            standing = results
        standing = write_results(self.out, "extract", standing)
        if not self.svm:
            return standing

        note("Training the SVM.")
        rows = np.load(features, mmap_mode="r")
        outcome = assessment.assess(task, rows, hashes, reading, self.protocol, draws, self.seed)
        settings = replace(self.settings, models=[net.name for net in describer.nets], scales=describer.scales)
        outcome.save(self.out, settings, [net.sha256 for net in describer.nets], reading)
        remarks = [*results["remarks"], *outcome.remarks]
        return write_results(self.out, "extract", results | outcome.findings | {"remarks": remarks})

    def _results(self, task: Task, describer: Describer, record: dict[str, Any], filled: Filled) -> dict[str, Any]:
        architectures = [net.config["architecture"] for net in describer.nets]
        return {
            "command": self.command,
            "data": str(task.root.resolve()),
            **record,
            "protocol": self.protocol and self.protocol.title,
            "seed": self.seed,
            "rows": len(filled.kept),
            "width": describer.width,
            "computed": filled.computed,
            "skipped": [{"path": task.rows[row].path, "reason": reason} for row, reason in filled.skipped.items()],
            "remarks": [*task.remarks, *self._departures(record["settings"])],
            "paper": self.protocol and self.protocol.paper(architectures, self.settings.box),
            "metrics": {},
        }

    def _departures(self, used: dict[str, Any]) -> Iterator[str]:
        if self.protocol:
            papers = {"scales": self.protocol.scales, "combine": self.protocol.combine, "flip": True, "layer": "relu7"}
            for name, value in papers.items():
                if used[name] != value:
                    yield f"This departs from the paper: {name} is {_shown(used[name])}, not {_shown(value)}."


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
