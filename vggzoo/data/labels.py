"""From labels as people write them to classes: several in one cell, and one spelt in two ways."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Literal

from vggzoo.data.samples import Dataset, composed
from vggzoo.data.table import trimmed
from vggzoo.errors import DataError

Parts = dict[str, tuple[str, ...]]
"""Each distinct cell, and what it would be parted into."""

_SEPARATORS = (r"\|", "[;,]", r"\s")
_QUOTED_LIST = re.compile(r"""\[\s*['"].*['"]\s*]""", re.DOTALL)
_QUOTED = re.compile(r"""(['"])(.*?)\1""")


def one_spelling(cells: Sequence[str]) -> list[str]:
    """Accents are composed, and `1.0`, as pandas writes a column with gaps, is `1` if that is there too."""
    known = set(cells)
    spelt = {cell: whole if (whole := _whole(cell)) in known else composed(cell) for cell in known}
    return [composed(spelt[cell]) for cell in cells]


def _whole(name: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def labels_in(cells: Collection[str], plural: bool) -> Parts:
    """The labels in each cell, judged from the whole column. `plural` is whether its heading is, as "tags" is."""
    if any(map(_QUOTED_LIST.fullmatch, cells)):
        return {cell: _items(cell) for cell in cells}
    if cells and all(cell[0] + cell[-1] == "[]" for cell in cells):
        parts = {cell: _parted(cell[1:-1], "," if "," in cell else r"\s(?=\d)(?<=\d\s)") for cell in sorted(cells)}
        if vector := next((cell for cell, names in parts.items() if len(set(names)) < len(names)), None):
            raise DataError(f"{vector} repeats a label. Write the classes' names, or a column of 0 and 1 for each.")
        return parts
    for separator in _SEPARATORS:
        parts = {cell: _parted(cell, separator) for cell in sorted(cells)}
        verdict = _verdict(parts, separator, plural)
        if verdict == "several":
            return parts
        if verdict == "unclear":
            cell = max(parts, key=lambda cell: (len(parts[cell]) > 1, sum(name in parts for name in parts[cell])))
            raise DataError(
                f'"{cell}" could be one class or several labels. In every such cell, write '
                f'"{"_".join(parts[cell])}" for one class, or "{"|".join(parts[cell])}" for several.'
            )
    return {cell: (cell,) for cell in cells}


def _parted(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, re.split(separator, cell))))


def _items(cell: str) -> tuple[str, ...]:
    """Of a list as JSON, Python or NumPy writes it. Any other cell is one label."""
    if cell[0] + cell[-1] != "[]":
        return (cell,)
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        items = [name for _, name in _QUOTED.findall(cell)] or cell[1:-1].split(",")
    return tuple(filter(None, (composed(trimmed(str(item))) for item in items)))


def _verdict(parts: Parts, separator: str, plural: bool) -> Literal["one", "several", "unclear"]:
    """Labels show themselves by standing alone, by changing places and by being combined freely. Words do not."""
    long = {names for names in parts.values() if len(names) > 1}
    if not long:
        return "one"
    alone = {names[0] for names in parts.values() if len(names) == 1}
    orders = Counter(map(frozenset, long))
    uses = Counter(name for names in set(parts.values()) for name in names)
    closed = {names for names in long if alone.issuperset(names)}
    swapped = {names for names in long if orders[frozenset(names)] > 1}
    shown = len(closed | swapped) / len(long)

    if separator != r"\s":
        places = {(name, place) for names in long for place, name in enumerate(names)}
        if not alone and len(places) == len(uses) and len(set(map(len, long))) == 1:
            return "one"  # the same ranks in every cell, as in "Aves|Corvus" or "Lyon, France"
        if separator == r"\|" or shown >= 0.5:
            return "several"
        if 2 * sum(any(uses[name] > 1 for name in names) for names in long) < len(long):
            return "one"
        return "several" if plural else "unclear"

    if closed and shown == 1 and (plural or swapped or len(long) > 2):
        return "several"
    sets = set(map(frozenset, parts.values()))
    grown = sum(any(names - {name} in sets for name in names) for names in orders)
    if len(sets) > len(uses) and 2 * grown >= len(orders):
        return "several" if plural or all(map(str.isdecimal, uses)) else "unclear"
    return "unclear" if shown >= 0.5 else "one"


def require_one_spelling(dataset: Dataset) -> None:
    """Refuse `Ant` beside `ant`. Capital and small letters are classes, if they are folders or if several pair up."""
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[_key(name).casefold()].append(name)
    twins = [names for names in spellings.values() if len(names) > 1]
    letters = [names for names in twins if len({_with_capital_letters(name) for name in names}) == len(names)]
    if not dataset.source or len(letters) > 1 or len(spellings) == 1:
        twins = [names for names in twins if names not in letters]
    if not twins:
        return
    one, other = (f'"{name}"{_only_split(dataset, name)}' for name in twins[0][:2])
    apart = "name them apart" if dataset.source else "add --label-column none to take the folders' names as they are"
    raise DataError(
        f"{dataset.source or dataset.root} has the classes {one} and {other}. Give them one spelling or, if they are "
        f"two classes, {apart}."
    )


def _key(name: str) -> str:
    """Without a full stop or the gaps between letters. Gaps beside a digit matter: 1_11 is not 11_1."""
    name = unicodedata.normalize("NFKC", name).removesuffix(".")
    return re.sub(r"[\s_]+", " ", re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])", "", _whole(name))).strip()


def _with_capital_letters(name: str) -> str:
    """The case of each word that is one letter."""
    return "".join(word for word in re.split(r"[\W_]", name) if len(word) == 1 and word.isupper())


def _only_split(dataset: Dataset, name: str) -> str:
    split, *others = {sample.split for sample in dataset.samples if sample.label == name}
    return f" in {split}" if split and not others else ""
