"""`vggzoo localise`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from vggzoo.cli import options
from vggzoo.cli.evaluate import SplitName
from vggzoo.cli.options import Device, Out, Precision, Scales, Seed, Strict, command_line, parse_scales
from vggzoo.cli.terminal import counting, note, say


def localise(
    context: Context,
    images: Annotated[
        list[Path], Argument(help="Pictures, folders or lists of them, or one DATA with boxes to score.")
    ],
    run: Annotated[list[Path], Option(help="A folder that `vggzoo train localise` wrote. May be repeated, to fuse.")],
    views: Annotated[str, Option(metavar="single-crop|dense", help="The simple protocol or the full one.")] = "dense",
    scales: Scales = None,
    out: Out = None,
    split: SplitName = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each picture.")] = False,
    strict: Strict = False,
    overwrite: options.Overwrite = False,
    images_folder: options.ImagesFolder = None,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
    group_column: options.GroupColumn = None,
    pixel_range: options.PixelRange = None,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
) -> None:
    """Find classes and their boxes, and draw them. On labelled data, measure the localisation error."""
    from vggzoo.localisation.run import Localisation
    from vggzoo.reports.localisation import headline, write_report
    from vggzoo.runs.folder import default_folder

    sides = parse_scales(scales)
    settings = ["localise", [str(path.resolve()) for path in (*images, *run)], views, sides, split, precision]
    folder = out or default_folder(images[0], [*settings, *options.reading_flags(context)])

    def present(results: dict[str, Any], lines: list[dict[str, Any]]) -> None:
        write_report(folder / "report.html", results)
        for skipped in results["skipped"]:
            note(f"Skipped {skipped['path']}: {skipped['reason']}.")
        for line in lines:
            if as_json:
                print(json.dumps(line))
            elif not results["metrics"]:
                _show(line)
        wrote = f"Wrote {folder}: boxes.jsonl, report.html and the drawn pictures."
        for remark in (*headline(results), *results["remarks"], wrote):
            (note if as_json else say)(remark)

    job = Localisation(
        images,
        run,
        folder,
        views,
        sides,
        split,
        strict,
        device,
        precision,
        command_line(context),
        options.parse_range(pixel_range),
        options.list_options(context),
        overwrite,
    )
    with counting("Localising") as progress:
        job.run(progress, present)


def _show(line: dict[str, Any]) -> None:
    say(line["path"])
    for label, score, (xmin, ymin, xmax, ymax) in zip(line["labels"], line["scores"], line["boxes"], strict=True):
        say(f"  {score:6.1%}  {f'x {xmin}–{xmax}':<12} {f'y {ymin}–{ymax}':<12} {label}")
