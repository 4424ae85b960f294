"""The paper's own numbers, and how a run differs from the result that it is set beside."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

CROP = 224
WINDOW = 7  # fc6 sees the 7×7 map that five poolings leave of a crop
VALIDATION_PICTURES = 50_000
OXFORD = "Trained on ILSVRC-2012 by Simonyan and Zisserman"
"""How the origin of the paper's own weights begins."""
_LETTERS = {f"vgg_{letter.lower()}_repro": letter for letter in "ABCDE"} | {"vgg_a_lrn_repro": "A-LRN"}
_LETTERS |= {"vgg11": "A", "vgg13": "B", "vgg16": "D", "vgg19": "E"}  # timm's own


class Row(NamedTuple):
    nets: str
    trained_at: str
    """The short side S."""
    views: str
    scales: tuple[int, ...]
    top1: float
    top5: float
    """Per cent, as is `top1`."""


_JITTERED, _AROUND_256, _AROUND_384, _WIDE = "256–512", (224, 256, 288), (352, 384, 416), (256, 384, 512)
CLASSIFICATION = (
    Row("A", "256", "dense", (256,), 29.6, 10.4),
    Row("A-LRN", "256", "dense", (256,), 29.7, 10.5),
    Row("B", "256", "dense", (256,), 28.7, 9.9),
    Row("B", "256", "dense", _AROUND_256, 28.2, 9.6),
    Row("C", "256", "dense", (256,), 28.1, 9.4),
    Row("C", "256", "dense", _AROUND_256, 27.7, 9.2),
    Row("C", "384", "dense", (384,), 28.1, 9.3),
    Row("C", "384", "dense", _AROUND_384, 27.8, 9.2),
    Row("C", _JITTERED, "dense", (384,), 27.3, 8.8),
    Row("C", _JITTERED, "dense", _WIDE, 26.3, 8.2),
    Row("D", "256", "dense", (256,), 27.0, 8.8),
    Row("D", "256", "dense", _AROUND_256, 26.6, 8.6),
    Row("D", "384", "dense", (384,), 26.8, 8.7),
    Row("D", "384", "dense", _AROUND_384, 26.5, 8.6),
    Row("D", _JITTERED, "dense", (384,), 25.6, 8.1),
    Row("D", _JITTERED, "dense", _WIDE, 24.8, 7.5),
    Row("D", _JITTERED, "multi-crop", _WIDE, 24.6, 7.5),
    Row("D", _JITTERED, "dense+multi-crop", _WIDE, 24.4, 7.2),
    Row("E", "256", "dense", (256,), 27.3, 9.0),
    Row("E", "256", "dense", _AROUND_256, 26.9, 8.7),
    Row("E", "384", "dense", (384,), 26.9, 8.7),
    Row("E", "384", "dense", _AROUND_384, 26.7, 8.6),
    Row("E", _JITTERED, "dense", (384,), 25.5, 8.0),
    Row("E", _JITTERED, "dense", _WIDE, 24.8, 7.5),
    Row("E", _JITTERED, "multi-crop", _WIDE, 24.6, 7.4),
    Row("E", _JITTERED, "dense+multi-crop", _WIDE, 24.4, 7.1),
    Row("D + E", _JITTERED, "dense", _WIDE, 24.0, 7.1),
    Row("D + E", _JITTERED, "multi-crop", _WIDE, 23.9, 7.2),
    Row("D + E", _JITTERED, "dense+multi-crop", _WIDE, 23.7, 6.8),
)
"""The errors on ILSVRC-2012's validation set (tables 3 to 6)."""

_SIMPLE = "net D, the central crop and the true class"
LOCALISATION = {
    "single-crop": {"errors": [0.331, 0.364], "about": f"{_SIMPLE}; per-class with all layers tuned, to shared"},
    "dense": {"errors": [0.269, 0.295], "about": "net D, top-5; a fusion of nets, to one net at S=Q=256"},
}
"""The least and the greatest error on the same pictures (tables 8 and 9)."""

_WITHOUT_BOX = " without the box"
_TRANSFER: dict[str, dict[str, tuple[float, float | None]]] = {
    "Caltech-101": {"D": (0.918, 0.010), "E": (0.923, 0.005), "D+E": (0.927, 0.005)},
    "Caltech-256": {"D": (0.850, 0.002), "E": (0.851, 0.003), "D+E": (0.862, 0.003)},
    "VOC-2007": {"D": (0.893, None), "E": (0.893, None), "D+E": (0.897, None)},
    "VOC-2012": {"D": (0.890, None), "E": (0.890, None), "D+E": (0.893, None)},
    "VOC-2012 actions": {"D+E": (0.840, None), "D+E" + _WITHOUT_BOX: (0.792, None)},
}
"""Appendix B's scores, each with its deviation over the splits."""


def crop_share(short_side: int, crop: int = CROP) -> float:
    """timm's `crop_pct` for a short side. timm divides by it and rounds down, so it must not be a hair too large."""
    share = crop / short_side
    return share if crop / share >= short_side else math.nextafter(share, 0)


def transfer_result(benchmark: str, architectures: Sequence[str], without_box: bool = False) -> dict[str, Any]:
    """Appendix B's result for these nets or, if it has none for them, its best."""
    letters, results = "+".join(_letters_of(architectures)), _TRANSFER[benchmark]
    nets = (letters if letters in results else "D+E") + _WITHOUT_BOX * without_box
    return {"nets": nets, "score": results[nets][0], "spread": results[nets][1]}


def _letters_of(architectures: Sequence[str]) -> list[str]:
    """What the paper calls these nets, in its order."""
    return sorted(_LETTERS.get(name, name) for name in architectures)


def nearest_row(architectures: Sequence[str], views: str, scales: Sequence[int]) -> dict[str, Any] | None:
    """The row about these nets that is most like these views. Of equals, that of the released, jittered net."""
    nets = " + ".join(_letters_of(architectures))
    views = views.replace("single-crop", "dense")

    def likeness(row: Row) -> tuple[bool, int]:
        return row.views == views, -len(set(row.scales) ^ set(scales))

    row = max((row for row in reversed(CLASSIFICATION) if row.nets == nets), key=likeness, default=None)
    if not row:
        return None
    errors = {"top1_error": round(row.top1 / 100, 3), "top5_error": round(row.top5 / 100, 3)}
    return {"nets": row.nets, "trained_at": row.trained_at, "views": row.views, "scales": list(row.scales), **errors}


def departures(
    row: dict[str, Any] | None, weights: Sequence[dict[str, Any]], views: str, scales: Sequence[int], pictures: int
) -> Iterator[str]:
    for record in weights:
        if not str(record["origin"]).startswith(OXFORD):
            origin = str(record["origin"] or "Their origin is unknown").removesuffix("; not the paper's weights")
            yield f"The weights of {record['name']} are not the paper's. {origin}."
        elif row and row["trained_at"] != _JITTERED:
            yield f"Oxford released the net trained at S={_JITTERED}, and the paper's row is for S={row['trained_at']}."
    if row and (row["views"], row["scales"]) != (views, sorted(scales)):
        yield "The paper has no row for these views and scales, so the nearest is shown."
    if row and pictures != VALIDATION_PICTURES:
        yield f"The paper scores all {VALIDATION_PICTURES:,} validation pictures, and this run scores {pictures:,}."
