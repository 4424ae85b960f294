"""The matrix products between Winograd's transforms, and the layout of their weights.

AMD's cores can do four integer additions while they do two multiplications. So there, most columns are *folded*
(Winograd, 1968): two steps take one multiplication, since a·c + b·d = (a + d)(b + c) − a·b − c·d. The sums of a·b and
of c·d belong to one row and to one column, and are known beforehand. Whatever wraps round on the way comes back.
"""

import numpy as np

from vggzoo.engine.cpu.isa import PANEL, NumberFormat, format_of
from vggzoo.engine.cpu.rounding import OWN_PRODUCTS, SCALES, round_weights
from vggzoo.engine.cpu.simd import LANES, VECTOR, Array, Integer, Vector, vectorised


def filters_shape(outputs: int, points: int, inputs: int, numbers: NumberFormat) -> tuple[int, ...]:
    """(panels, points, a panel's parts, steps, a part's channels, a lane's inputs). A part is a product's tile wide.

    In int16, two more steps hold each channel's scale and its own products, negated.
    """
    width, steps = numbers.product_tile[1], inputs // numbers.per_lane
    return outputs // PANEL, points, PANEL // width, steps + 2 * numbers.rounds, width, numbers.per_lane


def pack_filters(weights: np.ndarray, panel: np.ndarray) -> None:
    """From (points, parts, inputs, a part's channels) into one panel of `filters_shape`."""
    if not format_of(panel).rounds:
        panel[..., 0] = weights
        return
    rounded, panel.view(np.float32)[:, :, -2, :, 0] = round_weights(weights)
    points, parts, _, width = weights.shape
    for half in (0, 1):
        paired = rounded.reshape(points, parts, -1, 2, LANES, width)[:, :, :, half]
        panel[:, :, :-2, :, half] = paired.reshape(points, parts, -1, width)
    own = np.einsum("...sch,...sch->...ch", panel[:, :, :-2:2], panel[:, :, 1:-2:2], dtype=np.int32)
    panel.view(np.int32)[:, :, -1, :, 0] = -own.sum(axis=-1, dtype=np.int32)


@vectorised
def multiply(
    factors: Array, notes: Array, groups: Integer, filters: Array, panel: Integer, steps: Integer, products: Array
) -> None:
    """At every point, that many groups of `factors`, (points, tiles, inputs), by a panel: (tiles, points, PANEL)."""
    numbers, loop = format_of(filters), panel.loop
    (rows, width), at_once = numbers.product_tile, 2 if numbers.folded else 1
    parts, columns = PANEL // width, range(width // LANES)
    cells = [(row, column) for row in range(rows) for column in columns]
    pace = filters.shape[3] * PANEL * 4 // (groups * steps * parts) + 1

    def weight(step: Integer, column: int) -> Vector:
        return (filters[panel, point, part] + (step * len(columns) + column) * VECTOR).load()

    def start(row: int, column: int) -> Vector:
        if column >= numbers.folded:
            return steps.zeros()
        return weight(steps + 1, column).minus_int32(notes[group * rows + row, OWN_PRODUCTS, point].load_repeated())

    def add_steps(total: Vector, left: list[Vector], right: list[Vector], column: int) -> Vector:
        if column < numbers.folded:
            left, right = [left[0].plus_int16(right[1])], [left[1].plus_int16(right[0])]
        for pair in zip(left, right, strict=True):
            total = numbers.multiply_add(total, *pair)
        return total

    for point in loop(factors.shape[0]):
        for part in loop(parts):
            for group in loop(groups):
                # The products leave the memory idle. So, bit by bit, they fetch the next point's weights.
                ahead = filters[panel, point + 1] + (part * groups + group) * steps * pace
                sums = [start(*cell) for cell in cells]
                for turn in loop(steps // at_once, sums):
                    some = [turn * at_once + step for step in range(at_once)]
                    for step in some:
                        (ahead + step * pace).prefetch()
                    right = [[weight(step, column) for step in some] for column in columns]
                    for at, (row, column) in enumerate(cells):
                        left = [(factors[point, group * rows + row] + step * 4).load_repeated() for step in some]
                        sums[at] = add_steps(sums[at], left, right[column], column)
                by_row = [notes[group * rows + row, SCALES, point].load_repeated() for row in range(rows)]
                by_column = [weight(steps, column) for column in columns]
                for (row, column), total in zip(cells, sums, strict=True):
                    place = products[group * rows + row] + (point * PANEL + part * width + column * LANES) * 4
                    place.store(numbers.scaled(total, by_column[column], by_row[row]))
