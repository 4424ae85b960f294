"""Times contenders side by side: a warm-up each, then rounds in which each runs once."""

import statistics
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np

OURS, PLAIN = "vggzoo", "plain timm script"
_OUTRUN = 1.35
"""A peer that takes this many times as long as another, in the better of its first two runs, has no further rounds."""


def is_peer(name: str) -> bool:
    """An earlier vggzoo, whose name has its version, is none."""
    return name.split()[0] != OURS


class Heats:
    """Warms every contender up, and keeps what it answers."""

    def __init__(self, contenders: dict[str, Callable[[], Any]]) -> None:
        self.contenders, self.answers, self._warm_ups = contenders, {}, {}
        for name in contenders:
            self.answers[name], self._warm_ups[name] = self._timed(name)

    def run(self, rounds: int, per: int, untimed: Container[str] = (), inexact: Container[str] = ()) -> dict[str, Any]:
        """The median times, divided by `per`. An `inexact` peer puts only others of its kind out of the race."""
        seconds = {name: [self._timed(name)[1]] for name in self.contenders if name not in untimed}
        best = {name: min(self._warm_ups[name], *times) for name, times in seconds.items() if is_peer(name)}

        def is_outrun(name: str) -> bool:
            return any(best[name] > _OUTRUN * best[other] for other in best if name in inexact or other not in inexact)

        running = [name for name in seconds if name not in best or not is_outrun(name)]
        for _ in range(rounds - 1):
            for name in running:
                seconds[name].append(self._timed(name)[1])
        return {
            "unit": "ms",
            "rounds": {name: len(times) for name, times in seconds.items()},
            "medians": {name: 1000 * statistics.median(times) / per for name, times in seconds.items()},
        }

    def _timed(self, name: str) -> tuple[Any, float]:
        start = time.perf_counter()
        return self.contenders[name](), time.perf_counter() - start


@dataclass(frozen=True)
class Race:
    title: str
    contenders: dict[str, Callable[[], np.ndarray]]
    """Each returns a row for each picture. The plain script's are the reference for the cosines."""
    time_plain: bool = False

    def run(self, rounds: int) -> dict[str, object]:
        heats = Heats(self.contenders)
        answers, pictures = heats.answers, len(heats.answers[OURS])
        times = heats.run(rounds, pictures, untimed=() if self.time_plain else [PLAIN])
        compared = times["medians"] if PLAIN in answers else ()
        cosines = {name: least_cosine(answers[name], answers[PLAIN]) for name in compared}
        return {"title": self.title, "pictures": pictures, **times, "cosines": cosines}


def least_cosine(rows: np.ndarray, others: np.ndarray) -> float:
    return float((unit(rows) * unit(others)).sum(axis=1).min())


def unit(rows: np.ndarray) -> np.ndarray:
    rows = np.asarray(rows, np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
