"""A data set from a CSV list: a row a picture or, with boxes, a row an object."""

import os
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from vggzoo.data.boxes import CORNERS, ordered, parse_box, within
from vggzoo.data.images import UnreadableImage, upright_size
from vggzoo.data.samples import SPLIT_NAMES, Box, Dataset, Sample, Split, are_synsets, composed
from vggzoo.data.table import read_rows
from vggzoo.errors import DataError

# Each column under its own name and then, in order of preference, the others that people give it.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "category", "labels"),
    "split": ("split", "subset", "set"),
    "group": ("group",),
    **{corner: (corner,) for corner in CORNERS},
}


def read_list(path: Path) -> Dataset:
    root = path.parent
    samples = []
    first_in_split: dict[str, tuple[int, Split]] = {}
    size_of = lru_cache(maxsize=None)(upright_size)
    for number, row in read_rows(path, _COLUMNS):
        try:
            sample = Sample(
                _locate(root, row["path"]),
                composed(row.get("label", "")) or None,
                _split(row.get("split", "")),
                composed(row.get("group", "")) or None,
                _box(row),
            )
            if sample.box:
                with suppress(UnreadableImage):  # whoever reads the picture reports it
                    sample = replace(sample, box=within(sample.box, size_of(root / sample.path)))
            if sample.split:
                earlier, split = first_in_split.setdefault(sample.path, (number, sample.split))
                if split != sample.split:
                    raise DataError(f"{sample.path} is in {sample.split}, but in {split} in row {earlier}. Choose one.")
        except DataError as error:
            raise DataError(f"{path}, row {number}: {error}") from None
        samples.append(sample)
    if not samples:
        raise DataError(f"{path} lists no pictures. Add a row for each below the header.")
    as_stored = are_synsets(samples) and not any(sample.box for sample in samples)  # a list's boxes are upright
    return Dataset(root, tuple(samples), as_stored, source=path)


def _locate(root: Path, written: str) -> str:
    """The path as it is spelt on disk."""
    if not written:
        raise DataError("the path is empty. Fill it in, or remove the row.")
    slashed = written.replace("\\", "/")
    for spelling in (slashed, composed(slashed), unicodedata.normalize("NFD", slashed), written):
        if os.path.isfile(os.path.join(root, spelling)):  # noqa: PTH113, PTH118
            path = Path(spelling)
            if path.is_absolute() and path.is_relative_to(root.absolute()):
                path = path.relative_to(root.absolute())
            return path.as_posix()
    raise DataError(f"there is no file {root / slashed}. Paths are read from the list's own folder.")


def _split(written: str) -> Split | None:
    if written and written.casefold() not in SPLIT_NAMES:
        raise DataError(f'the split must be train, val or test, not "{written}".')
    return SPLIT_NAMES.get(written.casefold())


def _box(row: dict[str, str]) -> Box | None:
    written = [row.get(corner, "") for corner in CORNERS]
    box = ordered(parse_box(written, first=0)) if any(written) else None
    if box == (0, 0, 1, 1):
        raise DataError("the box is 0,0,0,0. Where a picture has no object, leave those cells empty.")
    return box
