"""`vggzoo localise`: from pictures, or from DATA with boxes, to a run's folder."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vggzoo.boxes import Box, NoBoxes, Truth, in_pixels, is_hit
from vggzoo.data.datasets import find_images, pictures_to_score
from vggzoo.data.images import AS_SEEN, Reading, Source
from vggzoo.data.samples import Dataset, truths_of
from vggzoo.distributed import Ranks
from vggzoo.errors import DataError, SettingError
from vggzoo.files import replacing, write_lines, write_text
from vggzoo.localisation.localiser import Found, Localiser
from vggzoo.metrics import error_rates
from vggzoo.models.outputs import is_ilsvrc, outputs_for, spelt_out
from vggzoo.paper import LOCALISATION
from vggzoo.parallel import workers
from vggzoo.runs.job import Job, Work
from vggzoo.runs.results import BOX_ROWS, BOXES, REPORT, RESULTS, LocalisationResults, Record
from vggzoo.runs.rows import Filled, Item, RowFile, on_files
from vggzoo.splits.copies import leaks_into

_SHOWN = 48  # pictures on the page, and all that are drawn of a labelled set
_DRAWINGS = ".drawings.json"
_WORTH_DRAWING = 0.5  # of the best guess's score

ANSWER, TRUE = (217, 72, 15), (47, 111, 222)
_LONGEST_SIDE = 4096
_LONGEST_CAPTION = 40


class Mark(NamedTuple):
    box: Box
    colour: tuple[int, int, int]
    caption: str = ""


@dataclass
class Localisation(Job[LocalisationResults]):
    NAME = "localise"
    data: Sequence[Path]
    runs: Sequence[Path]
    views: str = "dense"
    scales: Sequence[int] | None = None
    split: str | None = None

    def _prepare(self, ranks: Ranks) -> Work:
        self._dataset, self._truths = dataset, truths = self._read()
        paths, files = list(truths), [dataset.root / path for path in truths]
        reading = Reading.of(files, dataset.as_stored, self.pixel_range)
        localiser = Localiser(self.runs, self.views, self.scales, self.device, self.precision, reading)
        outputs_for(dataset.classes, localiser.labels, str(self.runs[0]))
        self._localiser, self._weights = localiser, [net.record(net.as_trained(reading)) for net in localiser.nets]
        stale = [self.out / name for name in (BOXES, RESULTS, REPORT)]
        file = RowFile(self.out / BOX_ROWS, localiser.width, localiser.record(), on_files(localiser.rows), stale)
        data = (dataset.source or dataset.root) if dataset.samples else None
        return Work(dataset.root, data, paths, list(map(Item, files)), [file], bool(data and dataset.is_benchmark))

    def _begin(self) -> None:
        """Note the files under `pictures/` that are ours to replace. Any others are the user's."""
        self._drawn: list[str] = []
        with suppress(OSError, ValueError):
            self._drawn = json.loads((self.out / _DRAWINGS).read_bytes())
            return
        with suppress(OSError, ValueError):  # the visible list, which goes while the rows change
            lines = (self.out / BOXES).read_bytes().splitlines()
            self._drawn = [name for line in lines if (name := json.loads(line)["drawn"])]
        write_text(self.out / _DRAWINGS, json.dumps(self._drawn))

    def _finish(self, filled: list[Filled], common: Record) -> LocalisationResults:
        dataset, truths, localiser, paths = self._dataset, self._truths, self._localiser, list(self._truths)
        [done], rows = filled, np.load(self.out / BOX_ROWS, mmap_mode="r")
        kept = {paths[index]: row for index, row in zip(done.kept, rows, strict=True)}
        drawings = self._draw(kept)
        self.lines = [_line(path, localiser.found(row), truths[path], drawings.get(path)) for path, row in kept.items()]
        """Those of `boxes.jsonl`."""
        write_lines(self.out / BOXES, self.lines)

        pairs = {path: (localiser.found(row), truths[path]) for path, row in kept.items() if truths[path]}
        mean_boxes, without_leaks = localiser.trained[0].mean_boxes, None
        if leaked := leaks_into(dataset, localiser.reading):
            clean = [pair for path, pair in pairs.items() if path not in leaked]
            without_leaks = {"pictures": len(clean), "metrics": errors(clean, mean_boxes).get("metrics", {})}
        paper = LOCALISATION[self.views] if dataset.samples and is_ilsvrc(localiser.labels) else None
        runs = [run.resolve().name for run in self.runs]
        return LocalisationResults(
            **common,
            **errors(list(pairs.values()), mean_boxes),
            without_leaks=without_leaks,
            settings={"runs": runs, "views": self.views, "scales": localiser.scales},
            weights=self._weights,
            split=dataset.samples[0].split if dataset.samples else None,
            pictures=len(kept),
            computed=done.computed,
            shown=[line for line in self.lines if line["drawn"]][:_SHOWN],
            paper=paper,
            remarks=[*dataset.remarks, *["These weights are not the paper's."] * bool(paper)],
        )

    def _read(self) -> tuple[Dataset, dict[str, Truth]]:
        """One DATA with boxes is scored. Anything else is only pictures, which have no samples and no truth."""
        out = self.out.resolve()
        if inside := [source for source in self.data if source.resolve().is_relative_to(out)]:
            raise SettingError(f"{inside[0]} lies in the folder that is to be written. Choose another --out.")
        if len(self.data) == 1:
            with suppress(*() if self.split else (NoBoxes,)):
                dataset = pictures_to_score(self.data[0], self.split, boxes=True, options=self.options)
                return dataset, truths_of(dataset)
        elif self.split:
            raise SettingError("--split chooses among the rows of one DATA. Give one, or leave it out.")
        files = [file for file in find_images(self.data, self.options) if not file.resolve().is_relative_to(out)]
        if not files:
            raise DataError(f"The only pictures given lie in {self.out}, which is to be written. Choose another --out.")
        return Dataset(Path(), ()), {str(file): {} for file in files}

    def _draw(self, kept: dict[str, np.ndarray]) -> dict[str, str]:
        """Every plain picture, or evenly spaced ones of a labelled set. Returns where each is in the folder."""
        dataset, localiser = self._dataset, self._localiser
        paths = list(kept)[:: -(-len(kept) // _SHOWN) if dataset.samples else 1]
        digits = len(str(len(paths)))
        for name in self._drawn:
            (self.out / "pictures" / Path(name).name).unlink(missing_ok=True)
        stems = {path: f"pictures/{at:0{digits}}-{Path(path).stem[:50]}" for at, path in enumerate(paths, start=1)}
        names = {path: self._free_name(stem) for path, stem in stems.items()}
        write_text(self.out / _DRAWINGS, json.dumps(list(names.values())))

        def draw(path: str) -> None:
            marks = _marks(localiser.found(kept[path]), self._truths[path])
            with replacing(self.out / names[path]) as temporary:
                drawn(dataset.root / path, marks, localiser.reading).save(temporary, quality=90)

        (self.out / "pictures").mkdir(exist_ok=True)
        with workers(4) as pool:
            list(pool.map(draw, paths))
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


def _line(path: str, found: Found, truth: Truth, drawing: str | None) -> Record:
    line = {
        "path": path,
        "labels": [spelt_out(guess.label) for guess in found.guesses],
        "scores": [guess.score for guess in found.guesses],
        "boxes": [in_pixels(guess.box) for guess in found.guesses],
        "drawn": drawing,
    }
    hits = {spelt_out(label): _is_found(found, label, boxes) for label, boxes in truth.items()}
    return line | ({"found": hits} if hits else {})


def _is_found(found: Found, label: str, true_boxes: Sequence[Box]) -> bool:
    """The simple protocol is given the true class. The dense one must have it among its guesses."""
    guesses = (guess.box for guess in found.guesses if guess.label == label)
    return is_hit([found.central[label]] if found.central else guesses, true_boxes)


def errors(pictures: Sequence[tuple[Found, Truth]], mean_boxes: Mapping[str, Sequence[float]]) -> Record:
    """Each picture counts once for each class in it. The baseline is the true class's mean box."""
    labels, wrong, baseline = [], [], []
    for found, truth in pictures:
        for label, true_boxes in truth.items():
            labels.append(label)
            wrong.append(not _is_found(found, label, true_boxes))
            baseline.append(not is_hit([np.multiply(mean_boxes.get(label, 0), found.size * 2)], true_boxes))
    cases, misses = Counter(labels), Counter(compress(labels, wrong))
    classes = [{"name": name, "cases": cases[name], "error": misses[name] / cases[name]} for name in sorted(cases)]
    rates = error_rates({"localisation_error": np.array(wrong), "mean_box_error": np.array(baseline)}) if cases else {}
    return {"cases": len(wrong), "classes": classes, **rates}


def drawn(source: Source, marks: Iterable[Mark], reading: Reading = AS_SEEN) -> Image.Image:
    """A box's line lies on its outermost pixels and inside them. Later marks cover earlier ones."""
    image = reading.image(source)
    size = image.size
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    factors = [new / old for new, old in zip(image.size, size, strict=True)] * 2
    line = max(1, round(max(image.size) / 160))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(10, 6 * line))
    for box, colour, caption in marks:
        corners = in_pixels(edge * factor for edge, factor in zip(box, factors, strict=True))
        pen.rectangle(corners, outline=colour, width=line)
        if text := " ".join(caption.split())[-_LONGEST_CAPTION:]:
            _, _, width, height = pen.textbbox((line, line), text, font)
            x, y = max(0, min(corners[0], image.width - width - line)), min(corners[1], image.height - height - line)
            pen.rectangle((x, y, x + width + line, y + height + line), fill=colour)
            pen.text((x + line, y + line), text, "white", font)
    return image
