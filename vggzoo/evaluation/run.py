"""`vggzoo evaluate`: from labelled DATA to errors, by way of a file of probabilities for each view."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.datasets import NO_OPTIONS, Dataset, ListOptions, Sample
from vggzoo.data.reading import PixelRange, Reading
from vggzoo.data.samples import describe_classes
from vggzoo.engine.ranks import is_leader, joined
from vggzoo.errors import DataError
from vggzoo.evaluation import paper
from vggzoo.evaluation.classes import is_ilsvrc, outputs_for, spelt_out
from vggzoo.evaluation.fusion import Fusion
from vggzoo.evaluation.scoring import error_rates, interval, pictures_to_score, ranks_of
from vggzoo.evaluation.views import View
from vggzoo.registry import DEFAULT_MODEL
from vggzoo.runs.contents import Content, contents_of
from vggzoo.runs.filling import Item, Progress, Work, assist, fill
from vggzoo.runs.folder import claimed, write_lines, write_results
from vggzoo.runs.rerun import continue_run

_MISTAKES_KEPT = 24
_ENOUGH_TO_TELL_GUESSING = 30


@dataclass(frozen=True)
class _Kept:
    """One view's file."""

    view: View
    file: Path
    rows: np.ndarray
    """The picture that each of its rows is about."""
    computed: int


@dataclass(frozen=True)
class Evaluation:
    data: Path
    out: Path
    models: Sequence[str] = (DEFAULT_MODEL,)
    views: str = "dense"
    scales: Sequence[int] | None = None
    split: str | None = None
    strict: bool = False
    device: str = "auto"
    precision: str = "auto"
    command: str = ""
    """How the user asked for this, for the record."""
    pixel_range: PixelRange | None = None
    options: ListOptions = NO_OPTIONS
    overwrite: bool = False
    """Whether to replace the results for other DATA."""

    def run(self, progress: Progress, report: Callable[[dict[str, Any]], None]) -> None:
        """Write the folder, and hand `report` the content of `results.json` while the folder is still held."""
        with joined():
            dataset, remarks = pictures_to_score(self.data, self.split, options=self.options)
            samples = _each_once(dataset)
            reading = Reading.of(list(map(dataset.file, samples)), dataset.as_stored, self.pixel_range)
            fusion = Fusion(self.models, self.views, self.scales, self.device, self.precision, reading)
            outputs = outputs_for(dataset.classes, fusion.labels, fusion.nets[0].name)
            if not is_leader():
                for view in fusion.views:
                    assist(view.record(), _work(view))
                return
            with claimed(self.out, "evaluate"):
                items = [Item(dataset.file(row)) for row in samples]
                contents = contents_of([item.file for item in items])
                pictures = {row.path: content for row, content in zip(samples, contents, strict=True)}
                continue_run(
                    self.out, "evaluate", dataset.source or dataset.root, dataset.root, pictures, self.overwrite
                )
                kept, scored, skipped = self._fill(
                    fusion, items, contents, self.strict or dataset.is_benchmark, progress
                )
                findings = self._score(fusion, kept, scored, [samples[row] for row in scored], outputs)
                results = {
                    "command": self.command,
                    "data": str(dataset.root.resolve()),
                    "split": samples[0].split,
                    "pictures": len(scored),
                    "classes": {"data": len(outputs), "model": fusion.width},
                    "skipped": [{"path": samples[row].path, "reason": reason} for row, reason in skipped.items()],
                    **findings,
                    "remarks": [f"DATA has {describe_classes(dataset.classes)}.", *remarks, *findings["remarks"]],
                }
                report(write_results(self.out, "evaluate", results))

    def _fill(
        self, fusion: Fusion, items: list[Item], contents: list[Content], strict: bool, progress: Progress
    ) -> tuple[list[_Kept], np.ndarray, dict[int, str]]:
        """Each view's file, the pictures that every view could read, and why each of the others was skipped."""
        (self.out / "views").mkdir(exist_ok=True)
        kept: list[_Kept] = []
        skipped: dict[int, str] = {}
        rows = np.arange(len(items))
        findings = [self.out / name for name in ("index.jsonl", "results.json", "report.html")]
        for view in fusion.views:
            file, left = self.out / "views" / _file_name(view), [items[row] for row in rows]
            shown = _part_of(progress, sum(one.computed for one in kept), len(fusion.views) - len(kept))
            stale = findings if file.exists() else ()
            filled = fill(file, fusion.width, view.record(), _work(view), left, contents, strict, shown, stale)
            skipped |= {int(rows[index]): reason for index, reason in filled.skipped.items()}
            rows, contents = rows[filled.kept], filled.contents
            kept.append(_Kept(view, file, rows, filled.computed))
        progress(*[sum(one.computed for one in kept)] * 2)
        return kept, rows, skipped

    def _score(
        self, fusion: Fusion, kept: list[_Kept], rows: np.ndarray, samples: list[Sample], outputs: dict[str, int]
    ) -> dict[str, Any]:
        truth = np.array([outputs[str(sample.label)] for sample in samples])
        mean, views = np.zeros((len(rows), fusion.width), np.float32), []
        for one in kept:
            probabilities = np.load(one.file, mmap_mode="r")[np.isin(one.rows, rows)]
            mean += probabilities / len(kept)
            about = {"model": one.view.net.title, "kind": one.view.kind, "short_side": one.view.short_side}
            file = one.file.relative_to(self.out).as_posix()
            views.append(about | {"file": file, "computed": one.computed} | _errors(ranks_of(truth, probabilities)))

        ranks, said = ranks_of(truth, mean), mean.argmax(axis=1)
        index = [
            {"path": sample.path, "label": sample.label, "split": sample.split, "output": output, "rank": rank + 1}
            for sample, output, rank in zip(samples, truth.tolist(), ranks.tolist(), strict=True)
        ]
        write_lines(self.out / "index.jsonl", index)
        surest = np.argsort(-mean.max(axis=1), kind="stable")
        mistakes = [
            {"path": samples[row].path, "label": spelt_out(str(samples[row].label)), "rank": int(ranks[row]) + 1}
            | {"said": fusion.classes[said[row]], "probability": float(mean[row].max())}
            for row in surest[ranks[surest] > 0][:_MISTAKES_KEPT]
        ]

        scales = list(dict.fromkeys(view.short_side for view in fusion.views))
        weights = list({view.net: view.net.record(view.reading) for view in fusion.views}.values())
        row, remarks = None, list(_doubts(ranks, len(outputs), fusion.width))
        if is_ilsvrc(fusion.labels or ()):
            row = paper.nearest_row([net.config["architecture"] for net in fusion.nets], self.views, scales)
            remarks += paper.departures(row, weights, self.views, scales, len(rows))
        return {
            "settings": {"models": [net.title for net in fusion.nets], "views": self.views, "scales": scales},
            "weights": weights,
            **_errors(ranks),
            "paper": row,
            "views": views,
            "mistakes": mistakes,
            "remarks": remarks,
        }


def _each_once(dataset: Dataset) -> list[Sample]:
    """A list of boxes has a row for each object."""
    first: dict[str, Sample] = {}
    for sample in dataset.samples:
        if (other := first.setdefault(sample.path, sample)).label != sample.label:
            raise DataError(
                f'{sample.path} is both "{other.label}" and "{sample.label}". Top-1 and top-5 error need one class '
                "for each picture; `vggzoo extract --svm` scores pictures that have several."
            )
    return list(first.values())


def _work(view: View) -> Work:
    return lambda items: view([item.file for item in items])


def _file_name(view: View) -> str:
    """The checksum keeps apart the views that differ in no other part of the name, as two precisions do."""
    checksum = sha256(json.dumps(view.record(), sort_keys=True).encode()).hexdigest()[:8]
    model = re.sub(r"[^A-Za-z0-9_]+", "-", Path(view.net.title).name)[:60].strip("-")
    return f"{model}-{view.kind}-{view.short_side}-{checksum}.npy"


def _part_of(progress: Progress, before: int, views: int) -> Progress:
    """One count for all the views, which supposes that each of the `views` left has as much to do as this one."""
    return lambda done, total: progress(before + done, before + views * total) if total else None


def _errors(ranks: np.ndarray) -> dict[str, Any]:
    return error_rates({"top1_error": ranks >= 1, "top5_error": ranks >= 5})


def _doubts(ranks: np.ndarray, classes: int, outputs: int) -> Iterator[str]:
    if classes < outputs:
        yield f"The pictures are of {classes:,} classes. The model still chooses among all its {outputs:,}."
    if len(ranks) >= _ENOUGH_TO_TELL_GUESSING and interval(int((ranks == 0).sum()), len(ranks))[0] <= 1 / outputs:
        yield "This is no better than guessing. Check that the labels are right, and that the weights are for them."
