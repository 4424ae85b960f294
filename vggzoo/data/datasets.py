"""From the DATA that a user names to a data set."""

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from vggzoo.boxes import NoBoxes
from vggzoo.data.columns import NO_OPTIONS, ListOptions, is_none
from vggzoo.data.files import paths_of, pictures_by_folder
from vggzoo.data.ilsvrc import read_ilsvrc
from vggzoo.data.lists import PictureList, no_list, read_folder, read_list
from vggzoo.data.samples import SPLIT_NAMES, Dataset, Split
from vggzoo.data.samples import Sample as Sample  # users import it from here
from vggzoo.data.table import is_table
from vggzoo.data.voc import read_voc
from vggzoo.errors import DataError, SettingError


class NoLabels(DataError):
    """The split that was to be scored has no labelled pictures."""


def open_dataset(
    path: str | os.PathLike[str],
    *,
    splits: Collection[Split | None] | None = None,
    boxes: bool = False,
    options: ListOptions = NO_OPTIONS,
) -> Dataset:
    """List the pictures of a data set, with their labels, splits, groups and boxes.

    Args:
        path: Class folders with or without split folders above them, a flat folder, a CSV list, or ILSVRC.
        splits: Those to keep, of "train", "val", "test" and None for no split. ILSVRC's others are not even listed.
        boxes: Whether to give a row for each object, from a list, from ILSVRC or from VOC's XML. `NoBoxes` is raised
            if there are none.
        options: A `ListOptions`, which settles what a list, given or found in the folder, leaves unclear.

    Returns:
        A `Dataset`, with sorted `classes` and with `samples`, each a `path`, `label`, `split`, `group` and `box`.

    Example:
        >>> pets = open_dataset("pets")
        >>> files = [pets.file(sample) for sample in pets.samples if sample.label == "cat"]
    """
    path = existing(path)
    dataset: Dataset | None
    if path.is_dir() and options.list_flags:
        dataset = read_folder(path, options)
    elif path.is_dir():
        dataset = read_ilsvrc(path, splits, boxes) or (read_voc(path) if boxes else read_folder(path, options))
    elif path.match("LOC_*_solution.csv"):
        raise DataError(f"{path} is one of Kaggle's tables for ILSVRC. Give the folder that it lies in.")
    elif is_list(path):
        dataset = read_list(path, options)
    elif boxes:
        dataset = None
    else:
        raise DataError(
            f"{path} is neither a folder nor a .csv list. Give the pictures' folder, or save a list as CSV."
        )
    if not dataset or (boxes and not any(sample.box for sample in dataset.samples)):
        raise NoBoxes(
            f"There are no boxes in {path}. Give a CSV list with the columns xmin, ymin, xmax and ymax, "
            "pictures with VOC's XML files, or ILSVRC with its XML files or Kaggle's tables."
        )
    dataset = dataset if splits is None else dataset.subset(*splits)
    if not is_none(options.label_column):
        dataset.require_one_spelling()
    return dataset


def find_images(paths: Iterable[str | os.PathLike[str]], options: ListOptions = NO_OPTIONS) -> list[Path]:
    """The pictures in files, folders of any shape and CSV lists: each once, in the order of `paths`.

    Of a list only the paths are read.
    """
    given = list(map(existing, paths))
    if options.flags and given and not any(map(is_list, given)):
        raise no_list(given[0], options.flags)
    found: list[Path] = []
    for path in given:
        if path.is_dir():
            found += (path / picture for picture in paths_of(pictures_by_folder(path)))
        elif is_list(path):
            found += PictureList(path, options).files()
        else:
            found.append(path)
    return list(dict.fromkeys(found))


def is_list(path: Path) -> bool:
    return is_table(path.name) and path.is_file()


def pictures_to_score(
    data: Path, split: str | None = None, boxes: bool = False, options: ListOptions = NO_OPTIONS
) -> Dataset:
    """The labelled rows of `split` or else of test, of val or of no split, with remarks on what is left out."""
    if split and split not in SPLIT_NAMES:
        raise SettingError(f'The split must be train, val or test, not "{split}".')
    wanted: list[Split | None] = [SPLIT_NAMES[split]] if split else ["test", "val", None]
    dataset = open_dataset(data, splits=wanted, boxes=boxes, options=options)
    for name in wanted:
        rows = dataset.subset(name).samples
        if kept := tuple(row for row in rows if row.label is not None and (row.box or not boxes)):
            lacking = len({row.path for row in rows} - {row.path for row in kept})
            wanting = f"Pictures left out for want of a {'labelled box' if boxes else 'label'}: {lacking:,}."
            remarks = [*dataset.remarks, *[wanting] * bool(lacking)]
            if name == "train" or not (name or dataset.subset(name).is_benchmark):
                remarks.append("These are not from a val or test split. A model that was trained on them is flattered.")
            scored = replace(dataset, samples=kept, remarks=tuple(remarks))
            if name in ("val", "test") and not scored.is_benchmark:  # ILSVRC's split stays the paper's
                return replace(scored, train=open_dataset(data, splits=["train"], boxes=boxes, options=options).samples)
            return scored
    fix = (
        "ILSVRC's labels come from Kaggle's LOC_val_solution.csv or the devkit: put one beside the pictures."
        if dataset.as_stored and dataset.samples
        else "Give a folder for each class or a CSV list with labels, or choose other pictures with --split."
    )
    raise NoLabels(f"{data} has no labelled pictures {f'in {split}' if split else 'outside train'}. {fix}")


def existing(path: str | os.PathLike[str]) -> Path:
    try:
        os.stat(path)  # noqa: PTH116 (Path("") would be the current folder)
    except OSError as error:
        raise DataError(f'Cannot open "{path}": {str(error.strerror).lower()}. Check the path.') from error
    return Path(path)
