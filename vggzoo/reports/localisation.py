"""The words and the page that present the results of `vggzoo localise`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vggzoo.evaluation.classes import spelt_out
from vggzoo.reports.figures import Figure, figure, in_columns, manner
from vggzoo.reports.page import write_page
from vggzoo.reports.pictures import thumbnail
from vggzoo.runs.sharing import shareable

_THUMBNAIL = 256


def headline(results: dict[str, Any]) -> Iterator[str]:
    yield _summary(results)
    yield from in_columns(_figures(results))


def write_report(path: Path, results: dict[str, Any]) -> None:
    """`results` are those of `results.json`. The drawn pictures lie beside `path`."""
    results, _ = shareable(results)
    classes = [one | {"name": spelt_out(one["name"])} for one in results.get("classes", [])]
    write_page(
        path,
        "localisation.html",
        run=results,
        name=f"Boxes in {results['data']}" if results["metrics"] else "Boxes",
        summary=_summary(results),
        figures=list(_figures(results)),
        classes=sorted(classes, key=lambda one: one["error"]),
        thumbnail=lambda picture: thumbnail(path.parent / picture, _THUMBNAIL),
    )


def _summary(results: dict[str, Any]) -> str:
    settings, split = results["settings"], f"{results['split']} " if results["split"] else ""
    summary = f"{' + '.join(settings['runs'])}, {manner(settings)}, on {results['pictures']:,} {split}pictures"
    if not results["metrics"]:
        return f"{summary}."
    rule = "told the class" if settings["views"] == "single-crop" else "with five guesses"
    return f"{summary}: {results['cases']:,} pairs of picture and class, {rule}."


def _figures(results: dict[str, Any]) -> Iterator[Figure]:
    if results["metrics"]:
        yield figure("Localisation error", results, "localisation_error")
        yield figure("The class's mean box", results, "mean_box_error")
    if paper := results["paper"]:
        yield Figure("The paper", "{:.1%} to {:.1%}".format(*paper["errors"]), paper["about"])
