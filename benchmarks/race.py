"""Times contenders side by side: a warm-up each, then rounds in which each runs once."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

OURS, PLAIN = "vggzoo", "plain timm script"


@dataclass(frozen=True)
class Race:
    title: str
    target: float
    """How many times quicker than the fastest peer we aim to be."""
    contenders: dict[str, Callable[[], np.ndarray]]
    """Each returns a row for each picture. The plain script's are the reference for the cosines."""
    time_plain: bool = False

    def run(self, rounds: int) -> dict[str, object]:
        answers = {name: contender() for name, contender in self.contenders.items()}
        seconds: dict[str, list[float]] = {name: [] for name in self.contenders if self.time_plain or name != PLAIN}
        for _ in range(rounds):
            for name in seconds:
                start = time.perf_counter()
                self.contenders[name]()
                seconds[name].append(time.perf_counter() - start)
        pictures, compared = len(answers[OURS]), seconds if PLAIN in answers else ()
        return {
            "title": self.title,
            "target": self.target,
            "unit": "ms",
            "pictures": pictures,
            "medians": {name: 1000 * statistics.median(times) / pictures for name, times in seconds.items()},
            "cosines": {
                name: float((unit(answers[name]) * unit(answers[PLAIN])).sum(axis=1).min()) for name in compared
            },
        }


def unit(rows: np.ndarray) -> np.ndarray:
    rows = np.asarray(rows, np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
