"""`vggzoo predict`"""

import csv
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vggzoo.cli.options import Flags, Models, Scales, Views, parse_scales, with_flags
from vggzoo.cli.terminal import counting, note, say, spreadsheet_text
from vggzoo.errors import DataError, SettingError

if TYPE_CHECKING:
    from vggzoo.runs.rows import Item


@with_flags("overwrite", "label_column", "split_column", "group_column")
def predict(
    flags: Flags,
    images: Annotated[list[Path], Argument(help="Pictures, folders of them, or CSV lists.")],
    run: Annotated[Path | None, Option(help="Use the classifier that `extract --svm` wrote to this folder.")] = None,
    model: Models = None,
    views: Views = None,
    scales: Scales = None,
    top: Annotated[int, Option(min=1, help="How many classes to give for each picture.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object a line.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a table with a row for each picture and class.")] = False,
) -> None:
    """Classify pictures. A model's scores are probabilities; a run's are the SVM's margins."""
    if run and (model or views or scales):
        raise SettingError("A run's classifier fixes its own model, views and scales. Give either --run or those.")
    if as_json and as_csv:
        raise SettingError("Give either --json or --csv.")
    from vggzoo.data.datasets import find_images
    from vggzoo.data.images import ILSVRC, Reading, UnreadableImage, are_named_as

    listed, ends = flags.list_options, flags.black_and_white
    if run:
        from vggzoo.features.classifier import Classifier

        classifier = Classifier.load(run)
        items = classifier.items(images, listed)
        files, results = list(map(_name, items)), classifier.margins(items, flags.device, flags.precision, ends)
        classes, score = classifier.classes, "margin"
    else:
        from vggzoo.evaluation.fusion import Fusion
        from vggzoo.models.registry import DEFAULT_MODEL

        files = list(map(str, find_images(images, listed)))
        reading = Reading.of(files, are_named_as(ILSVRC, files), ends)
        models, sides = model or [DEFAULT_MODEL], parse_scales(scales)
        fusion = Fusion(models, views or "dense", sides, flags.device, flags.precision, reading)
        results, classes, score = fusion(files), fusion.classes, "probability"

    form, unread = "json" if as_json else "csv" if as_csv else "text", 0
    if as_csv:
        print(f"path,rank,label,{score}")
    with counting("Classifying", wanted=len(files) > 1 and not sys.stdout.isatty()) as progress:
        progress(0, len(files))
        for done, (file, result) in enumerate(zip(files, results, strict=True), start=1):
            if not isinstance(result, UnreadableImage):
                best = (-result).argsort(kind="stable")[:top]
                _show(form, score, file, [classes[index] for index in best], result[best].tolist())
            elif flags.strict or len(files) == 1:
                raise result
            else:
                note(f"Skipped {file}: {result.reason}.")
                unread += 1
            progress(done, len(files))
    if unread == len(files):
        raise DataError("None of the pictures can be read.")


def _name(item: "Item") -> str:
    """A box follows its picture's path as in a URL."""
    if not item.box:
        return str(item.file)
    left, top, right, bottom = item.box
    return f"{item.file}#xywh={left:g},{top:g},{right - left:g},{bottom - top:g}"


def _show(form: str, score: str, path: str, labels: list[str], scores: list[float]) -> None:
    if form == "json":
        print(json.dumps({"path": path, "labels": labels, "scores": scores}))
    elif form == "csv":
        ranked = enumerate(zip(map(spreadsheet_text, labels), scores, strict=True), start=1)
        rows = ([spreadsheet_text(path), rank, label, f"{value:.6g}"] for rank, (label, value) in ranked)
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
    else:
        line = "  margin {:+.2f}  {}" if score == "margin" else "  {:6.1%}  {}"
        say(path, *map(line.format, scores, labels))
