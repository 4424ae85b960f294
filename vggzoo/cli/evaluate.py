"""`vggzoo evaluate`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from vggzoo.cli import options
from vggzoo.cli.options import Device, Models, Out, Precision, Scales, Seed, Strict, Views, command_line, parse_scales
from vggzoo.cli.terminal import counting, note, say

SplitName = Annotated[
    str | None, Option(metavar="train|val|test", help="The pictures to score.  [default: test if labelled, else val]")
]


def evaluate(
    context: Context,
    data: Annotated[Path, Argument(help="ILSVRC in any usual layout, a folder of class folders, or a CSV list.")],
    out: Out = None,
    model: Models = None,
    scales: Scales = None,
    views: Views = None,
    split: SplitName = None,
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
    """Measure top-1 and top-5 error by the paper's protocols. Several models are fused."""
    from vggzoo.evaluation.run import Evaluation
    from vggzoo.registry import DEFAULT_MODEL
    from vggzoo.runs.folder import default_folder

    # The folder does not depend on the models and views, so that another combination finds those already computed.
    folder = out or default_folder(data, ["evaluate", split, *options.reading_flags(context)])
    models, sides = model or [DEFAULT_MODEL], parse_scales(scales)
    job = Evaluation(
        data,
        folder,
        models,
        views or "dense",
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
    with counting("Evaluating") as progress:
        job.run(progress, lambda results: _present(folder, results))


def _present(folder: Path, results: dict[str, Any]) -> None:
    from vggzoo.reports.evaluation import headline, write_report

    write_report(folder / "report.html", results)
    for skipped in results["skipped"]:
        note(f"Skipped {skipped['path']}: {skipped['reason']}.")
    for line in (*headline(results), *results["remarks"]):
        say(line)
    say(f"Wrote {folder}: results.json, report.html and each view's probabilities.")
