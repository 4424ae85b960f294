"""The words and the pages that present the results of `vggzoo extract`, `evaluate` and `localise`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vggzoo.models.outputs import spelt_out
from vggzoo.reports.classification import sections
from vggzoo.reports.page import thumbnail, write_page
from vggzoo.runs.results import (
    REPORT,
    EvaluationResults,
    ExtractionResults,
    LocalisationResults,
    Record,
    shareable,
    worth_showing,
)

_METRICS = {
    "mean_class_recall": "Mean class recall",
    "accuracy": "Accuracy",
    "mean_average_precision": "Mean average precision",
}
_PAIRS_SHOWN = 12

ErrorRates = EvaluationResults | LocalisationResults


class Figure(NamedTuple):
    """A score, in the same words on the terminal and on a page."""

    title: str
    value: str
    aside: str = ""


def present(folder: Path, results: ExtractionResults | ErrorRates) -> list[str]:
    """Write the page, and return the lines to print. `results` have their full paths, for the thumbnails."""
    results, file_of = shareable(results)
    summary, values = _describe(results), Record(name=results.data)
    if isinstance(results, ExtractionResults):
        figures = list(_scores(results))
        lines = [f"Linear SVM on {len(results.classes)} classes, {results.scheme}:"] * bool(figures)
        lines += (f"  {title:<24}{value}  {aside}".rstrip() for title, value, aside in figures)
        page, files = "extraction.html", "classifier.safetensors, " * bool(figures) + "features.npy and report.html"
        values |= {"name": results.protocol or results.data, **(_scored(results) if figures else {})}
    else:
        figures = list(_error_rates(results))
        lines = [f"  {title:<22}{value:>5}  ({aside})" for title, value, aside in figures]
        page, files = "evaluation.html", "results.json, report.html and each view's probabilities"
        if isinstance(results, LocalisationResults):
            page, files = "localisation.html", "boxes.jsonl, report.html and the drawn pictures"
            values |= {"name": f"Boxes in {results.data}" if figures else "Boxes", "spelt_out": spelt_out}
            file_of = folder.joinpath  # it shows the drawn pictures
        else:
            values["errors"] = _error_titles(results)
    values["thumbnail"] = lambda path, *side: thumbnail(file_of(path), *side)
    write_page(folder / REPORT, page, run=results, summary=summary, figures=figures, **values)
    return [summary, *lines, *results.remarks, f"Wrote {folder}: {files}."]


def _scores(results: ExtractionResults) -> Iterator[Figure]:
    for name, value in results.metrics.items():
        yield Figure(_METRICS[name], _percent(value, results.spread.get(name)))
    if (clean := results.without_leaks) and clean["metrics"]:
        name, value = next(iter(clean["metrics"].items()))
        aside = f"({_METRICS[name].lower()} on {clean['pictures']:,} pictures)"
        yield Figure("Without the leaks", _percent(value, None), aside)
    if results.metrics and (paper := results.paper):
        source = f"{paper['nets']}, its own weights and scales, the whole of {results.protocol}"
        yield Figure("The paper", _percent(paper["score"], paper["spread"]), f"({source})")


def _percent(value: float, spread: float | None) -> str:
    return f"{value:.1%}" + ("" if spread is None else f" ± {100 * spread:.1f}")


def _scored(results: ExtractionResults) -> Record:
    return {
        "by_class": sections(results.classes, results.confusion, results.mistakes),
        "leaks": results.duplicates and results.duplicates["pairs"][:_PAIRS_SHOWN],
        "copies": results.copies and results.copies["examples"],
    }


def _describe(results: ExtractionResults | ErrorRates) -> str:
    if isinstance(results, ExtractionResults):
        rows, computed, models = results.rows, results.computed, " + ".join(results.settings["models"])
        reuse = f" ({computed:,} computed, {rows - computed:,} reused)" if computed < rows else ""
        return f"{rows:,} descriptors of {results.width:,} numbers from {models}{reuse}."
    settings, split = results.settings, f"{results.split} " if results.split else ""
    nets = " + ".join(settings.get("models") or settings["runs"])
    summary = f"{nets}, {_views(settings)}, on {results.pictures:,} {split}pictures"
    if isinstance(results, EvaluationResults):
        computed, rows = sum(view["computed"] for view in results.views), results.pictures * len(results.views)
        return summary + (f" ({computed:,} views computed, {rows - computed:,} reused)." if computed < rows else ".")
    rule = "with the true class given" if settings["views"] == "single-crop" else "with five guesses"
    return f"{summary}: {results.cases:,} objects, {rule}." if results.metrics else f"{summary}."


def _error_rates(results: ErrorRates) -> Iterator[Figure]:
    titles = {"localisation_error": "Localisation error", "mean_box_error": "The class's mean box"}
    if isinstance(results, EvaluationResults):
        titles = _error_titles(results)
    for metric in titles if results.metrics else ():
        interval = "95% interval {:.1%} to {:.1%}".format(*results.intervals[metric])
        yield Figure(titles[metric], f"{results.metrics[metric]:.1%}", interval)
    if clean := results.without_leaks:
        metric, leaked = next(iter(titles)), results.pictures - clean["pictures"]
        value = f"{clean['metrics'][metric]:.1%}" if clean["metrics"] else "none"
        yield Figure("Without the leaks", value, f"{leaked:,} pictures have a copy or their group in train")
    if (paper := results.paper) and isinstance(results, EvaluationResults):
        source = f"{paper['nets']} trained at S={paper['trained_at']}, {_views(paper)}"
        yield Figure("The paper", f"{paper['top1_error']:.1%} / {paper['top5_error']:.1%}", source)
    elif paper:
        yield Figure("The paper", "{:.1%} to {:.1%}".format(*paper["errors"]), paper["about"])


def _error_titles(results: EvaluationResults) -> dict[str, str]:
    return worth_showing({"top1_error": "Top-1 error", "top5_error": "Top-5 error"}, results.classes["model"])


def _views(settings: Record) -> str:
    return f"{settings['views']} at Q={','.join(map(str, settings['scales']))}"
