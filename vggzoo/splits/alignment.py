"""Whether two thumbnails show one picture: lay one over the other, and see if their details agree.

Everything here works on many pairs at once. A warp is an affine map as a 3×3 matrix, and a picture spans −1 to 1.
"""

from functools import cache

import numpy as np
import scipy

SIDE = 64
"""Of a thumbnail, which is grey and squeezed square."""

_COARSE, _TILES = 16, 8
_SAME_FRAME = 0.995  # the correlation of two plain drawings, as they lie, from which they are one
_WORTH_REFINING = 0.6, 0.4  # the first guess's correlation, and the variance that it explains once refined
_PALE, _WHITE = 190, 250  # levels: brightening can take the first to the second
_WASHED_OUT = 0.25  # the share of a picture that it must have taken there, for that to matter
_BLURRED = 0.07  # the share of a thumbnail's variance that is lost in its coarse form
_TEXTURED = 1.5  # levels between neighbouring pixels
_AGREEING = 0.8  # the correlation of two tiles' gradients
_CORNER = 0.15  # the share of a tile's gradients that runs across their main direction
_FEW_CORNERS, _MANY_CORNERS, _MANY_TILES = 6, 16, 24


def agreement(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each pair of (pairs, SIDE, SIDE), how surely they are one picture, from 0 to 1.

    Either may be cropped, mirrored, turned or brightened.
    """
    pairs = np.stack([ones, others]).astype(np.float32)
    found = _agreement(pairs)

    # Brightening washes out a pale picture. Where one is far whiter, try again with as much of the other washed out.
    whites, pales = ((pairs >= level).mean(axis=(2, 3)) for level in (_WHITE, _PALE))
    most = whites.max(axis=0)
    if len(uneven := np.flatnonzero((most - whites.min(axis=0) > _WASHED_OUT) & (pales.min(axis=0) >= most))):
        washed = [[one.clip(0, np.quantile(one, 1 - most[at])) for one in pairs[:, at]] for at in uneven]
        found[uneven] = np.maximum(found[uneven], _agreement(np.stack(washed, axis=1, dtype=np.float32)))
    return found


def standardised(vectors: np.ndarray) -> np.ndarray:
    """With mean 0 and length 1, so that their products are correlations."""
    vectors = vectors - vectors.mean(axis=-1, keepdims=True)
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-2)


def _agreement(pairs: np.ndarray) -> np.ndarray:
    count = pairs.shape[1]
    found = np.where(np.vecdot(*standardised(pairs.reshape(2, count, -1))) > _SAME_FRAME, 0.5, 0)

    # Either may be a part of the other. The part comes first.
    pairs = np.hstack([pairs, pairs[::-1]])
    fits, warps = _first_guess(*_reduced(pairs, _COARSE))
    kept = np.arange(count) + count * fits.reshape(2, -1).argmax(axis=0)
    fits, warps = fits[kept], warps[kept]
    for least, side, steps in zip(_WORTH_REFINING, (_COARSE, 2 * _COARSE), (6, 4), strict=True):
        kept, warps = kept[fits > least], warps[fits > least]
        if not len(kept):
            return found
        fits, warps = _refined(_reduced(pairs[:, kept], side), warps, steps)

    # Any two blurs of about one shape fit well. Where there is little detail, what is unexplained must be far less.
    parts = pairs[0, kept]
    detail = 1 - _reduced(parts, _COARSE).var(axis=(1, 2)) / (parts.var(axis=(1, 2)) + 1e-3)
    telling = (detail > _BLURRED) | (1 - fits < 0.4 * detail)
    np.maximum.at(found, kept % count, telling * _matching_tiles(pairs[:, kept], warps, fits))
    return found


def _first_guess(ones: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best correlation of a turn of the one with a crop of the other, and the warp that those two make."""
    (turns, turned), (crops, cropped) = _trials()
    middles = [
        standardised((images.reshape(len(images), -1) @ sampling).reshape(len(images), len(warps), -1))
        for images, warps, sampling in [(ones, turns, turned), (others, crops, cropped)]
    ]
    fits = (middles[0] @ middles[1].mT).reshape(len(ones), -1)
    turn, crop = np.divmod(fits.argmax(axis=1), len(crops))
    return fits.max(axis=1), crops[crop] @ turns[turn].mT


@cache
def _trials() -> list[tuple[np.ndarray, np.ndarray]]:
    """The turns and the crops to try, each with the matrix that takes a coarse picture to its middle under them all."""
    angles = np.radians(np.add.outer([0, 90, 180, 270], [0, -12, 12, -24, 24]).ravel())
    turns = [
        [[flip * np.cos(angle), -np.sin(angle), 0], [flip * np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
        for angle in angles
        for flip in (1, -1)
    ]
    zooms, shifts = [(1, 1), (0.83, 0.83), (0.68, 0.68), (0.72, 1), (1, 0.72)], [0, -0.13, 0.13, -0.26, 0.26]
    crops = [[[across, 0, x], [0, down, y], [0, 0, 1]] for across, down in zooms for x in shifts for y in shifts]
    middle = _grid(8) * np.array([[0.67], [0.67], [1]], np.float32)

    def sampling(warps: np.ndarray) -> np.ndarray:
        places = _in_pixels(warps[:, :2] @ middle, _COARSE).swapaxes(0, 1).reshape(2, 1, -1)
        across, down = np.maximum(0, 1 - np.abs(places - np.arange(_COARSE, dtype=np.float32)[:, None]))
        return (down[:, None] * across).reshape(_COARSE**2, -1)

    return [(warps, sampling(warps)) for warps in (np.array(turns, np.float32), np.array(crops, np.float32))]


def _refined(pairs: np.ndarray, warps: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Lucas and Kanade's method, with a gain and an offset. Gives the share of variance explained, and the warps."""
    (ones, others), (count, side) = pairs, pairs.shape[1:3]
    grid = _grid(side)
    central = np.hypot(grid[0], grid[1]).reshape(side, side) < 0.9  # a turn leaves the corners blank
    for _ in range(steps):
        laid, inside = _laid(others, warps)
        down, across = np.gradient(laid, 2 / side, axis=(1, 2))
        moves = [slope * along for slope in (across, down) for along in grid.reshape(3, side, side)]
        terms = np.stack([*moves, laid, np.ones_like(laid), ones], axis=1) * (inside & central)[:, None]
        terms = terms.reshape(count, 9, -1)
        sums = (terms @ terms.mT).astype(float)
        damped = sums[:, :8, :8] * (1 + 1e-5 * np.eye(8)) + np.eye(8)
        step = np.linalg.solve(damped, sums[:, :8, 8:])[..., 0]
        move = np.clip(step[:, :6] / np.maximum(step[:, 6:7], 0.1), -0.2, 0.2).reshape(count, 2, 3)
        warps = (warps + warps[:, :, :2] @ move).astype(np.float32)
    variance = sums[:, 8, 8] - sums[:, 7, 8] ** 2 / np.maximum(sums[:, 7, 7], 1)
    return 1 - (sums[:, 8, 8] - np.vecdot(step, sums[:, :8, 8])) / np.maximum(variance, 1), warps


def _matching_tiles(pairs: np.ndarray, warps: np.ndarray, fits: np.ndarray) -> np.ndarray:
    """The share of textured tiles that agree, discounted where few of them hold a corner.

    Any two circles or strokes can be laid over one another, so plain outlines prove nothing. A detailed scene that
    fits as a whole counts for a quarter even so, since in a burst its parts move.
    """

    def by_tile(values: np.ndarray) -> np.ndarray:
        return _reduced(values, _TILES).reshape(len(warps), -1)

    laid, inside = _laid(pairs[1], warps)
    (a, b), (c, d) = (np.gradient(images, axis=(1, 2)) for images in (pairs[0], laid))
    one, other = by_tile(a * a + b * b), by_tile(c * c + d * d)
    textured = (by_tile(inside) > 0.99) & (np.maximum(one, other) > _TEXTURED**2)
    agreeing = textured & (by_tile(a * c + b * d) > _AGREEING * np.sqrt(one * other))
    cornered = np.hypot(by_tile(a * a - b * b), by_tile(2 * a * b)) < (1 - 2 * _CORNER) * one
    tiles, corners = agreeing.sum(axis=1), (agreeing & cornered).sum(axis=1)
    share = tiles / np.maximum(textured.sum(axis=1), 1)
    detailed = (textured & cornered & (one > _TEXTURED**2)).sum(axis=1) >= _MANY_CORNERS
    return np.select(
        [corners >= _MANY_CORNERS, detailed & (fits > 0.65), (corners >= _FEW_CORNERS) | (tiles >= _MANY_TILES)],
        [share, np.maximum(share, 0.25), 0.6 * share**4],
    )


def _laid(images: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image under its warp, and which of those pixels come from within it."""
    count, side = images.shape[:2]
    places = warps[:, :2] @ _grid(side)
    x, y = _in_pixels(places, side).swapaxes(0, 1)
    levels = scipy.ndimage.map_coordinates(images.reshape(-1, side), [y + side * np.arange(count)[:, None], x], order=1)
    return levels.reshape(images.shape), (np.abs(places) <= 1).all(axis=1).reshape(images.shape)


def _grid(side: int) -> np.ndarray:
    """(3, side²): x, y and 1 for the centre of each pixel."""
    x, y = np.meshgrid(*[(2 * np.arange(side, dtype=np.float32) + 1) / side - 1] * 2)
    return np.stack([x, y, np.ones_like(x)]).reshape(3, -1)


def _in_pixels(places: np.ndarray, side: int) -> np.ndarray:
    return np.clip((places + 1) * side / 2 - 0.5, 0, side - 1)


def _reduced(images: np.ndarray, side: int) -> np.ndarray:
    mean = np.eye(side, dtype=np.float32).repeat(SIDE // side, axis=1) * (side / SIDE)
    return mean @ images @ mean.T
