"""The words and the page that present the results of `vggzoo compare`."""

from collections.abc import Iterator
from math import isqrt
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from vggzoo.data.pair_reading import Incomparable, PairReading
from vggzoo.reports.page import data_url, write_page
from vggzoo.reports.results import Figure
from vggzoo.runs.results import MAPS, REPORT, ComparisonResults, Record, endings, shareable

_SIDE = 480
_DETAIL = 96
_COLOURS = "#000000", "#d9480f", "#fff3bf"  # of no distance, half the greatest, and the greatest
_CLIPPED = 0.001  # the share of the maps above the scale, so that one spot does not leave the rest black


def present(folder: Path, results: ComparisonResults) -> list[str]:
    """Write the page, and return the lines to print. `results` have their full paths, for the pictures."""
    maps, reading = np.load(folder / MAPS), PairReading.from_record(results.settings["decoding"])
    top = float(np.quantile(maps, 1 - _CLIPPED)) or float(maps.max()) or 1.0
    worst = [
        pair | _pictures(Path(results.data, pair["path"]), Path(results.against, pair["against"]), row / top, reading)
        for pair, row in zip(results.worst, maps, strict=True)
    ]
    run, figures = shareable(results)[0], list(_means(results))
    is_lone = run.pairs == 1 and run.complete
    name = f"{run.data} against {run.against}"
    if is_lone:
        files = Path(results.data, worst[0]["path"]), Path(results.against, worst[0]["against"])
        name = " against ".join(endings(*map(str, files)))
    summary = _describe(run)
    values = {"name": name, "summary": summary, "figures": figures, "worst": worst, "top": top, "colours": _COLOURS}
    write_page(folder / REPORT, "comparison.html", run=run, **values)
    lines = (f"  {title}  {value}  ({aside})" for title, value, aside in figures)
    return [f"{name}: {summary}", *lines, *run.remarks, f"Wrote {folder}: index.jsonl, results.json and report.html."]


def _describe(results: ComparisonResults) -> str:
    reused = results.pairs * len(results.metrics) - results.computed
    summary = _count(results.pairs, "pair") + f" ({_count(reused, 'distance')} reused)" * (reused > 0)
    left_out = (len(results.skipped), "skipped pair"), (len(results.unpaired), "unpaired file")
    without = " and ".join(_count(*one) for one in left_out if one[0])
    return f"{summary}, without {without}." if without else f"{summary}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _means(results: ComparisonResults) -> Iterator[Figure]:
    for name, value in results.metrics.items():
        interval = results.intervals.get(name)
        aside = "95% interval {:.4f} to {:.4f}".format(*interval) if interval else "one pair has no interval"
        part = "" if results.complete else f" of only {_count(results.pairs, 'pair')}"
        yield Figure(name.upper() + part, f"{value:.4f}", aside)


def _pictures(a: Path, b: Path, row: np.ndarray, reading: PairReading) -> Record:
    """Both pictures, their map, and both where they differ most, pixel for pixel. Nothing if one has gone."""
    try:
        pictures = reading.pair((a, b))[:2]
    except Incomparable:
        return {"pictures": []}
    heat, (width, height) = Image.fromarray(row.reshape(isqrt(len(row)), -1)), pictures[0].size
    side = min(_DETAIL, width // 2, height // 2)
    cells = np.asarray(heat.resize((min(heat.width, 2 * width // side), min(heat.height, 2 * height // side))))
    centre = (np.array(np.unravel_index(cells.argmax(), cells.shape)) + 0.5) / cells.shape * (height, width)
    y, x = np.clip(centre - side / 2, 0, (height - side, width - side)).astype(int).tolist()
    box = x, y, x + side, y + side

    wholes = [ImageOps.contain(picture, (_SIDE, _SIDE)) for picture in pictures]
    low, middle, high = _COLOURS
    levels = Image.fromarray((255 * np.asarray(heat.resize(wholes[0].size)).clip(0, 1)).astype(np.uint8))
    drawn = ImageOps.colorize(levels, low, high, middle)
    ImageDraw.Draw(drawn).rectangle([edge * drawn.width / width for edge in box], outline="#4dabf7", width=2)
    details = (data_url(picture.crop(box), "png") for picture in pictures)
    return {"pictures": [*(data_url(whole, "jpeg") for whole in (*wholes, drawn)), *details]}
