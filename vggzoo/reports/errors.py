"""The words and the pages that present the error rates of `vggzoo evaluate` and `vggzoo localise`."""

from collections.abc import Iterator
from pathlib import Path

from vggzoo.models.outputs import spelt_out
from vggzoo.reports.page import Figure, thumbnail, write_page
from vggzoo.runs.results import REPORT, EvaluationResults, LocalisationResults, Record, shareable

Errors = EvaluationResults | LocalisationResults


def headline(results: Errors) -> Iterator[str]:
    yield _summary(results)
    yield from (f"  {title:<22}{value:>5}  ({aside})" for title, value, aside in _figures(results))


def write_report(folder: Path, results: Errors) -> None:
    """`results` still have their full paths, since thumbnails come from the pictures."""
    shared, file_of = shareable(results)
    values: Record = {"run": shared, "summary": _summary(results), "figures": list(_figures(results))}
    if isinstance(results, EvaluationResults):
        values |= {"name": shared.data, "thumbnail": lambda picture: thumbnail(file_of(picture), 200)}
        return write_page(folder / REPORT, "evaluation.html", **values)
    classes = sorted((one | {"name": spelt_out(one["name"])} for one in results.classes), key=lambda one: one["error"])
    values |= {"name": f"Boxes in {shared.data}" if results.metrics else "Boxes", "classes": classes}
    return write_page(folder / REPORT, "localisation.html", **values, thumbnail=lambda at: thumbnail(folder / at, 256))


def _summary(results: Errors) -> str:
    settings, split = results.settings, f"{results.split} " if results.split else ""
    nets = " + ".join(settings.get("models") or settings["runs"])
    summary = f"{nets}, {_views(settings)}, on {results.pictures:,} {split}pictures"
    if isinstance(results, EvaluationResults):
        computed, rows = sum(view["computed"] for view in results.views), results.pictures * len(results.views)
        return summary + (f" ({computed:,} views computed, {rows - computed:,} reused)." if computed < rows else ".")
    rule = "with the true class given" if settings["views"] == "single-crop" else "with five guesses"
    return f"{summary}: {results.cases:,} objects, {rule}." if results.metrics else f"{summary}."


def _figures(results: Errors) -> Iterator[Figure]:
    titles = {"localisation_error": "Localisation error", "mean_box_error": "The class's mean box"}
    if isinstance(results, EvaluationResults):
        titles = {"top1_error": "Top-1 error"} | ({"top5_error": "Top-5 error"} if results.classes["model"] > 5 else {})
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


def _views(settings: Record) -> str:
    return f"{settings['views']} at Q={','.join(map(str, settings['scales']))}"
