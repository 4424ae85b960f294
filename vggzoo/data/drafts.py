"""When a large JPEG may be decoded at a fraction of its size. docs/pictures.md has the measurements."""

import numpy as np
from PIL import Image

from vggzoo.data.decoding import Decoded, Picture

DRAFT_RULES = 2
"""Caches key on this where drafts are allowed. Raise it whenever other pictures would be drafted, or differently."""
REDUCTIONS = 8, 4, 2, 1

_MARGIN = 5.5  # a draft keeps this many times the short side asked for
_LEAST_TEXTURE = 2  # levels between neighbouring pixels, on average
_COLOUR_EDGE = 32  # levels by which a pixel's channels disagree on how far it is from its surroundings
_MOST_CLIPPED_EDGES = 0.01


def reduction_for(picture: Picture, short_side: int) -> int:
    spare = min(picture.size) / (short_side * _MARGIN) if picture.is_reducible else 1
    return next((factor for factor in REDUCTIONS if factor <= spare), 1)


def is_faithful(draft: Decoded, scaled: Image.Image) -> bool:
    """Whether a net will see in `scaled`, which was resized from `draft`, what it would see after a full decode.

    It will not if the picture is so smooth that rounding is most of its texture. Nor will it if many pixels are clipped
    at edges of vivid colour, as in coloured print: a draft averages them first and clips them afterwards.
    """
    samples, means = _planes(draft.image.resize(scaled.size, Image.Resampling.NEAREST, draft.box)), _planes(scaled)
    clipped = (samples.min(axis=0) == 0) | (samples.max(axis=0) == 255)
    on_edges = np.ptp(samples - means, axis=0) > _COLOUR_EDGE
    texture = sum(np.abs(np.diff(means, axis=axis)).sum() for axis in (1, 2)) / (2 * means.size)
    return bool(texture >= _LEAST_TEXTURE and np.mean(clipped & on_edges) <= _MOST_CLIPPED_EDGES)


def _planes(image: Image.Image) -> np.ndarray:
    return np.stack([np.asarray(channel) for channel in image.split()], dtype=np.int16)
