"""A folder as DATA: what the names of its folders say, and what the lists that lie in it say, which outranks that."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vggzoo.data.columns import Certainty, ListOptions, is_none
from vggzoo.data.folders import by_folder_names, split_named
from vggzoo.data.ilsvrc import are_ilsvrc
from vggzoo.data.lists import PictureList, read_list
from vggzoo.data.roles import is_mask_name, without_masks
from vggzoo.data.samples import Dataset, Sample, first_few
from vggzoo.data.table import UnreadableTable, plain
from vggzoo.data.walk import contents, paths_of, require_pictures
from vggzoo.errors import DataError

_OF_LABELS = re.compile(r".*(metadata|labels?|classes|annotations?|truth)")
_OF_RESULTS = re.compile(r".*(pred(s|ict.*)?$|result|submission|output|score|error|mistake|misclassif).*")
_RESULT = re.compile(
    r"(y|top\d?)?(pred|preds|predict.*|pred(label|class)|prob|probability|confidence|score|margin)s?\d?"
)
_FOLDER_NAMES = "To take the folders' names as the classes, add --label-column none."

Rows = dict[str, list[Sample]]
"""The samples of each picture."""


def read_folder(root: Path, options: ListOptions) -> Dataset:
    every, files = contents(root)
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
    if objection and not any(listed.columns.used["label"] for listed in lists):
        raise objection
    if flags and not lists:
        raise DataError(notes[0]) if notes else no_list(root, flags)
    dataset = _overruled(named, lists) if lists else named

    kept = {sample.path for sample in dataset.samples}
    masks = [path for path in paths_of(every) if path not in kept]
    remarks = [f"Masks and annotations left out: {len(masks):,}, such as {path}." for path in masks[:1]]
    if len(dataset.classes) > 1:
        remarks += notes
    elif notes:
        dataset = replace(dataset, no_labels=f"{root} has no class folders. {notes[0]}")
    return replace(dataset, as_stored=are_ilsvrc(dataset.samples), remarks=(*dataset.remarks, *remarks))


def no_list(data: object, flags: Sequence[str]) -> DataError:
    return DataError(f"{flags[0]} is for a list, and {data} is not one. Give the list itself, or leave {flags[0]} out.")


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
        needed = Certainty.GUESSED if not has_classes else Certainty.LIKELY if of_labels else Certainty.PLAIN
        if columns.certainty < needed:
            columns.used["label"] = []
        if columns.used["label"] or columns.divides or (split_named(file.stem) and not has_classes):
            lists.append(listed)
        if not columns.used["label"] and (of_labels or not has_classes) and split_named(file.stem) != "test":
            notes.append(listed.no_labels())
    chosen = [listed for listed in lists if listed.table.path.stem == "metadata" and listed.columns.used["label"]]
    folders = {listed.table.path.parent for listed in chosen}
    beside = [
        one for one in lists if one not in chosen and one.table.path.parent in folders and one.columns.used["label"]
    ]
    notes += (f"{listed.table.path} was not used, since a metadata file lies beside it." for listed in beside)
    return [listed for listed in lists if listed not in beside], notes


def _overruled(named: Dataset, lists: list[PictureList]) -> Dataset:
    """Every picture, with what the lists say of it or else with what its folder does."""
    has_classes = len(named.classes) > 1
    rows: Rows = {}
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

    source = next((listed for listed in lists if listed.columns.used["label"]), lists[0]).table.path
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
            samples.append(Sample(row.path, row.label or label, row.split or picture.split, row.group, row.box))
    samples += (row for others in rows.values() for row in others)
    return replace(named, samples=tuple(samples), remarks=tuple(remarks), source=source)


def _add(rows: Rows, listed: PictureList, samples: Iterator[Sample]) -> None:
    """Lists may complete one another, as labels.csv and splits.csv do, but not disagree. That of train.csv is train."""
    own: Rows = defaultdict(list)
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
