"""The matrix products between Winograd's transforms, and the layout of their weights.

AMD's cores can do four integer additions while they do two multiplications. So there, most columns are *folded*
(Winograd, 1968): two steps take one multiplication, since a·c + b·d = (a + d)(b + c) − a·b − c·d. The sums of a·b and
of c·d belong to one row and to one column, and are known beforehand. Whatever wraps round on the way comes back.
"""

from vggzoo.engine.cpu.isa import PANEL, NumberFormat, format_of
from vggzoo.engine.cpu.rounding import OWN_PRODUCTS, SCALES
from vggzoo.engine.cpu.simd import LANES, VECTOR, Array, Integer, Vector, vectorised


def filters_shape(outputs: int, points: int, inputs: int, numbers: NumberFormat) -> tuple[int, ...]:
    """(panels, points, a panel's parts, steps, a part's channels, a lane's inputs). A part is a product's tile wide.

    In int16, two more steps hold each channel's scale and its own products.
    """
    width, steps = numbers.product_tile[1], inputs // numbers.per_lane
    return outputs // PANEL, points, PANEL // width, steps + 2 * numbers.rounds, width, numbers.per_lane


@vectorised
def multiply(
    factors: Array,
    notes: Array | None,
    groups: Integer,
    filters: Array,
    panel: Integer,
    steps: Integer,
    products: Array,
) -> None:
    """At every point, that many groups of `factors`, (points, tiles, inputs), by a panel: (tiles, points, PANEL).

    Without `notes`, the factors are a panel of one part themselves, whose channels take the place of tiles.
    """
    numbers, loop = format_of(filters), panel.loop
    (rows, width), at_once = numbers.product_tile, 2 if numbers.folded else 1
    parts, columns = PANEL // width, range(width // LANES)
    cells = [(row, column) for row in range(rows) for column in columns]
    pace = filters.shape[3] * PANEL * 4 // (groups * steps * parts) + 1

    def weight(step: Integer, column: int) -> Vector:
        return (filters[panel, point, part] + (step * len(columns) + column) * VECTOR).load()

    def factor(row: int, step: Integer) -> Vector:
        tile = group * rows + row
        return (
            factors[point, tile] + step * 4 if notes else factors[point] + (step * PANEL + tile) * 4
        ).load_repeated()

    def note(row: int, kind: int) -> Vector:
        return notes[group * rows + row, kind, point].load_repeated() if notes else factor(row, steps + kind)

    def start(row: int, column: int) -> Vector:
        if column >= numbers.folded:
            return steps.zeros()
        return steps.zeros().minus_int32(weight(steps + OWN_PRODUCTS, column)).minus_int32(note(row, OWN_PRODUCTS))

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
                        left = [factor(row, step) for step in some]
                        sums[at] = add_steps(sums[at], left, right[column], column)
                by_row = [note(row, SCALES) for row in range(rows)]
                by_column = [weight(steps + SCALES, column) for column in columns]
                for (row, column), total in zip(cells, sums, strict=True):
                    place = products[group * rows + row] + (point * PANEL + part * width + column * LANES) * 4
                    place.store(numbers.scaled(total, by_column[column], by_row[row]))
