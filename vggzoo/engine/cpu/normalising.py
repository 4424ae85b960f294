"""A-LRN's local response normalisation: x / (k + alpha × the sum of squares over five channels) ** 0.75."""

from dataclasses import dataclass

import numpy as np

from vggzoo.compiling import compiled
from vggzoo.engine.cpu.maps import Maps, as_float32
from vggzoo.engine.streams import Team, shares

_WINDOW = 5
_PIXELS_AT_A_TIME = 32


@dataclass(frozen=True)
class Normalising:
    k: float
    alpha: float
    pool: bool = False

    def __call__(self, source: Maps, team: Team) -> Maps:
        """In place, if the source is fp32."""
        rows, constants = as_float32(source.rows), (np.float32(self.k), np.float32(self.alpha))
        team.run(_normalise, ((rows[part], *constants) for part in shares(len(rows), team.size)))
        return Maps(rows, source.sizes)


@compiled
def _normalise(rows: np.ndarray, k: np.float32, alpha: np.float32) -> None:
    # A vector that straddles two recent stores has to wait for both, so the squares are written well before their use.
    squares = np.zeros((_PIXELS_AT_A_TIME, rows.shape[1] + _WINDOW - 1), np.float32)
    for start in range(0, len(rows), _PIXELS_AT_A_TIME):
        some = rows[start : start + _PIXELS_AT_A_TIME]
        for pixel in range(len(some)):
            for channel in range(rows.shape[1]):
                squares[pixel, channel + _WINDOW // 2] = some[pixel, channel] * some[pixel, channel]
        for pixel in range(len(some)):
            for channel in range(rows.shape[1]):
                total = np.float32(0)
                for neighbour in range(_WINDOW):
                    total += squares[pixel, channel + neighbour]
                root = np.sqrt(k + alpha * total)
                some[pixel, channel] /= root * np.sqrt(root)
