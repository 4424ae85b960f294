"""Two pictures, or the pictures of two folders paired by their relative names."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vggzoo.data.datasets import existing
from vggzoo.data.decoding import is_unsupported
from vggzoo.data.files import paths_of, pictures_and_tables
from vggzoo.data.samples import composed, first_few
from vggzoo.errors import DataError

_EXAMPLES = 3


@dataclass(frozen=True)
class Pairing:
    roots: tuple[Path, Path]
    """The folders that A's and B's names start from."""
    pairs: list[tuple[str, str]]
    unpaired: list[tuple[str | None, str | None, str]]
    """A name in A or one in B, and why it has no partner."""

    @property
    def remarks(self) -> list[str]:
        names = defaultdict(list)
        for in_a, in_b, reason in self.unpaired:
            names["A" if in_a else "B", reason].append(str(in_a or in_b))
        return [f"Unpaired in {side}, since {reason}: {first_few(own)}." for (side, reason), own in names.items()]


def pair_up(a: Path, b: Path) -> Pairing:
    """Names pair whatever their extension, case and spelling of accents, unless only those tell pictures apart."""
    if existing(a).is_dir() != existing(b).is_dir():
        folder, picture = (a, b) if a.is_dir() else (b, a)
        raise DataError(f"{folder} is a folder, and {picture} is not. Give two pictures or two folders.")
    if not a.is_dir():
        return Pairing((a.parent, b.parent), [(a.name, b.name)], [])

    sides, pairing = (_names(a, b), _names(b, a)), Pairing((a, b), [], [])
    alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate(sides):
        for name in names:
            alike[_likeness(name)][side].append(name)
    for in_a, in_b in alike.values():
        if pairs := next(_one_to_one(in_a, in_b), None):
            pairing.pairs.extend(pairs)
            continue
        reason = f"{'B' if in_a else 'A'} has no picture of that name"
        if in_a and in_b:
            reason = "several pictures in one folder have that name, but for extension or case"
        pairing.unpaired.extend([*((name, None, reason) for name in in_a), *((None, name, reason) for name in in_b)])
    if pairing.pairs:
        return pairing
    if ambiguous := next((own for own in alike.values() if all(own)), None):
        folder, names = (a, ambiguous[0]) if len(ambiguous[0]) > 1 else (b, ambiguous[1])
        raise DataError(f"No pictures pair up, since {folder} has several of one name: {first_few(names)}. Keep one.")
    raise DataError(
        f"No pictures pair up: {a} has {first_few(sides[0], _EXAMPLES)}, and {b} has {first_few(sides[1], _EXAMPLES)}. "
        "Give partners the same name and subfolder. Only the extension and the case may differ."
    )


def _names(folder: Path, other: Path) -> list[str]:
    """Without those of the `other` folder, if it lies inside, or those in an unsupported format beside a twin."""
    pictures, root, inner = pictures_and_tables(folder)[0], folder.resolve(), other.resolve()
    if root in inner.parents:
        pictures = {parts: own for parts, own in pictures.items() if not root.joinpath(*parts).is_relative_to(inner)}
    if not pictures:
        raise DataError(f"There are no pictures in {folder}. Give two pictures or two folders of them.")
    names = paths_of(pictures)
    readable = {_likeness(name) for name in names if not is_unsupported(name)}
    return [name for name in names if not (is_unsupported(name) and _likeness(name) in readable)]


def _likeness(name: str) -> str:
    return composed(_stem(name).casefold())


def _stem(name: str) -> str:
    return composed(posixpath.splitext(name)[0])


def _one_to_one(in_a: list[str], in_b: list[str]) -> Iterator[list[tuple[str, str]]]:
    """The ways to give each of some like names its own partner. To pair only some of them would be a guess."""
    # Ever stricter keys: none, which pairs one name with one; the stem in its own case; that with the extension; and
    # the exact spelling. A key serves if it tells all of a side's names apart, and both sides have the same keys.
    for key in (lambda _: "", _stem, composed, str):
        ours, theirs = ({key(name): name for name in names} for names in (in_a, in_b))
        if ours.keys() == theirs.keys() and len(ours) == len(in_a) == len(in_b):
            yield [(name, theirs[shared]) for shared, name in ours.items()]
