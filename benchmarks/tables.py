"""The docs' tables, printed from the files in benchmarks/results: python -m benchmarks.tables"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.instruction_sets import INSTRUCTION_SETS
from benchmarks.race import OURS, is_peer

RESULTS = Path(__file__).with_name("results")

# The speed table's rows, in the order in which users ask about them. One that is not named here comes last.
_ORDER = (
    *("d-256", "d-three", "large-photos", "fp32", *INSTRUCTION_SETS),
    *("predict", "predict-own", "extract", "help"),
    *("dense", "multi-crop", "localisation"),
    *("accelerate-1", "accelerate-32"),
    *("a-256", "a-three", "lrn", "5x5", "c-256", "e-256", "e-three"),
    *("memory-256", "memory-768"),
    "gpu-256",
)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 10 else f"{value:.2f} {unit}"


def _in_order(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [results[name] for name in dict.fromkeys([*_ORDER, *results]) if name in results]


def fastest(result: dict[str, Any], exact: bool = False) -> str:
    """The peer with the least time or memory. With `exact`, among those that keep to the bounds."""
    peers = (name for name in result["medians"] if is_peer(name) and not (exact and name in result["inexact"]))
    return min(peers, key=result["medians"].get)


def _beside(result: dict[str, Any], *peers: str) -> list[str]:
    """The work and our figure, and then each peer's with its ratio to ours."""
    medians, unit = result["medians"], result["unit"]
    cells = [result["title"], _amount(medians[OURS], unit)]
    for peer in peers:
        cells += [f"{_amount(medians[peer], unit)} ({peer})", f"**{medians[peer] / medians[OURS]:.2f}×**"]
    return cells


def speed_table(results: dict[str, Any]) -> str:
    def row(result: dict[str, Any]) -> list[str]:
        return [*_beside(result, fastest(result)), f"{result['cosines'][OURS]:.6f}" if result.get("cosines") else ""]

    rows = [row(result) for result in _in_order(results)]
    if not any(result["machine"]["gpu"] for result in results.values()):
        rows.append(["GPU: descriptors, D, Q=256", "unmeasured: add `--device cuda`", "", "", ""])
    return markdown(["work", OURS, "best peer", "ratio", "worst cosine"], rows)


def peers_table(results: dict[str, Any]) -> str:
    """Every peer's time over ours, in the rows about D at Q=256."""
    titles = {"d-256": "default", "fp32": "fp32"} | {name: one.title for name, one in INSTRUCTION_SETS.items()}
    columns = {title: results[name]["medians"] for name, title in titles.items() if name in results}
    peers = dict.fromkeys(name for medians in columns.values() for name in medians if is_peer(name))
    rows = [
        [peer, *(f"{medians[peer] / medians[OURS]:.2f}×" if peer in medians else "" for medians in columns.values())]
        for peer in peers
    ]
    return markdown(["peer", *columns], rows)


def released_tables(results: dict[str, Any]) -> list[str]:
    """One for each earlier vggzoo that ran."""
    rows: dict[str, list[list[str]]] = {}
    for result in _in_order(results):
        medians, unit = result["medians"], result["unit"]
        for name in medians:
            if not is_peer(name) and name != OURS:
                amounts = _amount(medians[name], unit), _amount(medians[OURS], unit)
                rows.setdefault(name, []).append(
                    [result["title"], *amounts, f"**{medians[name] / medians[OURS]:.2f}×**"]
                )
    return [markdown(["work", name, OURS, "ratio"], found) for name, found in rows.items()]


def _distances(name: str, *results: dict[str, Any]) -> list[str]:
    """A contender's worst error and least cosine over these rows."""
    cosines = [result["cosines"][name] for result in results if result["cosines"]]
    return [f"{max(result['errors'][name] for result in results):.1e}", f"{min(cosines):.5f}" if cosines else ""]


def _settings_table(value: dict[str, Any], gradient: dict[str, Any]) -> str:
    def time(name: str, result: dict[str, Any]) -> str:
        return _amount(result["medians"][name], result["unit"]) + " †" * (name in result["inexact"])

    names = [name for name in value["medians"] if name in gradient["medians"]]
    rows = [[name, time(name, value), time(name, gradient), *_distances(name, value, gradient)] for name in names]
    return markdown([value["title"], "value", "with gradient", "worst error", "least cosine"], rows)


def perceptual_tables(results: dict[str, Any]) -> list[str]:
    """The races against the same distance; the trunk and memory; and every setting, where † marks an inexact one."""
    judged = [
        [*_beside(result, fastest(result, exact=True), fastest(result)), *_distances(OURS, result)]
        for result in results.values()
        if "errors" in result
    ]
    others = [_beside(result, fastest(result)) for result in results.values() if "errors" not in result]
    if not any(result["machine"]["gpu"] for result in results.values()):
        others.append(["GPU: LPIPS, time and memory", "unmeasured: add `--device cuda`", "", ""])
    header = ["work", OURS, "fastest that counts", "ratio", "fastest of all", "ratio", "our error", "our cosine"]
    pairs = [[results.get(f"{gpu}lpips-{work}-256") for work in ("value", "gradient")] for gpu in ("", "gpu-")]
    settings = [_settings_table(*pair) for pair in pairs if all(pair)]
    first = [(header, judged), (["work", OURS, "best peer", "ratio"], others)]
    return [*(markdown(header, rows) for header, rows in first if rows), *settings]


def training_table(results: dict[str, Any]) -> str:
    """Every contender's step and peak memory, and the fastest peer's time over ours."""

    def row(result: dict[str, Any]) -> list[str]:
        times, peaks = result["medians"], result["megabytes"]
        cells = (f"{times[name] / 1000:.2f} s, {peaks[name] / 1000:.1f} GB" for name in names)
        return [result["title"], *cells, f"**{times[fastest(result)] / times[OURS]:.2f}×**"]

    names = list(next(iter(results.values()))["medians"])
    return markdown(["a step of", *names, "ratio"], map(row, results.values()))


def scores_table(runs: Iterable[dict[str, Any]]) -> str:
    def percent(value: float, spread: float | None) -> str:
        return f"{100 * value:.1f}" + (f" ± {100 * spread:.1f}" if spread else "")

    def row(run: dict[str, Any]) -> list[str]:
        metric, paper = next(iter(run["metrics"])), run["paper"]
        scales = ", ".join(map(str, run["settings"]["scales"]))
        scores = percent(run["metrics"][metric], run["spread"].get(metric)), percent(paper["score"], paper["spread"])
        return [run["protocol"], f"{run['rows']:,}", run["scheme"], scales, metric.replace("_", " "), *scores]

    return markdown(["benchmark", "pictures", "split", "scales", "metric, %", "ours", "the paper"], map(row, runs))


def tables() -> dict[str, list[str]]:
    """By page."""
    speed = json.loads((RESULTS / "speed.json").read_text())
    runs = [json.loads(file.read_text()) for file in sorted(RESULTS.glob("extract-*.json"))]
    return {
        "speed.md": [speed_table(speed), peers_table(speed), *released_tables(speed)],
        "training.md": [training_table(json.loads((RESULTS / "backward.json").read_text()))],
        "descriptors.md": [scores_table(runs)],
        "perceptual.md": perceptual_tables(json.loads((RESULTS / "perceptual.json").read_text())),
    }


if __name__ == "__main__":
    for page, found in tables().items():
        print(f"docs/{page}", *found, sep="\n\n", end="\n\n")
