"""ILSVRC's pictures, classes and boxes, as Kaggle, the official archives and people's own scripts lay them out.

A picture's name is the same in every copy of ILSVRC, so any of Kaggle's tables, the devkit or the XML files that lies
near the pictures will do. Each is read when it is first needed. All count pixels from 0, in the picture as stored.
"""

import os
import re
import tarfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path

from vggzoo.boxes import Box, parse_box, rescaled
from vggzoo.data.decoding import is_picture
from vggzoo.data.files import is_folder, pictures_by_folder, visible_entries
from vggzoo.data.images import ILSVRC, UnreadableImage, are_named_as, stored_form
from vggzoo.data.samples import ILSVRC_VAL, SPLIT_NAMES, SYNSET, Dataset, Sample, Split
from vggzoo.data.table import read_table, read_text
from vggzoo.data.voc import read_annotation
from vggzoo.errors import DataError

_Objects = list[tuple[str, Box]]

_PICTURE = re.compile(r"ILSVRC2012_(val|test)_\d{8}\.\w+")
_ARCHIVE = "ilsvrc2012_img_"
_DEVKIT_FILES = (r"meta(_clsloc)?\.mat", r"ILSVRC201[2-7]_(clsloc_)?validation_ground_truth\.txt")
_LEVELS = 4  # from Kaggle's ILSVRC/Data/CLS-LOC/val up to its tables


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


def _folders(root: Path) -> dict[Split | None, Path]:
    """Where each split's pictures lie. A folder of them that is given by itself is no split."""
    above = (root / below for below in ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC"))
    base = next(filter(Path.is_dir, above), root)
    folders: dict[Split | None, Path] = {}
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
    if "val" not in folders and any(base.glob(f"{ILSVRC_VAL}*.JPEG")) and (folders or any(base.glob("*devkit*"))):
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
        if not is_folder(entry):
            if not entry.name.endswith((".xml", ".tar")) and is_picture(entry.path):
                found = bool(_PICTURE.fullmatch(entry.name))
        elif SYNSET.fullmatch(entry.name):
            found = found or _has_ilsvrc_names(Path(entry.path))
        elif _has_pictures(Path(entry.path)):
            found = False
        if found is False:
            break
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
    truth = _GroundTruth(folder)
    for inside, names in pictures_by_folder(folder, deep=folder != root or not split).items():
        prefix = "".join(f"{name}/" for name in (*folder.relative_to(root).parts, *inside))
        for name in names:
            stem = name.rpartition(".")[0]
            label = inside[0] if inside else truth.synset(stem)
            found = truth.boxes(stem, label, root / (prefix + name)) if boxes and label else []
            objects = [Sample(prefix + name, label, split, box=box) for box in found]
            yield from objects or [Sample(prefix + name, label, split)]


class _GroundTruth:
    """What is known of the pictures in `folder`, by a picture's name without its extension."""

    def __init__(self, folder: Path) -> None:
        folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link's own neighbours count, not its target's)
        self._near = [folder, *folder.parents[:_LEVELS]]
        self._val, self._train = _Annotations(self._near, "val"), _Annotations(self._near, "train")

    def synset(self, stem: str) -> str | None:
        """Of a picture that lies in no synset's folder."""
        if not stem.startswith(ILSVRC_VAL):
            return None
        if not self._val.table and stem in self._devkit:
            return self._devkit[stem]
        return next((name for name, _ in self._val.objects(stem)), None)

    def boxes(self, stem: str, synset: str, picture: Path) -> list[Box]:
        if stem in self._blacklist or not stem.startswith((ILSVRC_VAL, f"{synset}_")):
            return []
        objects = (self._val if stem.startswith(ILSVRC_VAL) else self._train).objects(stem, picture)
        return [_sorted(box) for name, box in objects if name == synset or not SYNSET.fullmatch(name)]

    @cached_property
    def _devkit(self) -> dict[str, str]:
        for devkit in _find(self._near, "ILSVRC201[2-7]_devkit*", "devkit"):
            try:
                files = dict(_devkit_files(devkit))
                chosen = [[files[name] for name in files if re.fullmatch(kind, name)] for kind in _DEVKIT_FILES]
                if all(chosen):
                    return _devkit_synsets(chosen[0][0], chosen[1][0])
            except Exception as error:  # tarfile and SciPy raise a dozen types on damaged data
                raise DataError(f"Cannot read the devkit {devkit} ({error!r}). Download it again.") from error
        return {}

    @cached_property
    def _blacklist(self) -> set[str]:
        """The validation pictures whose boxes ILSVRC found too poor to score."""
        name = "ILSVRC201[2-7]_clsloc_validation_blacklist.txt"
        file = next(_find(self._near, name, f"*devkit*/data/{name}"), None)
        return {ILSVRC_VAL + number.zfill(8) for number in read_text(file).split()} if file else set()


class _Annotations:
    """One split's objects, from Kaggle's table or else from the XML files."""

    def __init__(self, near: list[Path], name: str) -> None:
        self._near, self._name = near, name

    def objects(self, stem: str, picture: Path | None = None) -> _Objects:
        """With `picture`, boxes are in its pixels: an XML file's are in those of the copy that the labeller saw."""
        if stem in self.table:
            return self.table[stem]
        if self.table or stem not in self._xml:
            return []
        size, things = read_annotation(Path(self._xml[stem]), first=0)
        if picture and size:
            with suppress(UnreadableImage):  # whoever reads the picture reports it
                real, _ = stored_form(picture)
                return [(thing.name, rescaled(thing.box, size, real)) for thing in things]
        return [(thing.name, thing.box) for thing in things]

    @cached_property
    def table(self) -> dict[str, _Objects]:
        file = next(_find(self._near, f"LOC_{self._name}_solution.csv"), None)
        return dict(_kaggle_rows(file)) if file else {}

    @cached_property
    def _xml(self) -> dict[str, str]:
        archive = f"ILSVRC2012_bbox_{self._name}*"
        for folder in _find(self._near, f"Annotations/CLS-LOC/{self._name}", archive, self._name):
            walk = os.walk(folder)
            if files := {name[:-4]: f"{at}/{name}" for at, _, names in walk for name in names if name[-4:] == ".xml"}:
                return files
        return {}


def _find(near: list[Path], *patterns: str) -> Iterator[Path]:
    return (found for pattern in patterns for folder in near for found in sorted(folder.glob(pattern)))


def _sorted(box: Box) -> Box:
    """Nobody can be asked to correct a benchmark, so a box that was drawn backwards is turned round."""
    (x0, x1), (y0, y1) = sorted((box[0], box[2] - 1)), sorted((box[1], box[3] - 1))
    return x0, y0, x1 + 1, y1 + 1


def _kaggle_rows(file: Path) -> Iterator[tuple[str, _Objects]]:
    table = read_table(file, lambda headings: len(headings & {"imageid", "predictionstring"}))
    stems, strings = table.find("ImageId"), table.find("PredictionString")
    if not (stems and strings):
        raise table.question(
            f'has no column named "{"PredictionString" if stems else "ImageId"}"', "Download it again."
        )
    for row, stem in enumerate(stems.cells):
        words = strings.cells[row].split()
        try:
            if not words or len(words) % 5 or not all(map(SYNSET.fullmatch, words[::5])):
                raise DataError("its PredictionString must be a synset and four numbers for each object.")
            objects = [(words[at], parse_box(words[at + 1 : at + 5], first=0)) for at in range(0, len(words), 5)]
        except DataError as error:
            raise table.error(row, error) from None
        yield stem, objects


def _devkit_files(devkit: Path) -> Iterator[tuple[str, bytes]]:
    """The name and content of the files that matter, in a devkit that is unpacked or not."""
    wanted = re.compile("|".join(_DEVKIT_FILES)).fullmatch
    if devkit.is_dir():
        yield from ((file.name, file.read_bytes()) for file in devkit.glob("**/data/*") if wanted(file.name))
    elif devkit.name.endswith((".tar.gz", ".tgz", ".tar")):
        with tarfile.open(devkit) as archive:
            for member in archive:
                if wanted(name := member.name.rpartition("/")[2]) and (file := archive.extractfile(member)):
                    yield name, file.read()


def _devkit_synsets(meta: bytes, numbers: bytes) -> dict[str, str]:
    """The devkit numbers the classes in an order of its own, which is not that of any net's outputs."""
    from scipy.io import loadmat

    synsets = {int(row[0]): str(row["WNID"]) for row in loadmat(BytesIO(meta), squeeze_me=True)["synsets"]}
    return {f"{ILSVRC_VAL}{line:08}": synsets[int(number)] for line, number in enumerate(numbers.split(), start=1)}
