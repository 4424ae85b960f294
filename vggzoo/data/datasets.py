"""From the DATA that a user names to a data set."""

import os
from collections.abc import Iterable
from pathlib import Path

from vggzoo.data.folders import read_folder
from vggzoo.data.lists import read_list
from vggzoo.data.samples import Box, Dataset, Sample, Split
from vggzoo.data.walk import pictures_by_folder
from vggzoo.errors import DataError

__all__ = ["Box", "Dataset", "Sample", "Split", "find_images", "open_dataset"]

_LIST_SUFFIXES = (".csv", ".tsv")


def open_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Class folders with or without split folders above them, a flat folder, or a CSV list."""
    path = _existing(path)
    if path.is_dir():
        return read_folder(path)
    if _is_list(path):
        return read_list(path)
    raise DataError(f"{path} is neither a folder nor a .csv list. Give the pictures' folder, or save a list as CSV.")


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The pictures in files, folders of any shape and CSV lists: each once, in the order of `paths`."""
    found: list[Path] = []
    for path in map(_existing, paths):
        if path.is_dir():
            found += (path.joinpath(*at, name) for at, names in pictures_by_folder(path).items() for name in names)
        elif _is_list(path):
            listed = read_list(path)
            found += map(listed.file, listed.samples)
        else:
            found.append(path)
    return list(dict.fromkeys(found))


def _existing(path: str | os.PathLike[str]) -> Path:
    try:
        os.stat(path)  # noqa: PTH116 (Path("") would be the current folder)
    except OSError as error:
        raise DataError(f'Cannot open "{path}": {str(error.strerror).lower()}. Check the path.') from error
    return Path(path)


def _is_list(path: Path) -> bool:
    return path.suffix.lower() in _LIST_SUFFIXES and path.is_file()
