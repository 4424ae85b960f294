"""The perceptual distances and their gradients, on a band of two streams' maps. `perceptual/terms.py` defines them.

Maps are (rows, pictures, columns, channels), and each comes with the units that its channels must be multiplied by.
A gradient is for the first of the two. If its array has no channels, none is written.
"""

from vggzoo.engine.cpu.simd import Array, Integer, Vector, for_python, vectorised

_ANY_NORM = 1e-30  # in place of 0, where what it divides is 0 too


def _load(maps: Array, units: Array, *at: Integer | int) -> Vector:
    return maps[at].load() * units[at[-1]].load()


@for_python
@vectorised
def unit_differences(
    x: Array, x_units: Array, y: Array, y_units: Array, values: Array, gradient: Array, weights: Array, epsilon: Array
) -> None:
    """LPIPS's weighted squared difference between two pixels that are divided by their norms."""
    for pixel in x.pixels():

        def both(channel: Integer) -> list[Vector]:
            return [_load(x, x_units, *pixel, channel), _load(y, y_units, *pixel, channel)]  # noqa: B023

        def differences(channel: Integer) -> tuple[Vector, Vector, Vector]:
            (own, other), (x_inverse, y_inverse) = both(channel), inverses  # noqa: B023
            difference = own.unfused_product(x_inverse) - other.unfused_product(y_inverse)
            return own, difference, difference * weights[channel].load()

        squares = [x.zeros()] * 2
        for channel in x.vectors(squares):
            squares[:] = [total + one * one for total, one in zip(squares, both(channel), strict=True)]
        norms = [total.total().sqrt() for total in squares]
        inverses = [x.repeated(1) / (norm + epsilon.load_repeated()) for norm in norms]
        sums = [x.zeros()] * 2
        for channel in x.vectors(sums):
            own, difference, weighted = differences(channel)
            sums[:] = sums[0] + weighted * difference, sums[1] + weighted * own
        values[pixel].store_lane(sums[0].total())
        along = sums[1].total() * inverses[0] / norms[0].maximum(x.repeated(_ANY_NORM))
        for channel in gradient.vectors():
            own, _, weighted = differences(channel)
            gradient.write((weighted - own * along) * (inverses[0] * 2.0), *pixel, channel)


@for_python
@vectorised
def differences(
    x: Array, x_units: Array, y: Array, y_units: Array, values: Array, gradient: Array, power: int, noise: Array
) -> None:
    """The sum over channels of the absolute or the squared difference.

    Pixels that differ by less than the `noise` of rounding, as a share of their norm, are equal. The sign of such a
    difference would be a full-sized gradient in a random direction.
    """
    for pixel in x.pixels():

        def with_slope(channel: Integer) -> tuple[Vector, Vector, Vector]:
            own, other = _load(x, x_units, *pixel, channel), _load(y, y_units, *pixel, channel)  # noqa: B023
            sign = x.repeated(1).where(own.exceeds(other)) - x.repeated(1).where(other.exceeds(own))
            return own, own - other, sign if power == 1 else own - other

        sums = [x.zeros()] * 2
        for channel in x.vectors(sums):
            own, difference, slope = with_slope(channel)
            rounding = own * noise.load_repeated()
            sums[:] = sums[0] + difference * slope, sums[1] + rounding * rounding - difference * difference
        values[pixel].store_lane(sums[0].total())
        factor = x.repeated(power) - x.repeated(power).where(sums[1].total().exceeds(x.zeros()))
        for channel in gradient.vectors():
            gradient.write(with_slope(channel)[2] * factor, *pixel, channel)


@for_python
@vectorised
def add_weighted(gradient: Array, source: Array, weights: Array) -> None:
    """`weights` are (pictures, channels)."""
    for row, image, column in gradient.pixels():
        for channel in gradient.vectors():
            at = row, image, column, channel
            gradient[at].store(gradient[at].load() + source.read(*at) * weights[image, channel].load())


@for_python
@vectorised
def moments(x: Array, x_units: Array, y: Array, y_units: Array, sums: Array) -> None:
    """Of x, y and x − y, (pictures, 3, 3, channels): the first pixel, and the sums of the others' offsets and squares.

    Sums from zero would lose a small variance beside a large mean.
    """

    def sides(*at: Integer | int) -> list[Vector]:
        own, other = _load(x, x_units, *at), _load(y, y_units, *at)
        return [own, other, own - other]

    for row in x.loop(x.shape[0]):
        for image in x.loop(x.shape[1]):
            for channel in x.vectors():
                firsts, totals = sides(0, image, 0, channel), [x.zeros()] * 6
                for column in x.loop(x.shape[2], totals):
                    for side, value in enumerate(sides(row, image, column, channel)):
                        totals[side] += (offset := value - firsts[side])
                        totals[3 + side] += offset * offset
                for side, first in enumerate(firsts):
                    sums[image, 0, side, channel].store(first)
                for at, total in enumerate(totals):
                    place = sums[image, 1 + at // 3, at % 3, channel]
                    place.store(place.load() + total)


@for_python
@vectorised
def add_linear(gradient: Array, x: Array, x_units: Array, y: Array, y_units: Array, weights: Array) -> None:
    """Add a + b·x + c·(x − y), by `weights` of (pictures, 3, channels)."""
    for row, image, column in gradient.pixels():
        for channel in gradient.vectors():
            at, (a, b, c) = (row, image, column, channel), (weights[image, one, channel].load() for one in range(3))
            own = _load(x, x_units, *at)
            gradient[at].store(gradient[at].load() + (a + own * b + (own - _load(y, y_units, *at)) * c))
