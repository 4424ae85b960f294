"""`vggzoo evaluate`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from vggzoo.cli.options import Flags, Models, Out, Scales, SplitName, Views, parse_scales, with_flags
from vggzoo.cli.terminal import counting, note, say


@with_flags()
def evaluate(
    flags: Flags,
    data: Annotated[Path, Argument(help="ILSVRC in any usual layout, a folder of class folders, or a CSV list.")],
    out: Out = None,
    model: Models = None,
    scales: Scales = None,
    views: Views = None,
    split: SplitName = None,
) -> None:
    """Measure top-1 and top-5 error by the paper's protocols. Several models are fused."""
    from vggzoo.evaluation.run import Evaluation
    from vggzoo.models.registry import DEFAULT_MODEL
    from vggzoo.reports.results import present
    from vggzoo.runs.job import default_folder

    # The folder does not depend on the models and views, so that another combination finds those already computed.
    folder = out or default_folder(data, ["evaluate", split, *flags.reading])
    models, sides = model or [DEFAULT_MODEL], parse_scales(scales)
    job = Evaluation(data, folder, models, views or "dense", sides, split, **flags.for_job())
    with counting("Evaluating") as progress:
        job.run(progress, lambda results: say(*present(folder, results)), note)
