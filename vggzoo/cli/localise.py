"""`vggzoo localise`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from vggzoo.cli.options import Flags, Out, Scales, SplitName, parse_scales, with_flags
from vggzoo.cli.terminal import counting, note, say


@with_flags()
def localise(
    flags: Flags,
    images: Annotated[
        list[Path], Argument(help="Pictures, folders or lists of them, or one DATA with boxes to score.")
    ],
    run: Annotated[list[Path], Option(help="A folder that `vggzoo train localise` wrote. May be repeated, to fuse.")],
    views: Annotated[str, Option(metavar="single-crop|dense", help="The simple protocol or the full one.")] = "dense",
    scales: Scales = None,
    out: Out = None,
    split: SplitName = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each picture.")] = False,
) -> None:
    """Find classes and their boxes, and draw them. On labelled data, measure the localisation error."""
    from vggzoo.localisation.run import Localisation
    from vggzoo.reports.results import present
    from vggzoo.runs.job import default_folder

    sides = parse_scales(scales)
    settings = ["localise", [str(path.resolve()) for path in (*images, *run)], views, sides, split, flags.precision]
    folder = out or default_folder(images[0], [*settings, *flags.reading])
    job = Localisation(images, folder, run, views, sides, split, **flags.for_job())
    lines: list[str] = []
    with counting("Localising") as progress:
        results = job.run(progress, lambda results: lines.extend(present(folder, results)), note)
    for line in job.lines if results and (as_json or not results.metrics) else ():
        _show(line, as_json)
    (note if as_json else say)(*lines)


def _show(line: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(line))
        return
    say(line["path"])
    for label, score, (xmin, ymin, xmax, ymax) in zip(line["labels"], line["scores"], line["boxes"], strict=True):
        say(f"  {score:6.1%}  {f'x {xmin}–{xmax}':<12} {f'y {ymin}–{ymax}':<12} {label}")
