"""The words and the page that present the results of `vggzoo evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vggzoo.reports.figures import Figure, figure, in_columns, manner
from vggzoo.reports.page import write_page
from vggzoo.reports.pictures import thumbnail
from vggzoo.runs.sharing import shareable


def headline(results: dict[str, Any]) -> Iterator[str]:
    yield _summary(results)
    yield from in_columns(_figures(results))


def write_report(path: Path, results: dict[str, Any]) -> None:
    """`results` are those of `results.json`, with their full paths. Thumbnails come from the pictures."""
    results, file_of = shareable(results)
    values = {"run": results, "name": results["data"], "summary": _summary(results), "figures": list(_figures(results))}
    write_page(path, "evaluation.html", **values, thumbnail=lambda picture: thumbnail(file_of(picture), 200))


def _summary(results: dict[str, Any]) -> str:
    settings, split = results["settings"], f"{results['split']} " if results["split"] else ""
    computed, rows = sum(view["computed"] for view in results["views"]), results["pictures"] * len(results["views"])
    reuse = f" ({computed:,} views computed, {rows - computed:,} reused)" if computed < rows else ""
    return f"{' + '.join(settings['models'])}, {manner(settings)}, on {results['pictures']:,} {split}pictures{reuse}."


def _figures(results: dict[str, Any]) -> Iterator[Figure]:
    yield figure("Top-1 error", results, "top1_error")
    if results["classes"]["model"] > 5:
        yield figure("Top-5 error", results, "top5_error")
    if paper := results["paper"]:
        source = f"{paper['nets']} trained at S={paper['trained_at']}, {manner(paper)}"
        yield Figure("The paper", f"{paper['top1_error']:.1%} / {paper['top5_error']:.1%}", source)
