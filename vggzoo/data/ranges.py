"""Which sample values are black and white, in pictures of more than 8 bits a sample."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from vggzoo.errors import SettingError

Ranges = Mapping[str, tuple[float, float]]
"""The sample values that are black and white, by kind of sample."""
Extent = tuple[float, float]
"""The least and the greatest sample that count. With none, the least is infinity."""

UINT16, INT, FLOAT = "uint16", "int", "float"
STATED = "stated"
"""The kind of the files that state their own range. Only a fixed range takes the place of theirs."""
UNIT = "unit"
"""Floats from 0 to 1, in a data set whose other floats are so much larger that these would be black."""
FULL = 0.0, 65535.0
WHITES = 1, 255, 1023, 4095, 16383, 65535

_OVERSHOOT = 1 / 16  # left by resampling or a dark-frame correction
_OUTLYING = 8  # times the brightest of the rest
_LEAST_SHARE = 1 / 10  # of a usual range, below which the samples would be too flat in it
_FILL_VALUES = -(2**31), -99999, -32768, -32767, -9999, -999, 32767, 65535, 2**31 - 1, 2**32 - 1
_LARGEST_MEASUREMENT = 1e30  # floats are filled with about ±3.4e38, or with 9.97e36 by netCDF
_LEAST_SIDE = 16  # in a smaller picture every pixel counts
_BLOCK_SAMPLES = 1 << 20


def fixed_ranges(black: float, white: float) -> dict[str, tuple[float, float]]:
    """One range for every kind of deep sample."""
    if not (math.isfinite(black) and math.isfinite(white) and black < white):
        raise SettingError(f"A pixel range is two numbers, black below white, such as 0,4095; not {black},{white}.")
    return dict.fromkeys((UINT16, INT, FLOAT, STATED), (float(black), float(white)))


def kind_of(dtype: np.dtype) -> str:
    return FLOAT if dtype.kind == "f" else UINT16 if dtype.name == "uint16" else INT


def range_for(extent: Extent, kind: str) -> tuple[float, float]:
    """The least of the usual ranges that holds the extent, if it makes use of it. Or else the extent, rounded."""
    low, high = extent
    if low > high:
        low = high = 0
    white = next((white for white in WHITES[kind != FLOAT :] if high <= white * (1 + _OVERSHOOT)), None)
    if white and low >= -high * _OVERSHOOT:
        # Large floats are seldom a sensor's counts. Snapping them all would put a fourfold step after each white.
        is_far = kind == FLOAT and 255 < high < white / 2
        if low == high or (high - low >= white * _LEAST_SHARE and not is_far):
            return 0.0, float(white)
    if low == high:
        return min(low, 0.0), max(high, 0.0)
    if 0 < low < high / 2:
        low = 0
    digits = -math.floor(math.log10((high - low) / 5))
    step = 10.0**-digits
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)


def is_unit(extent: Extent, kind: str) -> bool:
    return kind == FLOAT and extent[0] < extent[1] and range_for(extent, kind) == (0, 1)


def outliers_among(files: int) -> int:
    """How many files may be far brighter than all the rest, and yet not set the range."""
    return (files + 12) // 20


def ranges_for(extents: Mapping[str, Sequence[Extent]]) -> dict[str, tuple[float, float]]:
    """From each file's extent. `UNIT` pictures count under `FLOAT` as well."""

    def without_outliers(own: Sequence[Extent]) -> Extent:
        highs = sorted(high for _, high in own)
        usual = highs[-1 - outliers_among(len(own))]
        return _union(extent for extent in own if extent[1] <= _OUTLYING * usual or usual <= 1)

    found = {kind: range_for(without_outliers(extents[kind]), kind) for kind in sorted(extents) if kind != UNIT}
    return found | {UNIT: (0.0, 1.0)} if UNIT in extents and found[FLOAT][1] >= 255 else found


def extent_of(samples: np.ndarray, no_data: float | None = None) -> Extent:
    """Of (height, width, channels), without fill values and without hot or dead pixels, rows and columns."""
    for side in (2, 1) if min(samples.shape[:2]) >= _LEAST_SIDE else (1,):
        low, high = _union(_reached(_measured(samples[rows], no_data), side) for rows in blocks(samples))
        if low <= high:
            break
    return FULL if low < high and samples.dtype.name == "uint16" and _is_widened(samples) else (low, high)


def is_misfit(samples: np.ndarray, found: tuple[float, float]) -> bool:
    """Whether a picture would be lost in the range that was found for its data set, and so has to take its own."""
    is_narrow = samples.dtype.name == "uint16" and found != FULL
    measured = _measured(samples[::7, ::7], None)
    too_bright = measured > 2 * found[1] - found[0]
    return bool(2 * too_bright.sum() > np.isfinite(measured).sum()) or (is_narrow and _is_widened(samples))


def _is_widened(samples: np.ndarray) -> bool:
    """From 8 bits to 16. The range is then the whole, however dark the picture."""
    return not any(np.any(samples[rows] % 257) for rows in blocks(samples)) and samples.min() < samples.max()


def blocks(samples: np.ndarray) -> Iterator[slice]:
    """Rows to work on at a time, so that temporary arrays stay small. Each ends on the first row of the next."""
    step = max(16, _BLOCK_SAMPLES // samples[0].size)
    return (slice(top, top + step + 1) for top in range(0, len(samples), step))


def as_floats(samples: np.ndarray) -> np.ndarray:
    """A copy that loses no precision."""
    return samples.astype(np.promote_types(samples.dtype, np.float32), order="C")


def _union(extents: Iterable[Extent]) -> Extent:
    lows, highs = zip((math.inf, -math.inf), *extents, strict=True)
    return min(lows), max(highs)


def _measured(samples: np.ndarray, no_data: float | None) -> np.ndarray:
    """As floats, with NaN for fill values. Where one of them is a true sample, others near it keep the extent."""
    values = as_floats(samples)
    low, high = float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))
    for fill in (*_FILL_VALUES, no_data):
        if fill is not None and low <= fill <= high:
            values[values == fill] = np.nan
    if max(-low, high) > _LARGEST_MEASUREMENT:
        values[np.abs(values) > _LARGEST_MEASUREMENT] = np.nan
    return values


def _reached(values: np.ndarray, side: int) -> Extent:
    """How low and how high a whole square of `side` pixels, 1 or 2, gets in one channel."""
    ceilings = floors = values
    for _ in range(2 * (side - 1)):
        ceilings = np.maximum(ceilings[1:], ceilings[:-1]).swapaxes(0, 1)
        floors = np.minimum(floors[1:], floors[:-1]).swapaxes(0, 1)
    low, high = np.fmin.reduce(ceilings, axis=None, initial=np.inf), np.fmax.reduce(floors, axis=None, initial=-np.inf)
    return float(low), float(high)
