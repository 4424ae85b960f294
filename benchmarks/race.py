"""Times contenders side by side: a warm-up each, then rounds in which each runs once."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

OURS, PLAIN = "vggzoo", "plain timm script"
_OUTRUN = 1.35
"""A peer that takes this many times as long as another, in the better of its first two runs, has no further rounds."""


def is_peer(name: str) -> bool:
    """An earlier vggzoo, whose name has its version, is none."""
    return name.split()[0] != OURS


@dataclass(frozen=True)
class Race:
    title: str
    contenders: dict[str, Callable[[], np.ndarray]]
    """Each returns a row for each picture. The plain script's are the reference for the cosines."""
    time_plain: bool = False

    def run(self, rounds: int) -> dict[str, object]:
        answers, warm_ups = {}, {}
        for name in self.contenders:
            answers[name], warm_ups[name] = self._timed(name)
        seconds = {name: [self._timed(name)[1]] for name in self.contenders if self.time_plain or name != PLAIN}
        best = {name: min(warm_ups[name], *times) for name, times in seconds.items() if is_peer(name)}
        running = [name for name in seconds if name not in best or best[name] <= _OUTRUN * min(best.values())]
        for _ in range(rounds - 1):
            for name in running:
                seconds[name].append(self._timed(name)[1])
        pictures, compared = len(answers[OURS]), seconds if PLAIN in answers else ()
        return {
            "title": self.title,
            "unit": "ms",
            "pictures": pictures,
            "rounds": {name: len(times) for name, times in seconds.items()},
            "medians": {name: 1000 * statistics.median(times) / pictures for name, times in seconds.items()},
            "cosines": {
                name: float((unit(answers[name]) * unit(answers[PLAIN])).sum(axis=1).min()) for name in compared
            },
        }

    def _timed(self, name: str) -> tuple[np.ndarray, float]:
        start = time.perf_counter()
        return self.contenders[name](), time.perf_counter() - start


def unit(rows: np.ndarray) -> np.ndarray:
    rows = np.asarray(rows, np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
