"""`vggzoo extract`: from DATA to a run's folder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.datasets import open_dataset
from vggzoo.engine.ranks import is_leader, joined
from vggzoo.errors import DataError
from vggzoo.features import assessment, scoring
from vggzoo.features.descriptor import Describer, Settings
from vggzoo.features.protocols import Protocol
from vggzoo.features.task import Task
from vggzoo.runs.filling import Item, Progress, assist, fill
from vggzoo.runs.folder import claimed, write_lines, write_results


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

    def run(self, progress: Progress, report: Callable[[dict[str, Any]], None]) -> None:
        """Write the folder, and hand `report` the content of `results.json` while the folder is still held."""
        with joined():
            if not is_leader():
                describer = self._describer()
                assist(describer.record(), describer)
                return
            # Whatever can be wrong with the request is found before the long part.
            task = self._task()
            draws = self._draws(task)
            describer = self._describer()
            with claimed(self.out, "extract"):
                report(self._write(task, draws, describer, progress))

    def _task(self) -> Task:
        if self.protocol:
            task = self.protocol.read(self.data)
        else:
            dataset = open_dataset(self.data)
            if self.svm:
                dataset.require_classes()
            task = Task.of(dataset, self.settings.box)
        if self.settings.box and not any(row.box for row in task.rows):
            raise DataError(f"{self.data} has no boxes. Give a CSV list with box columns, or leave out --box.")
        return task

    def _draws(self, task: Task) -> scoring.Scheme | None:
        if self.svm and self.protocol and self.protocol.draw:
            return scoring.drawn(task, *self.protocol.draw, np.random.default_rng(self.seed))
        return None

    def _describer(self) -> Describer:
        if not self.protocol:
            return Describer(self.settings, self.device, self.precision)
        return Describer(self.settings, self.device, self.precision, as_stored=True, usual_scales=self.protocol.scales)

    def _write(
        self, task: Task, draws: scoring.Scheme | None, describer: Describer, progress: Progress
    ) -> dict[str, Any]:
        features, record = self.out / "features.npy", describer.record()
        items = [Item(task.root / row.path, row.box if self.settings.box else None) for row in task.rows]
        filled = fill(features, describer.width, record, describer, items, self.strict or bool(self.protocol), progress)
        results = {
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
            "paper": self.protocol and self.protocol.paper(record["settings"]["models"], self.settings.box),
            "metrics": {},
        }
        task = task.keep(filled.kept)
        write_lines(self.out / "index.jsonl", _index(task, draws))
        (self.out / assessment.PREDICTIONS).unlink(missing_ok=True)
        written = write_results(self.out, "extract", results)
        if not self.svm:
            return written

        eleven_points = bool(self.protocol and self.protocol.eleven_points)
        rows = np.load(features, mmap_mode="r")
        outcome = assessment.assess(task, rows, filled.contents, draws, eleven_points, self.seed)
        settings = replace(self.settings, models=record["settings"]["models"], scales=describer.scales)
        outcome.save(self.out, settings, [net.sha256 for net in describer.nets])
        remarks = [*written["remarks"], *outcome.remarks]
        return write_results(self.out, "extract", results | outcome.findings | {"remarks": remarks})

    def _departures(self, used: dict[str, Any]) -> Iterator[str]:
        if self.protocol:
            papers = {"scales": self.protocol.scales, "combine": self.protocol.combine, "flip": True, "layer": "relu7"}
            for name, value in papers.items():
                if used[name] != value:
                    yield f"This departs from the paper: {name} is {_shown(used[name])}, not {_shown(value)}."


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return {True: "on", False: "off", None: "the model's own"}.get(value, str(value))  # type: ignore[call-overload]


def _index(task: Task, draws: scoring.Scheme | None) -> Iterator[dict[str, Any]]:
    """Of several random splits, `split` gives the first."""
    for row, sample in enumerate(task.rows):
        split = sample.split
        if draws:
            split = "train" if draws.splits[0].train[row] else "test" if draws.splits[0].test[row] else None
        yield {"path": sample.path, "label": task.label(row), "split": split} | (
            {"box": sample.box} if sample.box else {}
        )
