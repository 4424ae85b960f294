"""`vggzoo compare`"""

import csv
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Argument, Option

from vggzoo.cli.options import Flags, Out, with_flags
from vggzoo.cli.terminal import counting, note, say, spreadsheet_text
from vggzoo.errors import SettingError


@with_flags("images_folder", "path_column", "label_column", "split_column", "group_column")
def compare(
    flags: Flags,
    a: Annotated[Path, Argument(help="A picture, or a folder of them.")],
    b: Annotated[Path, Argument(help="Another picture, or a folder with the same names, whatever the extension.")],
    metric: Annotated[
        list[str] | None,
        Option(metavar="lpips|dists", help="May be repeated. The first ranks the pairs.  [default: lpips]"),
    ] = None,
    out: Out = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each pair.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a table with a row for each pair.")] = False,
) -> None:
    """Measure how different pictures look, by LPIPS or DISTS.

    Unpaired files and pairs of unequal sizes are named and left out. With --strict they are errors.
    """
    if as_json and as_csv:
        raise SettingError("Give either --json or --csv.")
    from vggzoo.perceptual.compare import Comparison
    from vggzoo.reports.comparison import present
    from vggzoo.runs.job import default_folder
    from vggzoo.runs.results import ComparisonResults, open_run

    def report(results: ComparisonResults) -> None:
        if as_json or as_csv:
            names = list(results.metrics)
            compared = (
                {key: getattr(one, key) for key in ("path", "against", *names)} for one in open_run(job.out).index
            )
            _show([*compared, *results.skipped, *results.unpaired], ["path", "against", *names, "reason"], as_json)
        if job.worst:
            (note if as_json or as_csv else say)(*present(job.out, results))
            return
        note(*results.remarks)
        for name, value in () if as_json or as_csv else results.metrics.items():
            say(f"{name.upper()} " * (len(results.metrics) > 1) + f"{value:.4f}")

    folder = out or default_folder(a, ["compare", str(b.resolve()), *flags.reading])
    job = Comparison(a, folder, b, metric or ["lpips"], **flags.for_job())
    if out or a.is_dir():
        with counting("Comparing") as progress:
            job.run(progress, report, note)
    else:
        with TemporaryDirectory() as scratch:
            job.out, job.worst = Path(scratch), 0
            job.run(report=report)


def _show(rows: list[dict[str, Any]], columns: list[str], as_json: bool) -> None:
    """What was left out has a row too, with its reason and no distances."""
    if as_json:
        for row in rows:
            print(json.dumps({column: row.get(column) for column in columns}))
        return
    cells = ([_cell(row.get(column)) for column in columns] for row in rows)
    csv.writer(sys.stdout, lineterminator="\n").writerows([columns, *cells])


def _cell(value: str | float | None) -> str:
    return f"{value:.6g}" if isinstance(value, float) else spreadsheet_text(value or "")
