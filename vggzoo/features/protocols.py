"""Appendix B's protocols, and the paper's results under them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vggzoo.errors import SettingError
from vggzoo.evaluation.paper import letters_of
from vggzoo.features.layouts import caltech, voc
from vggzoo.features.task import Task


@dataclass(frozen=True)
class Protocol:
    title: str
    read: Callable[[Path], Task]
    scales: tuple[int, ...]
    combine: str
    results: dict[str, tuple[float, float | None]]
    """By net: the paper's score and its deviation over the splits."""
    draw: tuple[int, int | None] | None = None
    """How many pictures of each class to train on, and at most to test on, in each of three random splits."""
    eleven_points: bool = False
    box: bool = False

    def paper(self, architectures: Sequence[str], box: bool) -> dict[str, Any]:
        """The paper's result for these nets or, if it has none for them, its best."""
        letters = "+".join(letters_of(architectures))
        nets = (letters if letters in self.results else "D+E") + (_WITHOUT_BOX if self.box and not box else "")
        score, spread = self.results[nets]
        return {"nets": nets, "score": score, "spread": spread}


_WITHOUT_BOX = " without the box"
_CALTECH_SCALES, _VOC_SCALES = (256, 384, 512), (256, 384, 512, 640, 768)

PROTOCOLS = {
    "caltech101": Protocol(
        "Caltech-101",
        partial(caltech, folder="101_ObjectCategories", classes=102),
        _CALTECH_SCALES,
        "stack",
        {"D": (0.918, 0.010), "E": (0.923, 0.005), "D+E": (0.927, 0.005)},
        draw=(30, 50),
    ),
    "caltech256": Protocol(
        "Caltech-256",
        partial(caltech, folder="256_ObjectCategories", classes=257),
        _CALTECH_SCALES,
        "stack",
        {"D": (0.850, 0.002), "E": (0.851, 0.003), "D+E": (0.862, 0.003)},
        draw=(60, None),
    ),
    "voc2007": Protocol(
        "VOC-2007",
        partial(voc, folder="VOC2007", lists="Main"),
        _VOC_SCALES,
        "mean",
        {"D": (0.893, None), "E": (0.893, None), "D+E": (0.897, None)},
        eleven_points=True,
    ),
    "voc2012": Protocol(
        "VOC-2012",
        partial(voc, folder="VOC2012", lists="Main"),
        _VOC_SCALES,
        "mean",
        {"D": (0.890, None), "E": (0.890, None), "D+E": (0.893, None)},
    ),
    "voc2012-action": Protocol(
        "VOC-2012 actions",
        partial(voc, folder="VOC2012", lists="Action"),
        _VOC_SCALES,
        "mean",
        {"D+E": (0.840, None), "D+E" + _WITHOUT_BOX: (0.792, None)},
        box=True,
    ),
}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise SettingError(f'There is no protocol "{name}". The protocols: {", ".join(PROTOCOLS)}.')
    return PROTOCOLS[name]
