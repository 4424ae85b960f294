"""What the columns of a list mean: which hold labels, splits and groups, and which are too unclear to guess at."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum

from vggzoo.boxes import CORNERS
from vggzoo.data.samples import SPLIT_NAMES, SPLIT_PATTERN, Split, composed, first_few
from vggzoo.data.table import Column, Table, labels_in, one_spelling, plain
from vggzoo.errors import DataError

# Headings are plain: in lower case and without spaces. Those in a tuple are in order of preference.
PATHS = ("path", "filepath", "imagepath", "filename", "file", "image")
_LABELS = ("label", "class", "classname", "category", "labels")
_SPLITS = ("split", "subset", "set")
_LIKELY_LABEL = re.compile(
    r"(label|class|category|species|breed)(id|idx|index|name)?|classes|categories|tags?|targets?|diagnosis|dx"
)
_MEASURE = re.compile(
    r".*(width|height|size|bytes|date|time|timestamp|year|url|caption|license)|age|sex|gender|[whxy]|text|notes?"
)
_SPLIT = re.compile(r".*(split|partition).*|usage|data(set)?|(image|sub)?set(name|type)?|phase|stage|fold")
_MAYBE_SPLIT = re.compile(
    r".*split(id|\d+)?|partition|(k|cv|strat|val|test)?folds?(id|\d+)?|(is)?(holdout|eval|dev)|valid|traintest"
)
_FLAG = re.compile(rf"(is|in|for)?({SPLIT_PATTERN})(set|data|image|img|split)?")
# A heading that fits _GROUP or _SPLIT is used. One that fits a _MAYBE pattern is asked about.
_GROUP = re.compile(
    r"(group|patient|subject|participant|lesion|video)(id|uid|no|num|number|name|code)?|"
    r"(case|study|series|slide|scan|person|individual|animal|specimen|session|seq|sequence|clip|scene)(instance)?u?id"
)
_MAYBE_GROUP = re.compile(
    r"(patient|subject)(id|nbr|no).*|[pu]id|userid|mrn|subj|person|case|slide|animal|mouse|sequence"
)
_ID = re.compile(r"(?i:(^|[\W_])id$)|[a-z]I[dD]$")
_WORDS: dict[str, Split] = {**SPLIT_NAMES, "dev": "val", "publictest": "val", "privatetest": "test"}
_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_ANY_SPLIT: tuple[Split, ...] = ("train", "test", "val")  # a row is in the first that its cells allow


@dataclass(frozen=True)
class ListOptions:
    """How to read a list, where it does not show that itself. A column named "none" means that there is none."""

    images: str | os.PathLike[str] | None = None
    """The folder that the list's paths start from."""
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None

    @property
    def flags(self) -> list[str]:
        """Those that were given, as the command line spells them."""
        return [f"--{field.name.replace('_', '-')}" for field in fields(self) if getattr(self, field.name) is not None]

    @property
    def list_flags(self) -> list[str]:
        """Those that need a list. To have no label column or no group column, a folder is enough."""
        given = {"--label-column": self.label_column, "--group-column": self.group_column}
        return [flag for flag in self.flags if not is_none(given.get(flag))]

    def worth(self, headings: set[str]) -> int:
        """How much a line with these cells looks like the header."""
        paths = {plain(self.path_column)} if self.path_column else set(PATHS)
        known = sum(
            name in (*PATHS, *_LABELS, *_SPLITS, *CORNERS, "group", "id", "imageid")
            or name == plain(self.label_column or "")
            for name in headings
        )
        return 100 * bool(headings & paths) + known


NO_OPTIONS = ListOptions()


class Certainty(IntEnum):
    """That a table's labels are meant as labels."""

    NONE = 0
    GUESSED = 1
    LIKELY = 2
    PLAIN = 3


def is_none(given: str | None) -> bool:
    return given is not None and given.casefold() == "none"


def named(table: Table, given: str, role: str) -> list[Column]:
    """The column that the flag for `role` names."""
    if is_none(given):
        return []
    exact = [column for column in table.columns if column.heading == given]
    if column := exact[0] if len(exact) == 1 else table.find(given):
        return [column]
    raise table.question(f'has no column named "{given}"', f"Give one of them as --{role}-column.")


def flag(role: str, *columns: Column) -> str:
    """What to add to the command to give one of these columns the role."""
    return " or ".join(f"--{role}-column {shlex.quote(column.heading)}" for column in columns)


class Columns:
    """Deals a table's columns out. Take the labels first, then the splits, then the groups."""

    def __init__(self, table: Table, path: Column, options: ListOptions) -> None:
        self.table, self._path = table, path
        self.used = {"path": [path], "box": [column for corner in CORNERS if (column := table.find(corner))]}
        given = {"label": options.label_column, "split": options.split_column, "group": options.group_column}
        self.used |= {role: named(table, name, role) for role, name in given.items() if name is not None}
        self.certainty = Certainty.PLAIN if self.used.get("label") else Certainty.NONE
        if "label" not in self.used:
            self.used["label"], self.certainty = self._label_columns()

    @property
    def free(self) -> list[Column]:
        used = {column for columns in self.used.values() for column in columns}
        return [column for column in self.table.columns if column not in used]

    @property
    def divides(self) -> bool:
        """Whether there is a column that plainly holds splits or groups."""
        given = self.used.get("split") or self.used.get("group")
        return bool(given) or any(_is_split(column) or _is_group(column) for column in self.free)

    def remark(self) -> str:
        used = (f"{_headings(columns)} as the {role}" for role, columns in self.used.items() if columns)
        return f"Columns used: {'; '.join(used)}." + (f" Not used: {_headings(self.free)}." if self.free else "")

    def _label_columns(self) -> tuple[list[Column], Certainty]:
        free = self.free
        if column := self.table.find(*(name for name in _LABELS if any(column.name == name for column in free))):
            return [column], Certainty.PLAIN
        if likely := [column for column in free if _LIKELY_LABEL.fullmatch(column.name)]:
            likely = [column for column in likely if not column.name.endswith(("id", "idx", "index"))] or likely
            return (likely, Certainty.LIKELY) if len(likely) == 1 else ([], Certainty.NONE)
        # Among columns of 0 and 1, "train" is a vehicle.
        hot = [column for column in free if _is_flag(column) and (column.name == "train" or not _flagged(column))]
        if len(hot) > 1 and all(len(labels) == 1 for labels in _hot_labels(hot)):
            return hot, Certainty.LIKELY
        others = [column for column in free if column not in hot and self._could_be_labels(column)]
        if len(hot) > 1:
            return ([], Certainty.NONE) if others else (hot, Certainty.GUESSED)
        others += filter(self._could_be_labels, hot)
        return (others, Certainty.GUESSED) if len(others) == 1 else ([], Certainty.NONE)

    def _could_be_labels(self, column: Column) -> bool:
        taken = _is_split(column) or _is_group(column) or _is_unclear_split(column) or _ID.search(column.heading)
        measured = _MEASURE.fullmatch(column.name) or any(re.fullmatch(r"-?\d*\.0*[1-9]\d*", v) for v in column.values)
        return not (taken or measured) and self._repeats(column)

    def _repeats(self, column: Column) -> bool:
        """Whether it has several values, and some picture shares one with another."""
        pairs = {(cell, path) for cell, path in zip(column.cells, self._path.cells, strict=True) if cell}
        return 1 < len(column.values) < len(pairs)

    def labels(self) -> list[tuple[str, ...]]:
        columns = self.used["label"]
        if len(columns) != 1:
            return _hot_labels(columns) or [()] * len(self.table.numbers)
        cells = one_spelling(columns[0].cells)
        if any(column.values for column in self.used["box"]):  # an object has one class
            return [(cell,) if cell else () for cell in cells]
        try:
            parts = labels_in(set(cells) - {""}, plural=columns[0].name in ("labels", "tags", "classes", "categories"))
        except DataError as error:
            raise DataError(f'{self.table.path}, column "{columns[0].heading}": {error}') from None
        return [tuple(dict.fromkeys(parts.get(cell, ()))) for cell in cells]

    def splits(self) -> list[Split | None]:
        if "split" not in self.used:
            self.used["split"] = self._split_columns()
        columns = self.used["split"]
        splits: list[Split | None] = [None] * len(self.table.numbers)
        allowed = [self._allowed(column) for column in columns]
        for row, choices in enumerate(zip(*allowed, strict=True)):
            if said := list(filter(None, choices)):
                splits[row] = next((split for split in _ANY_SPLIT if all(split in some for some in said)), None)
                if not splits[row]:
                    raise self.table.question(
                        f"has columns that disagree on the split in row {self.table.numbers[row]}",
                        f"Add {flag('split', *columns)}.",
                    )
        return splits

    def _split_columns(self) -> list[Column]:
        if found := list(filter(_is_split, self.free)):
            rivals = [c for c in self.free if _has_split_words(c) and _WORDS.keys() >= set(map(plain, c.values))]
            return list(dict.fromkeys(found + rivals))
        for column in filter(_is_unclear_split, self.free):
            if _has_split_words(column) or _flagged(column):
                fix = f"Add {flag('split', column)} if it is"
            else:
                fix = (
                    f"Write train, val or test in it, or add {flag('group', column)} to keep the rows with one value "
                    "on one side of every split"
                )
            raise self.table.question(
                f'has a column "{column.heading}" that may be a split', f"{fix}, or --split-column none to ignore it."
            )
        return []

    def _allowed(self, column: Column) -> list[tuple[Split, ...]]:
        """The splits that each row may be in. An empty cell says nothing."""
        meanings: dict[str, tuple[Split, ...]] = {"": ()}
        if split := _flagged(column):
            others = tuple(other for other in _ANY_SPLIT if other != split)
            meanings |= {cell: (split,) if _TRUTH[cell.casefold()] else others for cell in column.values}
        else:
            meanings |= {cell: (_WORDS[plain(cell)],) for cell in column.values if plain(cell) in _WORDS}
        for row, cell in enumerate(column.cells):
            if cell not in meanings:
                raise self.table.error(
                    row,
                    f'the split must be train, val or test, not "{cell}". If "{column.heading}" is no split, add '
                    "--split-column none.",
                )
        return [meanings[cell] for cell in column.cells]

    def groups(self, labels: Sequence[tuple[str, ...]]) -> list[str | None]:
        if "group" not in self.used:
            self.used["group"] = self._group_columns(labels)
        columns = sorted(self.used["group"], key=lambda column: len(column.values))
        if len(columns) < 2:
            return [cell or None for cell in one_spelling(columns[0].cells if columns else [""] * len(labels))]
        groups = _linked(columns)
        sizes = Counter(filter(None, groups))
        if len(sizes) < len(columns[0].values) and 2 * max(sizes.values()) > len(groups):
            raise self.table.question(
                f"has groups in {_headings(columns)} that together join most of its pictures into one",
                f"Add {flag('group', *columns)}.",
            )
        return groups

    def _group_columns(self, labels: Sequence[tuple[str, ...]]) -> list[Column]:
        def follows_labels(column: Column) -> bool:
            return any(labels) and len(set(zip(labels, column.cells, strict=True))) == len(set(labels))

        found = list(filter(_is_group, self.free))
        # With one group to a class, as where the classes are people, nothing could be held out.
        unclear = [c for c in found if c.name != "group" and self._repeats(c) and follows_labels(c)]
        if not found:
            ids = [c for c in self.free if _ID.search(c.heading) and not _LIKELY_LABEL.fullmatch(c.name)]
            ids += (column for column in self.free if _MAYBE_GROUP.fullmatch(column.name) and not _is_flag(column))
            unclear = [column for column in ids if self._repeats(column) and not follows_labels(column)]
        for column in unclear:
            raise self.table.question(
                f'has a column "{column.heading}" that may group its pictures',
                f"Add {flag('group', column)} to keep the rows with one value on one side of every split, or "
                "--group-column none to ignore it.",
            )
        return found


def _headings(columns: Sequence[Column]) -> str:
    return first_few([column.heading for column in columns])


def _is_flag(column: Column) -> bool:
    return bool(column.values) and all(cell.casefold() in _TRUTH for cell in column.values)


def _hot_labels(columns: Sequence[Column]) -> list[tuple[str, ...]]:
    names = [composed(column.heading) for column in columns]
    rows = zip(*(column.cells for column in columns), strict=True)
    return [tuple(name for name, cell in zip(names, row, strict=True) if _TRUTH.get(cell.casefold())) for row in rows]


def _flagged(column: Column) -> Split | None:
    """The split whose rows a column such as is_valid marks."""
    match = _FLAG.fullmatch(column.name)
    return SPLIT_NAMES[match[2]] if match and _is_flag(column) else None


def _has_split_words(column: Column) -> bool:
    """Whether most of its values are the names of splits, and of more than one."""
    values = column.values
    words = [_WORDS[word] for word in map(plain, values) if word in _WORDS] if len(values) < 20 else []
    return len(set(words)) > 1 and 2 * len(words) > len(values)


def _is_split(column: Column) -> bool:
    if split := _flagged(column):
        # Validity is also a verdict on a row, and nobody holds out every picture.
        return column.name != "valid" and (split != "val" or not all(_TRUTH[v.casefold()] for v in column.values))
    return column.name in _SPLITS or bool(_SPLIT.fullmatch(column.name) and _has_split_words(column))


def _is_unclear_split(column: Column) -> bool:
    if _flagged(column) or _has_split_words(column):
        return True
    return bool(_MAYBE_SPLIT.fullmatch(column.name) or _FLAG.fullmatch(column.name)) and len(column.values) > 1


def _is_group(column: Column) -> bool:
    if column.name == "group":
        return True
    is_answer = _is_flag(column) and not column.name.endswith("id") and not column.values <= {"0", "1"}
    return bool(_GROUP.fullmatch(column.name)) and len(column.values) > 1 and not is_answer


def _linked(columns: Sequence[Column]) -> list[str | None]:
    """Rows that share a value in any column are one group, named by its value in the first column that has one."""
    from scipy.cluster.hierarchy import DisjointSet

    rows = [
        [(at, cell) for at, cell in enumerate(cells) if cell]
        for cells in zip(*(one_spelling(column.cells) for column in columns), strict=True)
    ]
    linked = DisjointSet(value for row in rows for value in row)
    for row in rows:
        for value in row[1:]:
            linked.merge(row[0], value)
    names: dict[tuple[int, str], str] = {}
    for values in linked.subsets():
        at, cell = min(values)
        names |= dict.fromkeys(values, f"{columns[at].heading} {cell}" if at else cell)
    return [names[row[0]] if row else None for row in rows]
