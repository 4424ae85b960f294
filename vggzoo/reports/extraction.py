"""The words and the page that present the results of `vggzoo extract`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vggzoo.reports.page import Figure, heat_map, thumbnail, write_page
from vggzoo.runs.results import REPORT, ExtractionResults, shareable

_METRICS = {
    "mean_class_recall": "Mean class recall",
    "accuracy": "Accuracy",
    "mean_average_precision": "Mean average precision",
}
_PAIRS_SHOWN = 12
_MOST_CLASSES_IN_A_TABLE = 20


def headline(results: ExtractionResults) -> Iterator[str]:
    rows, computed = results.rows, results.computed
    models = " + ".join(results.settings["models"])
    reuse = f" ({computed:,} computed, {rows - computed:,} reused)" if computed < rows else ""
    yield f"{rows:,} descriptors of {results.width:,} numbers from {models}{reuse}."
    if results.metrics:
        yield f"Linear SVM on {len(results.classes)} classes, {results.scheme}:"
        yield from (f"  {name:<24}{figure}  {source}".rstrip() for name, figure, source in _figures(results))


def _figures(results: ExtractionResults) -> Iterator[Figure]:
    for name, value in results.metrics.items():
        yield Figure(_METRICS[name], _percent(value, results.spread.get(name)))
    if (clean := results.without_leaks) and clean["metrics"]:
        name, value = next(iter(clean["metrics"].items()))
        aside = f"({_METRICS[name].lower()} on {clean['pictures']:,} pictures)"
        yield Figure("Without the leaks", _percent(value, None), aside)
    if paper := results.paper:
        source = f"{paper['nets']}, its own weights and scales, the whole of {results.protocol}"
        yield Figure("The paper", _percent(paper["score"], paper["spread"]), f"({source})")


def _percent(value: float, spread: float | None) -> str:
    return f"{value:.1%}" + ("" if spread is None else f" ± {100 * spread:.1f}")


def write_report(folder: Path, results: ExtractionResults) -> None:
    """`results` still have their full paths, since thumbnails come from the pictures."""
    results, file_of = shareable(results)
    values = {"run": results, "name": results.protocol or results.data, "summary": next(headline(results))}
    scored = _scored(results) if results.metrics else {}
    write_page(folder / REPORT, "extraction.html", **values, **scored, thumbnail=lambda path: thumbnail(file_of(path)))


def _scored(results: ExtractionResults) -> dict[str, Any]:
    names, cells = [one["name"] for one in results.classes], results.confusion
    shares = {(true, said): count / results.classes[true]["predictions"] for true, said, count in cells}
    confused = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])[:_PAIRS_SHOWN]
    return {
        "figures": list(_figures(results)),
        "classes": sorted(results.classes, key=lambda one: (one["score"] is None, one["score"] or 0)),
        "names": names,
        "counts": {(true, said): count for true, said, count in cells},
        "shares": shares,
        "heat_map": heat_map(shares, len(names)) if cells and len(names) > _MOST_CLASSES_IN_A_TABLE else None,
        "confused": [(names[true], names[said], count) for true, said, count in confused],
        "leaks": results.duplicates and results.duplicates["pairs"][:_PAIRS_SHOWN],
        "copies": results.copies and results.copies["examples"],
    }
