"""`vggzoo evaluate`: from labelled DATA to errors, by way of a file of probabilities for each view."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.datasets import NoLabels, open_dataset, pictures_to_score
from vggzoo.data.files import Content
from vggzoo.data.images import Reading
from vggzoo.data.samples import SPLIT_NAMES, Dataset, Sample, describe_classes
from vggzoo.distributed import Ranks
from vggzoo.errors import DataError, RunError
from vggzoo.evaluation.fusion import Fusion, View
from vggzoo.evaluation.held_out import held_out, recorded, trained_on
from vggzoo.files import write_lines
from vggzoo.metrics import error_rates, interval, ranks_of
from vggzoo.models.load import resolve
from vggzoo.models.outputs import is_ilsvrc, outputs_for, spelt_out
from vggzoo.models.registry import DEFAULT_MODEL
from vggzoo.paper import departures, nearest_row
from vggzoo.runs.job import Job, Work
from vggzoo.runs.results import INDEX, REPORT, RESULTS, EvaluationResults, Record
from vggzoo.runs.rows import Filled, Item, RowFile, on_files
from vggzoo.splits.copies import leaks_into

_MISTAKES_KEPT = 24
_ENOUGH_TO_TELL_GUESSING = 30


@dataclass
class Evaluation(Job[EvaluationResults]):
    """The whole of `vggzoo evaluate`. The fields are its flags.

    Example:
        >>> results = Evaluation(Path("imagenet"), Path("runs/imagenet"), views="single-crop").run()
        >>> error = results.metrics["top1_error"]
    """

    NAME = "evaluate"
    data: Path
    models: Sequence[str] = (DEFAULT_MODEL,)
    views: str = "dense"
    scales: Sequence[int] | None = None
    split: str | None = None

    def _prepare(self, ranks: Ranks) -> Work:
        self._dataset = dataset = self._pictures()
        files = list(map(dataset.file, dataset.samples))
        reading = Reading.of(files, dataset.as_stored, self.pixel_range)
        self._fusion = fusion = Fusion(self.models, self.views, self.scales, self.device, self.precision, reading)
        self._outputs = outputs_for(dataset.classes, fusion.labels, fusion.nets[0].name)
        paths, views = [sample.path for sample in dataset.samples], list(map(self._row_file, fusion.views))
        data = dataset.source or dataset.root
        return Work(dataset.root, data, paths, list(map(Item, files)), views, dataset.is_benchmark)

    def _pictures(self) -> Dataset:
        try:
            return _each_once(pictures_to_score(self.data, self.split, options=self.options))
        except NoLabels as error:
            if SPLIT_NAMES.get(self.split or "") != "val":
                raise
            try:
                lines = recorded(self.models)
            except RunError as cause:
                raise DataError(f"{cause} {error}") from cause
        dataset = open_dataset(self.data, splits=["train", None], options=self.options)
        labelled = tuple(sample for sample in dataset.samples if sample.label is not None)
        return held_out(_each_once(replace(dataset, samples=labelled)), lines, self.models[0])

    def _trained_on(self, samples: Sequence[Sample], contents: Mapping[Path, Content]) -> Iterator[str]:
        scored = [contents[self._dataset.file(sample)] for sample in samples]
        for model in () if self._dataset.is_benchmark else self.models:
            if count := trained_on(model, scored):
                fix = " Add --split val to score those that it held out." * (samples[0].split is None)
                yield (
                    f"Warning: {resolve(model).title} was trained on {count:,} of these {len(samples):,} pictures, "
                    f"so this score flatters it.{fix}"
                )

    def _row_file(self, view: View) -> RowFile:
        """A view that is new outdates nothing."""
        file = self.out / _file_name(view)
        stale = [self.out / name for name in (INDEX, RESULTS, REPORT) if file.exists()]
        return RowFile(file, self._fusion.width, view.record(), on_files(view), stale)

    def _begin(self) -> None:
        (self.out / "views").mkdir(exist_ok=True)

    def _finish(self, filled: list[Filled], common: Record) -> EvaluationResults:
        dataset, fusion, rows = self._dataset, self._fusion, filled[-1].kept
        samples = [dataset.samples[row] for row in rows]
        truth = np.array([self._outputs[str(sample.label)] for sample in samples])
        mean, views = np.zeros((len(rows), fusion.width), np.float32), []
        for view, one in zip(fusion.views, filled, strict=True):
            file = _file_name(view)
            probabilities = np.load(self.out / file, mmap_mode="r")[np.isin(one.kept, rows)]
            mean += probabilities / len(filled)
            about = {"model": view.net.title, "kind": view.kind, "short_side": view.short_side, "file": file}
            views.append(about | {"computed": one.computed} | _errors(ranks_of(truth, probabilities)))

        ranks, said = ranks_of(truth, mean), mean.argmax(axis=1)
        index = [
            {"path": sample.path, "label": sample.label, "split": sample.split, "output": output, "rank": rank + 1}
            for sample, output, rank in zip(samples, truth.tolist(), ranks.tolist(), strict=True)
        ]
        write_lines(self.out / INDEX, index)
        surest = np.argsort(-mean.max(axis=1), kind="stable")
        mistakes = [
            {"path": samples[row].path, "label": spelt_out(str(samples[row].label)), "rank": int(ranks[row]) + 1}
            | {"said": fusion.classes[said[row]], "probability": float(mean[row].max())}
            for row in surest[ranks[surest] > 0][:_MISTAKES_KEPT]
        ]

        scales = list(dict.fromkeys(view.short_side for view in fusion.views))
        weights = list({view.net: view.net.record(view.reading) for view in fusion.views}.values())
        row, remarks = None, [f"The scored pictures have {describe_classes(dataset.classes)}.", *dataset.remarks]
        remarks += self._trained_on(samples, filled[-1].contents)
        remarks += _doubts(ranks, len(self._outputs), fusion.width)
        if is_ilsvrc(fusion.labels or ()):
            row = nearest_row([net.config["architecture"] for net in fusion.nets], self.views, scales)
            remarks += departures(row, weights, self.views, scales, len(rows))
        without_leaks = None
        if leaked := leaks_into(dataset, fusion.views[0].reading):
            clean = ranks[[sample.path not in leaked for sample in samples]]
            without_leaks = {"pictures": len(clean), "metrics": _errors(clean)["metrics"] if len(clean) else {}}
        return EvaluationResults(
            **common,
            **_errors(ranks),
            settings={"models": [net.title for net in fusion.nets], "views": self.views, "scales": scales},
            weights=weights,
            split=samples[0].split,
            pictures=len(rows),
            classes={"data": len(self._outputs), "model": fusion.width},
            without_leaks=without_leaks,
            paper=row,
            views=views,
            mistakes=mistakes,
            remarks=remarks,
        )


def _each_once(dataset: Dataset) -> Dataset:
    """A list of boxes has a row for each object."""
    first: dict[str, Sample] = {}
    for sample in dataset.samples:
        if (other := first.setdefault(sample.path, sample)).label != sample.label:
            raise DataError(
                f'{sample.path} is both "{other.label}" and "{sample.label}". Top-1 and top-5 error need one class '
                "for each picture; `vggzoo extract --svm` scores pictures that have several."
            )
    return replace(dataset, samples=tuple(first.values()))


def _file_name(view: View) -> str:
    """The checksum keeps apart the views that differ in no other part of the name, as two precisions do."""
    checksum = sha256(json.dumps(view.record(), sort_keys=True).encode()).hexdigest()[:8]
    model = re.sub(r"[^A-Za-z0-9_]+", "-", Path(view.net.title).name)[:60].strip("-")
    return f"views/{model}-{view.kind}-{view.short_side}-{checksum}.npy"


def _errors(ranks: np.ndarray) -> dict[str, Any]:
    return error_rates({"top1_error": ranks >= 1, "top5_error": ranks >= 5})


def _doubts(ranks: np.ndarray, classes: int, outputs: int) -> Iterator[str]:
    if classes < outputs:
        yield f"The pictures are of {classes:,} classes. The model still chooses among all its {outputs:,}."
    if len(ranks) >= _ENOUGH_TO_TELL_GUESSING and interval(int((ranks == 0).sum()), len(ranks))[0] <= 1 / outputs:
        yield "This is no better than guessing. Check that the labels are right, and that the weights are for them."
