"""A data set from a list, or from a folder with lists in it. A row is a picture or, with boxes, an object."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from vggzoo.boxes import CORNERS, Box, ordered, parse_box, within
from vggzoo.data.columns import PATHS, Certainty, Columns, ListOptions, flag, is_none, named
from vggzoo.data.files import paths_of, pictures_and_tables, pictures_by_folder, require_pictures
from vggzoo.data.folders import by_folder_names, is_mask_name, split_named, without_masks
from vggzoo.data.ilsvrc import are_ilsvrc
from vggzoo.data.images import UnreadableImage, upright_size
from vggzoo.data.samples import Dataset, Sample, Split, composed, first_few
from vggzoo.data.table import Column, UnreadableTable, plain, read_table
from vggzoo.errors import DataError

_TRIED_ROWS = 50
_NAME = re.compile(r"(image|img|picture|photo|file|isic)?(id|name|code)?|.*id")
_OF_LABELS = re.compile(r".*(metadata|labels?|classes|annotations?|truth)")
_OF_RESULTS = re.compile(r".*(pred(s|ict.*)?$|result|submission|output|score|error|mistake|misclassif).*")
_RESULT = re.compile(
    r"(y|top\d?)?(pred|preds|predict.*|pred(label|class)|prob|probability|confidence|score|margin)s?\d?"
)
_NUMBERED = re.compile(r"\d+|[0-9a-f]{2}")
_FOLDER_NAMES = "To take the folders' names as the classes, add --label-column none."

_Rows = dict[str, list[Sample]]
"""The samples of each picture."""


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

    @property
    def has_labels(self) -> bool:
        return bool(self.columns.used["label"])

    def files(self) -> Iterator[Path]:
        return (self.root / self._locate(row) for row in range(len(self.table.numbers)))

    def samples(self, missing: list[str] | None = None) -> Iterator[Sample]:
        """One for each label of each row. A file that is not there is an error, or else is added to `missing`."""
        labels, splits = self.columns.labels(), self.columns.splits()
        groups = self.columns.groups(labels)
        corners = {column.name: column.cells for column in self.columns.used["box"]}
        first_in_split: dict[str, tuple[int, Split]] = {}
        size_of = cache(upright_size)
        for row, split in enumerate(splits):
            try:
                path = self._locate(row, labels[row], split)
            except _NoSuchFile:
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
            raise table.question("has several columns that could name its pictures", f"Add {flag('path', *found)}.")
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
            raise _NoSuchFile(str(self.table.error(row, problem)))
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
        if Path(written).is_absolute():
            return []
        return self._by_ending.get(composed(Path(written.replace("\\", "/")).as_posix()), [])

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
    no_labels = None if any(sample.label for sample in samples) else listed.no_labels()
    return Dataset(listed.root, samples, are_ilsvrc(samples), remarks, path, no_labels)


def read_folder(root: Path, options: ListOptions) -> Dataset:
    every, files = pictures_and_tables(root)
    files = [file for file in files if _may_be_about_all(file.relative_to(root))]
    by_names = is_none(options.label_column)
    flags = options.list_flags
    if options.images and len(files) == 1:
        return read_list(files[0], options)
    if flags and (options.images or not files):
        raise no_list(root, flags)
    pictures = without_masks(root, require_pictures(root, every))
    paths = paths_of(pictures)

    objection = None
    try:
        named = by_folder_names(root, pictures, roles=not by_names)
    except DataError as error:
        objection = error
        named = Dataset(root, tuple(Sample(path, split=split_named(path.partition("/")[0])) for path in paths))
    lists, notes = _lists(named, files if flags or not by_names else [], paths, options)
    if objection and not any(listed.has_labels for listed in lists):
        raise objection
    if flags and not lists:
        raise DataError(notes[0]) if notes else no_list(root, flags)
    dataset = _overruled(named, lists) if lists else named

    kept = {sample.path for sample in dataset.samples}
    masks = [path for path in paths_of(every) if path not in kept]
    remarks = [f"Masks and annotations left out: {len(masks):,}, such as {path}." for path in masks[:1]]
    if is_none(options.group_column):
        dataset = replace(dataset, samples=tuple(replace(sample, group=None) for sample in dataset.samples))
    elif groups := sorted({sample.group for sample in named.samples if sample.group}):
        remarks.append(f"Folders whose pictures stay on one side of every split: {first_few(groups, 3)}.")
    if len(dataset.classes) > 1:
        remarks += notes
    elif notes:
        dataset = replace(dataset, no_labels=f"{root} has no class folders. {notes[0]}")
    return replace(dataset, as_stored=are_ilsvrc(dataset.samples), remarks=(*dataset.remarks, *remarks))


def no_list(data: object, flags: Sequence[str]) -> DataError:
    return DataError(f"{flags[0]} is for a list, and {data} is not one. Give the list itself, or leave {flags[0]} out.")


class _NoSuchFile(DataError):
    """A row names a picture that is not there."""


def _first(column: Column) -> Iterator[str]:
    return islice(filter(None, column.cells), _TRIED_ROWS)


def _box(written: list[str]) -> Box | None:
    box = ordered(parse_box(written, first=0)) if any(written) else None
    if box == (0, 0, 1, 1):
        raise DataError("the box is 0,0,0,0. Where a picture has no object, leave those cells empty.")
    return box


def _may_be_about_all(file: Path) -> bool:
    """By its place and name. A table in a class's folder is that class's own business."""
    folder = file.parent.name
    return bool(not folder or split_named(folder) or is_mask_name(folder) or _OF_LABELS.fullmatch(plain(file.stem)))


def _lists(
    named: Dataset, files: list[Path], paths: list[str], options: ListOptions
) -> tuple[list[PictureList], list[str]]:
    """The tables that give these pictures labels, splits or groups, and what kept others that might from doing so."""
    has_classes = len(named.classes) > 1
    lists, notes = [], []
    for file in files:
        of_labels = bool(_OF_LABELS.fullmatch(plain(file.stem)))
        try:
            listed = PictureList(file, options, named.root, paths)
            columns = listed.columns
            if not listed.names_pictures(listed.paths):
                raise DataError(f'{file} names no picture that is here: its first is "{listed.paths.cells[0]}".')
        except DataError as error:
            if file.stem == "metadata" and isinstance(error, UnreadableTable):  # nobody knows what it overrules
                raise DataError(f"{error} {_FOLDER_NAMES}") from None
            if options.flags or of_labels or not has_classes:
                notes.append(f"{error} It was not used.")
            continue
        has_results = not of_labels and any(_RESULT.fullmatch(column.name) for column in columns.free)
        if _OF_RESULTS.fullmatch(plain(file.stem)) or has_results:
            if not has_classes:
                notes.append(f"{file} seems to hold predictions, and was not used. To use it, give it as the data.")
            continue
        if has_classes and columns.certainty == Certainty.GUESSED:
            doubt = f"{file} may hold the labels: add {flag('label', columns.used['label'][0])} if it does."
            if all(map(_NUMBERED.fullmatch, named.classes)):  # and so perhaps shards
                raise DataError(f"{doubt} {_FOLDER_NAMES}")
            notes += [doubt.replace(str(file), file.name)] * (not of_labels)
            columns.used["label"] = []
        if listed.has_labels or columns.divides or (split_named(file.stem) and not has_classes):
            lists.append(listed)
        if not listed.has_labels and (of_labels or not has_classes) and split_named(file.stem) != "test":
            notes.append(listed.no_labels())
    chosen = [listed for listed in lists if listed.table.path.stem == "metadata" and listed.has_labels]
    folders = {listed.table.path.parent for listed in chosen}
    beside = [one for one in lists if one not in chosen and one.table.path.parent in folders and one.has_labels]
    notes += (f"{listed.table.path} was not used, since a metadata file lies beside it." for listed in beside)
    return [listed for listed in lists if listed not in beside], notes


def _overruled(named: Dataset, lists: list[PictureList]) -> Dataset:
    """Every picture, with what the lists say of it or else with what its folder does."""
    has_classes = len(named.classes) > 1
    rows: _Rows = {}
    remarks = []
    for listed in lists:
        name = listed.table.path.relative_to(named.root)
        missing: list[str] = []
        try:
            _add(rows, listed, listed.samples(missing if has_classes else None))
        except DataError as error:
            raise DataError(f"{error} {_FOLDER_NAMES}" if has_classes else str(error)) from None
        remarks.append(f"Read {name}. {listed.columns.remark()}")
        examples = (Path(path).name if Path(path).is_absolute() else path for path in missing[:1])  # reports are shared
        remarks += (f"Files in {name} that are not there: {len(missing):,}, such as {path}." for path in examples)

    source = next((listed for listed in lists if listed.has_labels), lists[0]).table.path
    classes = {sample.label for samples in rows.values() for sample in samples if sample.label}
    names_count = not classes or not classes.isdisjoint(named.classes)
    omitted = [sample for sample in named.samples if sample.path not in rows]
    if has_classes and not names_count:
        if 2 * sum(bool(sample.label) for sample in omitted) > len(named.samples):
            raise DataError(
                f"{source} labels only {len(rows):,} of {len(named.samples):,} pictures, and not as their folders do. "
                f"To use only those, give it as the data. {_FOLDER_NAMES}"
            )
        remarks.append(f"The labels are the list's, not the folders' {first_few(named.classes, 3)}. {_FOLDER_NAMES}")
    fate = "keep their folders' labels" if names_count and any(sample.label for sample in omitted) else "have no label"
    remarks += (f"Pictures that no list names {fate}: {len(omitted):,}, such as {one.path}." for one in omitted[:1])

    samples: list[Sample] = []
    for picture in named.samples:
        label = picture.label if names_count else None
        for row in rows.pop(picture.path, [Sample(picture.path)]):
            samples.append(
                Sample(row.path, row.label or label, row.split or picture.split, row.group or picture.group, row.box)
            )
    samples += (row for others in rows.values() for row in others)
    return replace(named, samples=tuple(samples), remarks=tuple(remarks), source=source)


def _add(rows: _Rows, listed: PictureList, samples: Iterator[Sample]) -> None:
    """Lists may complete one another, as labels.csv and splits.csv do, but not disagree. That of train.csv is train."""
    own: _Rows = defaultdict(list)
    split = split_named(listed.table.path.stem)
    for sample in samples:
        own[sample.path].append(sample if sample.split or not split else replace(sample, split=split))
    for path, new in own.items():
        if (old := rows.setdefault(path, new)) is new:
            continue
        for field in ("label", "split", "group"):
            one, other = ({getattr(sample, field) for sample in side} - {None} for side in (old, new))
            if one and other and one != other:
                raise DataError(
                    f"{listed.table.path} and another list in the folder disagree on the {field} of {path}. Give one "
                    "of them as the data, or move one out."
                )
        main, extra = (old, new[0]) if old[0].label else (new, old[0])
        rows[path] = [replace(row, split=row.split or extra.split, group=row.group or extra.group) for row in main]
