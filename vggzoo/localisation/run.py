"""`vggzoo localise`: from pictures, or from DATA with boxes, to a run's folder."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from vggzoo.data.datasets import NO_OPTIONS, ListOptions, NoBoxes, find_images
from vggzoo.data.images import UnreadableImage
from vggzoo.data.reading import PixelRange, Reading
from vggzoo.data.samples import are_ilsvrc_val
from vggzoo.engine.ranks import is_leader, joined
from vggzoo.engine.streams import workers
from vggzoo.errors import DataError, SettingError
from vggzoo.evaluation.classes import is_ilsvrc, outputs_for, spelt_out
from vggzoo.evaluation.scoring import pictures_to_score
from vggzoo.files import replacing, write_text
from vggzoo.localisation import scoring
from vggzoo.localisation.boxes import in_pixels
from vggzoo.localisation.drawing import ANSWER, TRUE, Mark, drawn
from vggzoo.localisation.found import Found
from vggzoo.localisation.localiser import Localiser
from vggzoo.localisation.scoring import Truth
from vggzoo.runs.contents import contents_of
from vggzoo.runs.filling import Item, Progress, assist, fill
from vggzoo.runs.folder import claimed, write_lines, write_results
from vggzoo.runs.rerun import continue_run

Line = dict[str, Any]

_SHOWN = 48  # pictures on the page, and all that are drawn of a labelled set
_DRAWINGS = ".drawings.json"
_WORTH_DRAWING = 0.5  # of the best guess's score


@dataclass(frozen=True)
class _Pictures:
    root: Path
    truths: dict[str, Truth]
    """By each picture's path. A plain picture's is empty."""
    as_stored: bool = False
    split: str | None = None
    remarks: Sequence[str] = ()
    data: Path | None = None
    """The list or folder, where it is scored."""

    @property
    def classes(self) -> list[str]:
        return sorted({label for truth in self.truths.values() for label in truth})


@dataclass(frozen=True)
class Localisation:
    sources: Sequence[Path]
    runs: Sequence[Path]
    out: Path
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
    """Whether to replace the scores of other DATA."""

    def run(self, progress: Progress, report: Callable[[dict[str, Any], list[Line]], None]) -> None:
        """Write the folder, and hand `report` the content of `results.json` and `boxes.jsonl` while it is held."""
        with joined():
            pictures = self._pictures()
            reading = Reading.of(
                [pictures.root / path for path in pictures.truths], pictures.as_stored, self.pixel_range
            )
            localiser = Localiser(self.runs, self.views, self.scales, self.device, self.precision, reading)
            outputs_for(pictures.classes, localiser.labels, str(self.runs[0]))

            def work(items: Sequence[Item]) -> Iterator[np.ndarray | UnreadableImage]:
                return localiser.rows([item.file for item in items])

            if not is_leader():
                assist(localiser.record(), work)
                return
            with claimed(self.out, "localise"):
                paths, file = list(pictures.truths), self.out / "rows.npy"
                items = [Item(pictures.root / path) for path in paths]
                strict = self.strict or bool(pictures.classes and are_ilsvrc_val(paths))
                stale = [self.out / name for name in ("boxes.jsonl", "results.json", "report.html")]
                contents = contents_of([item.file for item in items])
                by_path = dict(zip(paths, contents, strict=True))
                continue_run(self.out, "localise", pictures.data, pictures.root, by_path, self.overwrite)
                earlier = self._earlier_drawings()
                filled = fill(file, localiser.width, localiser.record(), work, items, contents, strict, progress, stale)
                kept = {paths[index]: row for index, row in zip(filled.kept, np.load(file, mmap_mode="r"), strict=True)}
                drawings = self._draw(pictures, localiser, kept, earlier)
                lines = [_line(path, localiser.found(row), pictures, drawings.get(path)) for path, row in kept.items()]
                write_lines(self.out / "boxes.jsonl", lines)
                results = {
                    "command": self.command,
                    "data": str(pictures.root.resolve()),
                    "split": pictures.split,
                    "pictures": len(kept),
                    "computed": filled.computed,
                    "skipped": [{"path": paths[index], "reason": reason} for index, reason in filled.skipped.items()],
                    "settings": {
                        "runs": [run.resolve().name for run in self.runs],
                        "views": self.views,
                        "scales": localiser.scales,
                    },
                    "weights": [net.record(net.as_trained(reading)) for net in localiser.nets],
                    "shown": [line for line in lines if line["drawn"]][:_SHOWN],
                    **self._findings(pictures, localiser, kept),
                }
                report(write_results(self.out, "localise", results), lines)

    def _pictures(self) -> _Pictures:
        """One DATA with boxes is scored. Anything else is only pictures."""
        out = self.out.resolve()
        if inside := [source for source in self.sources if source.resolve().is_relative_to(out)]:
            raise SettingError(f"{inside[0]} lies in the folder that is to be written. Choose another --out.")
        if len(self.sources) == 1:
            with suppress(*() if self.split else (NoBoxes,)):
                dataset, remarks = pictures_to_score(self.sources[0], self.split, boxes=True, options=self.options)
                split, data = dataset.samples[0].split, dataset.source or dataset.root
                return _Pictures(dataset.root, scoring.truths_of(dataset), dataset.as_stored, split, remarks, data)
        elif self.split:
            raise SettingError("--split chooses among the rows of one DATA. Give one, or leave it out.")
        files = [file for file in find_images(self.sources, self.options) if not file.resolve().is_relative_to(out)]
        if not files:
            raise DataError(f"The only pictures given lie in {self.out}, which is to be written. Choose another --out.")
        return _Pictures(Path(), {str(file): {} for file in files})

    def _findings(self, pictures: _Pictures, localiser: Localiser, kept: dict[str, np.ndarray]) -> dict[str, Any]:
        if not pictures.classes:
            return {"metrics": {}, "paper": None, "remarks": []}
        pairs = ((localiser.found(row), pictures.truths[path]) for path, row in kept.items())
        paper = scoring.PAPER[self.views] if is_ilsvrc(localiser.labels) else None
        remarks = [*pictures.remarks, *["These weights are not the paper's."] * bool(paper)]
        return scoring.errors(pairs, localiser.trained[0].mean_boxes) | {"paper": paper, "remarks": remarks}

    def _draw(
        self, pictures: _Pictures, localiser: Localiser, kept: dict[str, np.ndarray], earlier: list[str]
    ) -> dict[str, str]:
        """Every plain picture, or evenly spaced ones of a labelled set. Returns where each is in the folder."""
        paths = list(kept)[:: -(-len(kept) // _SHOWN) if pictures.classes else 1]
        digits = len(str(len(paths)))
        for name in earlier:
            (self.out / "pictures" / Path(name).name).unlink(missing_ok=True)
        stems = {path: f"pictures/{at:0{digits}}-{Path(path).stem[:50]}" for at, path in enumerate(paths, start=1)}
        names = {path: self._free_name(stem) for path, stem in stems.items()}
        write_text(self.out / _DRAWINGS, json.dumps(list(names.values())))

        def draw(path: str) -> None:
            marks = _marks(localiser.found(kept[path]), pictures.truths[path])
            with replacing(self.out / names[path]) as draft:
                drawn(pictures.root / path, marks, localiser.reading).save(draft, quality=90)

        (self.out / "pictures").mkdir(exist_ok=True)
        with workers(4) as pool:
            list(pool.map(draw, paths))
        return names

    def _earlier_drawings(self) -> list[str]:
        """The files under `pictures/` that are ours to replace. Any others are the user's."""
        names, lines = [], self.out / "boxes.jsonl"
        with suppress(OSError, ValueError):
            return json.loads((self.out / _DRAWINGS).read_bytes())
        with suppress(OSError, ValueError):  # the visible list, which goes while the rows change
            names = [name for line in lines.read_bytes().splitlines() if (name := json.loads(line)["drawn"])]
        write_text(self.out / _DRAWINGS, json.dumps(names))
        return names

    def _free_name(self, stem: str) -> str:
        names = (f"{stem}{'_' * extra}.jpg" for extra in count())
        return next(name for name in names if not os.path.lexists(self.out / name))


def _marks(found: Found, truth: Truth) -> Iterator[Mark]:
    def short(label: str) -> str:
        return spelt_out(label).partition(", ")[0]

    yield from (Mark(box, TRUE) for boxes in truth.values() for box in boxes)
    if truth and found.central:
        yield from (Mark(tuple(found.central[label]), ANSWER, short(label)) for label in truth)
        return
    for label, score, box in reversed(found.guesses):
        if score >= _WORTH_DRAWING * found.guesses[0].score:
            yield Mark(tuple(box), ANSWER, f"{short(label)} {score:.0%}")


def _line(path: str, found: Found, pictures: _Pictures, drawing: str | None) -> Line:
    line = {
        "path": path,
        "labels": [spelt_out(guess.label) for guess in found.guesses],
        "scores": [guess.score for guess in found.guesses],
        "boxes": [in_pixels(guess.box) for guess in found.guesses],
        "drawn": drawing,
    }
    hits = {
        spelt_out(label): scoring.is_hit(scoring.answers_for(found, label), boxes)
        for label, boxes in pictures.truths[path].items()
    }
    return line | ({"found": hits} if hits else {})
