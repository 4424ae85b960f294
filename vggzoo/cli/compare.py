"""`vggzoo compare`"""

import csv
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from vggzoo.cli.options import Flags, with_flags
from vggzoo.cli.terminal import counting, note, say, spreadsheet_text
from vggzoo.errors import SettingError

if TYPE_CHECKING:
    from vggzoo.runs.results import ComparisonResults, Entry


@with_flags(
    "images_folder",
    "path_column",
    "label_column",
    "split_column",
    "group_column",
    strict="Stop at an unpaired file or a pair that cannot be compared, rather than leave it out.",
    overwrite="Replace the results in --out for another A or B.",
    pixel_range="For more than 8 bits, such as 0,4095.  [default: 0,65535; for floats 0,1 or -1,1 or 0,255]",
)
def compare(
    flags: Flags,
    a: Annotated[Path, Argument(help="A picture, or a folder of them.")],
    b: Annotated[Path, Argument(help="Another picture, or a folder with the same names, whatever the extension.")],
    metric: Annotated[
        list[str] | None,
        Option(metavar="lpips|dists", help="May be repeated. The first ranks the pairs.  [default: lpips]"),
    ] = None,
    out: Annotated[
        Path | None, Option(help="The run's folder.  [default: one under runs/ for two folders, none for two pictures]")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each pair.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a table with a row for each pair.")] = False,
) -> None:
    """Measure how different pictures look, by LPIPS or DISTS.

    Unpaired files and pairs of unequal sizes are named and left out. With --strict they are errors.
    """
    if as_json and as_csv:
        raise SettingError("Give either --json or --csv.")
    from vggzoo.data.datasets import existing
    from vggzoo.perceptual.compare import Comparison
    from vggzoo.reports.comparison import present
    from vggzoo.runs.job import default_folder
    from vggzoo.runs.results import open_run

    def report(results: "ComparisonResults") -> None:
        summary = present(job.out, results) if keeps_folder else results.remarks
        if as_json or as_csv:
            _show(results, open_run(job.out).index, as_json)
        elif not keeps_folder:
            for name, value in results.metrics.items():
                say(f"{name.upper()} " * (len(results.metrics) > 1) + f"{value:.4f}")
        (say if keeps_folder and not (as_json or as_csv) else note)(*summary)

    keeps_folder = existing(a).is_dir() or out
    folder = out or default_folder(a, ["compare", str(existing(b).resolve()), *flags.reading])
    job = Comparison(a, folder, b, metric or ["lpips"], **flags.for_job())
    if keeps_folder:
        with counting("Comparing", unit="pairs") as progress:
            job.run(progress, report, note)
    else:
        with TemporaryDirectory() as scratch:
            job.out, job.worst = Path(scratch), 0
            job.run(report=report)


def _show(results: "ComparisonResults", index: list["Entry"], as_json: bool) -> None:
    """What was left out has a row too, with its reason and no distances."""
    columns = ["path", "against", *results.metrics, "reason"]
    rows = [
        *({key: getattr(entry, key) for key in columns[:-1]} for entry in index),
        *results.skipped,
        *results.unpaired,
    ]
    if as_json:
        for row in rows:
            print(json.dumps({column: row.get(column) for column in columns}))
        return
    cells = ([_cell(row.get(column)) for column in columns] for row in rows)
    csv.writer(sys.stdout, lineterminator="\n").writerows([columns, *cells])


def _cell(value: str | float | None) -> str:
    return f"{value:.6g}" if isinstance(value, float) else spreadsheet_text(value or "")
