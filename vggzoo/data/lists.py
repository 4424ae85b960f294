"""A data set from a list: a row a picture or, with boxes, a row an object."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

from vggzoo.data.boxes import CORNERS, ordered, parse_box, within
from vggzoo.data.columns import PATHS, Columns, ListOptions, flag, named
from vggzoo.data.folders import split_named
from vggzoo.data.ilsvrc import are_ilsvrc
from vggzoo.data.images import UnreadableImage, upright_size
from vggzoo.data.roles import is_mask_name, without_masks
from vggzoo.data.samples import Box, Dataset, Sample, Split, composed
from vggzoo.data.table import Column, read_table
from vggzoo.data.walk import paths_of, pictures_by_folder
from vggzoo.errors import DataError

_TRIED_ROWS = 50
_NAME = re.compile(r"(image|img|picture|photo|file|isic)?(id|name|code)?|.*id")


class NoSuchFile(DataError):
    """A row names a picture that is not there."""


class PictureList:
    """A table, and the pictures that its rows name.

    For a list that was found in a folder, `root` is that folder and `pictures` are the paths of those under it.
    """

    def __init__(
        self, path: Path, options: ListOptions, root: Path | None = None, pictures: Sequence[str] | None = None
    ) -> None:
        self.root = root or Path(options.images or path.parent)
        if not self.root.is_dir():
            raise DataError(f"--images {self.root} is not a folder. Give the one that the list's paths start from.")
        self._start = path.parent.relative_to(root) if root else Path()
        self._options, self._pictures = options, pictures
        self.table = read_table(path, options.worth)
        self.paths = self._path_column()
        if not self.table.numbers:
            raise DataError(f"{path} lists no pictures. Add a row for each below the header.")

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.table, self.paths, self._options)

    def files(self) -> Iterator[Path]:
        return (self.root / self._locate(row) for row in range(len(self.table.numbers)))

    def samples(self, missing: list[str] | None = None) -> Iterator[Sample]:
        """One for each label of each row. A file that is not there is an error, or else is added to `missing`."""
        labels, splits = self.columns.labels(), self.columns.splits()
        groups = self.columns.groups(labels)
        corners = {column.name: column.cells for column in self.columns.used["box"]}
        first_in_split: dict[str, tuple[int, Split]] = {}
        size_of = lru_cache(maxsize=None)(upright_size)
        for row, split in enumerate(splits):
            try:
                path = self._locate(row, labels[row], split)
            except NoSuchFile:
                if missing is None:
                    raise
                missing.append(self.paths.cells[row])
                continue
            try:
                if box := _box([corners[corner][row] if corner in corners else "" for corner in CORNERS]):
                    with suppress(UnreadableImage):  # whoever reads the picture reports it
                        box = within(box, size_of(self.root / path))
                if split:
                    earlier, other = first_in_split.setdefault(path, (self.table.numbers[row], split))
                    if other != split:
                        raise DataError(f"{path} is in {split}, but in {other} in row {earlier}. Choose one.")
            except DataError as error:
                raise self.table.error(row, error) from None
            yield from (Sample(path, label, split, groups[row], box) for label in labels[row] or [None])

    def names_pictures(self, column: Column) -> bool:
        return any(self._as_written(cell) or self._ending_in(cell) for cell in _first(column))

    def no_labels(self) -> str:
        fix = "Name the one with the labels with --label-column." if self.columns.free else 'Add one named "label".'
        return str(self.table.question("has no labels, or no column that plainly holds them", fix))

    def _path_column(self) -> Column:
        table, given = self.table, self._options.path_column
        if found := named(table, given, "path") if given else list(filter(None, [table.find(*PATHS)])):
            return found[0]
        # A number or a word names a picture only under a heading such as id: the label 1 does not mean 1.jpg.
        found = [
            column
            for column in table.columns
            if _NAME.fullmatch(column.name) or any(re.search(r"\.[a-zA-Z]", cell) for cell in _first(column))
            if not (given or is_mask_name(column.heading) or self._as_written(column.heading))
            if self.names_pictures(column)
        ]
        if len(found) > 1:
            fix = f"Add {' or '.join(flag('path', column) for column in found)}."
            raise table.question("has several columns that could name its pictures", fix)
        if not found:
            raise table.question(
                f'has no column named "path", nor another that names pictures in {self.root}',
                "Begin it with a header such as path,label, or add --path-column or --images.",
            )
        return found[0]

    def _locate(self, row: int, labels: Sequence[str] = (), split: Split | None = None) -> str:
        """The path from the root, as it is spelt on disk."""
        written = self.paths.cells[row]
        if not written:
            raise self.table.error(row, "the path is empty. Fill it in, or remove the row.")
        if path := self._as_written(written):
            return path
        # Where some paths are whole, one that is not is a mistake, and a namesake elsewhere is another picture.
        found = [] if self._has_whole_paths else self._ending_in(written)
        if len(found) > 1:  # namesakes: the row's class or split may be a folder
            found = self._ending_in("/".join([*labels, written])) or found
            split = split or split_named(self.table.path.stem)
            found = [path for path in found if split and split in map(split_named, path.split("/")[:-1])] or found
        if len(found) > 1:
            raise self.table.error(
                row,
                f'"{written}" could be {found[0]} or {found[1]}. Write the whole path, or name a folder with --images.',
            )
        if not found:
            file = self.root / self._start / written.replace("\\", "/")
            problem = f"there is no file {file}. Paths are read from the list's own folder, or from that of --images."
            raise NoSuchFile(str(self.table.error(row, problem)))
        return found[0]

    @cached_property
    def _has_whole_paths(self) -> bool:
        return any(map(self._as_written, _first(self.paths)))

    def _as_written(self, written: str) -> str | None:
        slashed = written.replace("\\", "/")
        for spelling in (slashed, composed(slashed), unicodedata.normalize("NFD", slashed), written):
            if os.path.isfile(os.path.join(self.root, self._start, spelling)):  # noqa: PTH113, PTH118
                path = self._start / spelling
                if path.is_absolute() and path.is_relative_to(self.root.absolute()):
                    path = path.relative_to(self.root.absolute())
                return (Path(os.path.normpath(path)) if self._start.parts else path).as_posix()
        return None

    def _ending_in(self, written: str) -> list[str]:
        return (
            []
            if Path(written).is_absolute()
            else self._by_ending.get(composed(Path(written.replace("\\", "/")).as_posix()), [])
        )

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """a/b.jpg is found under a/b.jpg, a/b, b.jpg and b. A list in a split's folder is about that folder alone."""
        pictures = self._pictures or []
        if self._pictures is None:
            with suppress(DataError):
                pictures = paths_of(without_masks(self.root, pictures_by_folder(self.root)))
        inside = [path for path in pictures if path.startswith(f"{self._start.as_posix()}/")]
        endings = defaultdict(list)
        for path in inside or pictures:
            names = composed(path).split("/")
            for ending in ("/".join(names[depth:]) for depth in range(len(names))):
                for key in {ending, os.path.splitext(ending)[0]}:  # noqa: PTH122
                    endings[key].append(path)
        return endings


def read_list(path: Path, options: ListOptions) -> Dataset:
    listed = PictureList(path, options)
    samples = tuple(listed.samples())
    remarks = (listed.columns.remark(),)
    return Dataset(listed.root, samples, are_ilsvrc(samples), remarks, path, listed.no_labels())


def _first(column: Column) -> Iterator[str]:
    return islice(filter(None, column.cells), _TRIED_ROWS)


def _box(written: list[str]) -> Box | None:
    box = ordered(parse_box(written, first=0)) if any(written) else None
    if box == (0, 0, 1, 1):
        raise DataError("the box is 0,0,0,0. Where a picture has no object, leave those cells empty.")
    return box
