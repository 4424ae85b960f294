"""`vggzoo extract`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vggzoo.cli.options import Flags, Models, Out, Scales, Seed, parse_scales, with_flags
from vggzoo.cli.terminal import counting, note, say
from vggzoo.errors import SettingError


@with_flags()
def extract(
    flags: Flags,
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
    seed: Seed = 0,
) -> None:
    """Compute descriptors of pictures and, with --svm, a score and a classifier."""
    from vggzoo.features.descriptor import Settings
    from vggzoo.features.extract import Extraction
    from vggzoo.features.protocols import protocol_named
    from vggzoo.models.registry import DEFAULT_MODEL
    from vggzoo.reports.results import present
    from vggzoo.runs.job import default_folder

    paper = protocol_named(protocol) if protocol else None
    if paper and not data:
        raise SettingError(f"--protocol needs DATA: the folder that holds {paper.title}.")
    combine = combine or (paper.combine if paper else "stack")
    box = bool(paper and paper.box) if box is None else box
    settings = Settings(tuple(model or [DEFAULT_MODEL]), layer, parse_scales(scales), combine, flip, box)
    identity = [settings, protocol, flags.precision, seed, data is None, *flags.reading]
    folder = out or default_folder(data or Path("digits"), identity)
    job = Extraction(data, folder, settings, paper, svm, seed, **flags.for_job())
    with counting("Describing") as progress:
        job.run(progress, lambda results: say(*present(folder, results)), note)
