"""The sections of a page that show how a classifier does on each class, for `extract` and `train` alike."""

from collections.abc import Sequence

from vggzoo.reports.page import heat_map
from vggzoo.runs.results import Record

_PAIRS_SHOWN = 12
_MOST_CLASSES_IN_A_TABLE = 20


def sections(classes: Sequence[Record], cells: Sequence[tuple[int, int, int]], mistakes: Sequence[Record]) -> Record:
    """What classification.html shows as `by_class`, from the fields that `ExtractionResults` describes."""
    names = [one["name"] for one in classes]
    shares = {(true, said): count / classes[true]["predictions"] for true, said, count in cells}
    confused = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])[:_PAIRS_SHOWN]
    return {
        "classes": sorted(classes, key=lambda one: (one["score"] is None, one["score"] or 0)),
        "names": names,
        "counts": {(true, said): count for true, said, count in cells},
        "shares": shares,
        "heat_map": heat_map(shares, len(names)) if cells and len(names) > _MOST_CLASSES_IN_A_TABLE else None,
        "confused": [(names[true], names[said], count) for true, said, count in confused],
        "mistakes": mistakes,
    }
