"""What is found in one picture."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Guess(NamedTuple):
    label: str
    score: float
    box: np.ndarray
    """(x0, y0, x1, y1): edges between the pixels of the original picture."""


@dataclass(frozen=True)
class Found:
    size: tuple[int, int]
    guesses: list[Guess]
    """Best first."""
    central: dict[str, np.ndarray]
    """By the simple protocol, the box of every class. Empty by the dense one."""
