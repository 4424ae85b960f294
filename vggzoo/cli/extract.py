"""`vggzoo extract`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from vggzoo.cli import options
from vggzoo.cli.options import Device, Models, Out, Precision, Scales, Seed, Strict, command_line, parse_scales
from vggzoo.cli.terminal import counting, note, say
from vggzoo.errors import SettingError


def extract(
    context: Context,
    data: Annotated[
        Path | None,
        Argument(help="A folder of class folders, a flat folder, a CSV list or a benchmark. Without it, a sample."),
    ] = None,
    svm: Annotated[bool, Option("--svm", help="Train a linear SVM, and score it on held-out pictures.")] = False,
    out: Out = None,
    model: Models = None,
    layer: Annotated[str | None, Option(help="A layer by the paper's name.  [default: relu7]")] = None,
    scales: Scales = None,
    combine: Annotated[str | None, Option(metavar="stack|mean", help="How scales combine.  [default: stack]")] = None,
    flip: Annotated[bool, Option(help="Average with the mirror image.")] = True,
    box: Annotated[
        bool | None, Option(help="Stack each row's box on its picture. On for voc2012-action.", show_default=False)
    ] = None,
    protocol: Annotated[
        str | None, Option(help="One of the paper's: caltech101, caltech256, voc2007, voc2012 or voc2012-action.")
    ] = None,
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
    """Compute descriptors of pictures and, with --svm, a score and a classifier."""
    from vggzoo.features.descriptor import Settings
    from vggzoo.features.extraction import Extraction
    from vggzoo.features.protocols import protocol_named
    from vggzoo.registry import DEFAULT_MODEL
    from vggzoo.runs.folder import default_folder

    paper = protocol_named(protocol) if protocol else None
    if paper and not data:
        raise SettingError(f"--protocol needs DATA: the folder that holds {paper.title}.")
    combine = combine or (paper.combine if paper else "stack")
    box = bool(paper and paper.box) if box is None else box
    settings = Settings(tuple(model or [DEFAULT_MODEL]), layer, parse_scales(scales), combine, flip, box)
    folder = out or default_folder(
        data or Path("digits"), [settings, protocol, precision, seed, data is None, *options.reading_flags(context)]
    )
    job = Extraction(
        data or _sample(folder, overwrite),
        folder,
        settings,
        paper,
        svm,
        strict,
        seed,
        device,
        precision,
        command_line(context),
        options.parse_range(pixel_range),
        options.list_options(context),
        overwrite,
    )
    with counting("Describing") as progress:
        job.run(progress, note, lambda results: _present(folder, results))


def _sample(folder: Path, overwrite: bool) -> Path:
    from vggzoo.engine.ranks import is_leader
    from vggzoo.features.sample import ABOUT, write_sample
    from vggzoo.runs.folder import claimed

    if is_leader():
        if (folder / "features.npy").exists() and not (folder / "digits").exists() and not overwrite:
            raise SettingError(f"{folder} holds a run on other pictures, which the sample would replace. Give DATA.")
        note(f"No DATA was given, so this uses a built-in sample: {ABOUT}.")
        with claimed(folder, "extract"):
            write_sample(folder / "digits")
    return folder / "digits"


def _present(folder: Path, results: dict[str, Any]) -> None:
    from vggzoo.reports.extraction import headline, write_report

    write_report(folder / "report.html", results)
    for line in (*headline(results), *results["remarks"]):
        say(line)
    say(f"Wrote {folder}: {'classifier.safetensors, ' * bool(results['metrics'])}features.npy and report.html.")
