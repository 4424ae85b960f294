"""Which sample values are black and white, in pictures of more than 8 bits a sample."""

import math
from collections.abc import Mapping

from vggzoo.errors import SettingError

Ranges = Mapping[str, tuple[float, float]]
"""The sample values that are black and white, by kind of sample."""

KINDS = "uint16", "int", "float", "stated"


def fixed_ranges(black: float, white: float) -> dict[str, tuple[float, float]]:
    """One range for every kind of deep sample."""
    if not (math.isfinite(black) and math.isfinite(white) and black < white):
        raise SettingError(f"A pixel range is two numbers, black below white, such as 0,4095; not {black},{white}.")
    return dict.fromkeys(KINDS, (float(black), float(white)))
