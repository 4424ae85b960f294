"""ILSVRC's pictures, as Kaggle, the official archives and people's own scripts lay them out."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from vggzoo.data.formats import is_picture
from vggzoo.data.ilsvrc_truth import Truth
from vggzoo.data.reading import ILSVRC, are_named_as
from vggzoo.data.samples import SPLIT_NAMES, SYNSET, Dataset, Sample, Split
from vggzoo.data.walk import is_folder, pictures_by_folder, visible_entries
from vggzoo.errors import DataError

_PICTURE = re.compile(r"ILSVRC2012_(val|test)_\d{8}\.\w+")
_ARCHIVE = "ilsvrc2012_img_"

Folders = dict[Split | None, Path]


def read_ilsvrc(root: Path, splits: Collection[Split | None] | None, boxes: bool) -> Dataset | None:
    """None for any other folder. Only `splits` are listed, and boxes are looked up only if they are wanted."""
    if not (folders := _folders(root)):
        return None
    samples: list[Sample] = []
    for split, folder in folders.items():
        if splits is None or split in splits:
            samples += _samples(root, folder, split, boxes)
    # ILSVRC's boxes are in the stored pixels. A user's photos among its files are to be read upright.
    return Dataset(root, tuple(samples), as_stored=are_ilsvrc(samples) or any(sample.box for sample in samples))


def are_ilsvrc(samples: Sequence[Sample]) -> bool:
    """Whether these are ILSVRC's own files, by their names, and without boxes that a user drew on them upright."""
    return are_named_as(ILSVRC, (sample.path for sample in samples)) and not any(sample.box for sample in samples)


def _folders(root: Path) -> Folders:
    """Where each split's pictures lie. A folder of them that is given by itself is no split."""
    above = (root / below for below in ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC"))
    base = next(filter(Path.is_dir, above), root)
    folders: Folders = {}
    for entry in filter(is_folder, visible_entries(base)):
        if split := SPLIT_NAMES.get(entry.name.casefold().removeprefix(_ARCHIVE)):
            if (ours := _holds_ilsvrc(base / entry.name)) is False:
                return {}
            if ours and folders.setdefault(split, base / entry.name).name != entry.name:
                raise DataError(f"{folders[split]} and {base / entry.name} are both the {split} split. Move one out.")
        elif not SYNSET.fullmatch(entry.name) and any((base / entry.name).glob("n[0-9]*/*.[Jj][Pp]*[Gg]")):
            return {}  # more synsets under another name: the rules for any folder apply
    if not folders and _holds_ilsvrc(base) and not any(base.glob("n*/[Tt]rain*/")):
        return {None: base}
    if "val" not in folders and any(base.glob("ILSVRC2012_val_*.JPEG")) and (folders or any(base.glob("*devkit*"))):
        folders["val"] = base  # the archive has no folder of its own
    if not folders and (packed := sorted(base.glob("ILSVRC2012_img_*.tar"))):
        raise DataError(f"{packed[-1]} is still packed. Unpack it into a folder named {packed[-1].stem} beside it.")
    return folders


def _holds_ilsvrc(folder: Path) -> bool | None:
    """Whether it holds only ILSVRC's numbered pictures, or only synsets' folders of which the first has its files.

    None if it holds no pictures.
    """
    found = None
    for entry in visible_entries(folder):
        if is_folder(entry) and not SYNSET.fullmatch(entry.name) and not _has_pictures(Path(entry.path)):
            continue
        if is_folder(entry) or (not entry.name.endswith((".xml", ".tar")) and is_picture(entry.path)):
            if not (SYNSET if is_folder(entry) else _PICTURE).fullmatch(entry.name):
                return False
            found = found or not is_folder(entry) or _has_ilsvrc_names(Path(entry.path))
            if found is False:
                return False
    return found


def _has_ilsvrc_names(synset: Path) -> bool | None:
    """A user's own photos may lie under synsets' names too. None if there are no pictures."""
    names = (entry.name for entry in visible_entries(synset) if not entry.name.endswith(".xml"))
    if any(map(ILSVRC.fullmatch, names)):
        return True
    return False if _has_pictures(synset) else None


def _has_pictures(folder: Path) -> bool:
    try:
        return bool(pictures_by_folder(folder))
    except DataError:
        return False


def _samples(root: Path, folder: Path, split: Split | None, boxes: bool) -> Iterator[Sample]:
    truth = Truth(folder)
    for inside, names in pictures_by_folder(folder, deep=folder != root or not split).items():
        prefix = "".join(f"{name}/" for name in (*folder.relative_to(root).parts, *inside))
        for name in names:
            stem = name.rpartition(".")[0]
            label = inside[0] if inside else truth.synset(stem)
            found = truth.boxes(stem, label, root / (prefix + name)) if boxes and label else []
            objects = [Sample(prefix + name, label, split, box=box) for box in found]
            yield from objects or [Sample(prefix + name, label, split)]
