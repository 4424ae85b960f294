"""The words and the page that present the results of `vggzoo extract`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vggzoo.reports.page import write_page
from vggzoo.reports.pictures import heat_map, thumbnail
from vggzoo.runs.sharing import shareable

_METRICS = {
    "mean_class_recall": "Mean class recall",
    "accuracy": "Accuracy",
    "mean_average_precision": "Mean average precision",
}
_PAIRS_SHOWN = 12
_MOST_CLASSES_IN_A_TABLE = 20


def headline(results: dict[str, Any]) -> Iterator[str]:
    rows, computed = results["rows"], results["computed"]
    models = " + ".join(results["settings"]["models"])
    reuse = f" ({computed:,} computed, {rows - computed:,} reused)" if computed < rows else ""
    yield f"{rows:,} descriptors of {results['width']:,} numbers from {models}{reuse}."
    if results["metrics"]:
        yield f"Linear SVM on {len(results['classes'])} classes, {results['scheme']}:"
        yield from (f"  {name:<24}{figure}  {source}".rstrip() for name, figure, source in _figures(results))


def _figures(results: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    for name, value in results["metrics"].items():
        yield _METRICS[name], _percent(value, results["spread"].get(name)), ""
    if (clean := results.get("without_leaks")) and clean["metrics"]:
        name, value = next(iter(clean["metrics"].items()))
        yield (
            "Without the leaks",
            _percent(value, None),
            f"({_METRICS[name].lower()} on {clean['pictures']:,} pictures)",
        )
    if paper := results["paper"]:
        source = f"{paper['nets']}, its own weights and scales, the whole of {results['protocol']}"
        yield "The paper", _percent(paper["score"], paper["spread"]), f"({source})"


def _percent(value: float, spread: float | None) -> str:
    return f"{value:.1%}" + ("" if spread is None else f" ± {100 * spread:.1f}")


def write_report(path: Path, results: dict[str, Any]) -> None:
    """`results` are those of `results.json`, with their full paths. Thumbnails come from the pictures."""
    results, file_of = shareable(results)
    scored = _scored(results) if results["metrics"] else {}
    values = {
        "run": results,
        "name": results["protocol"] or results["data"],
        "summary": next(headline(results)),
        **scored,
    }
    write_page(path, "extraction.html", **values, thumbnail=lambda picture: thumbnail(file_of(picture)))


def _scored(results: dict[str, Any]) -> dict[str, Any]:
    names, cells = [one["name"] for one in results["classes"]], results["confusion"]
    shares = {(true, said): count / results["classes"][true]["predictions"] for true, said, count in cells}
    confused = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])[:_PAIRS_SHOWN]
    return {
        "figures": list(_figures(results)),
        "classes": sorted(results["classes"], key=lambda one: (one["score"] is None, one["score"] or 0)),
        "names": names,
        "counts": {(true, said): count for true, said, count in cells},
        "shares": shares,
        "heat_map": heat_map(shares, len(names)) if cells and len(names) > _MOST_CLASSES_IN_A_TABLE else None,
        "confused": [(names[true], names[said], count) for true, said, count in confused],
        "leaks": results["duplicates"]["pairs"][:_PAIRS_SHOWN],
        "copies": results.get("copies", {}).get("examples"),
    }
