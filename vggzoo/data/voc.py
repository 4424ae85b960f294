"""Boxes in VOC's XML, which ILSVRC and labelling tools took over: in the benchmark's layout, or beside each picture."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from vggzoo.boxes import CORNERS, Box, ordered, parse_box, rescaled, within
from vggzoo.data.files import paths_of, pictures_by_folder
from vggzoo.data.folders import by_folder_names, without_masks
from vggzoo.data.header import UPRIGHT
from vggzoo.data.images import UnreadableImage, stored_form
from vggzoo.data.samples import SPLIT_NAMES, Dataset, Sample, Split, composed
from vggzoo.data.table import read_text
from vggzoo.errors import DataError

_LISTS: dict[str, Split] = {"trainval": "train", **SPLIT_NAMES}  # the later wins


class Thing(NamedTuple):
    name: str
    box: Box
    difficult: bool


class Annotation(NamedTuple):
    size: tuple[int, int] | None
    """Of the picture that the boxes were drawn on, where the file says."""
    things: list[Thing]


def read_voc(path: Path) -> Dataset | None:
    """A row for each object, or None if there is no XML file."""
    roots = [
        found.parent for pattern in ("", "VOC*/", "VOCdevkit/VOC*/") for found in path.glob(f"{pattern}JPEGImages")
    ]
    if len(roots := [root for root in roots if (root / "Annotations").is_dir()]) > 1:
        raise DataError(f"{path} holds several VOC data sets. Give one of them, such as {min(roots)}.")
    root = roots[0] if roots else path
    if not any(root.rglob("[!.]*.xml")):
        return None
    pictures = _listed(root) if roots else by_folder_names(root, without_masks(root, pictures_by_folder(root))).samples
    owners: dict[Path, str] = {}
    rows = (row for sample in pictures for row in _objects(root, sample, owners) or [replace(sample, label=None)])
    return Dataset(root, tuple(rows))


def read_annotation(file: Path, first: int) -> Annotation:
    """`first` is the number that the source gives to a picture's first pixel."""
    try:
        root = ElementTree.parse(file).getroot()
        width, height = (round(float(_text(root, f"size/{side}") or 0)) for side in ("width", "height"))
        things = [_thing(element, first) for element in root.findall("object")]
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    except (OSError, ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise DataError(f"Cannot read {file}: {error}. Correct the file, or move it out.") from error
    return Annotation((width, height) if min(width, height) > 0 else None, things)


def _listed(root: Path) -> Iterator[Sample]:
    lists = {root / "ImageSets" / "Main" / f"{name}.txt": split for name, split in _LISTS.items()}
    lines = {file: read_text(file).splitlines() for file in lists if file.is_file()}
    splits = {composed(stem.strip()): lists[file] for file in lines for stem in lines[file] if stem.strip()}
    for path in paths_of(pictures_by_folder(root / "JPEGImages")):
        # VOC-2012 also holds the pictures of its other tasks, in which only some objects are marked.
        if (split := splits.get(composed(Path(path).stem))) or not splits:
            yield Sample(f"JPEGImages/{path}", split=split)


def _objects(root: Path, sample: Sample, owners: dict[Path, str]) -> list[Sample]:
    """VOC counts pixels from 1, and leaves the objects that it marks as difficult out of every score."""
    picture, below = root / sample.path, Path(*Path(sample.path).parts[1:] or [sample.path])
    beside = [picture.parent.parent / "annotations" / picture.name] if picture.parent != root else []
    places = (picture, *beside, *(root / folder / below for folder in ("Annotations", "annotations")))
    file = next((file for place in places if (file := place.with_suffix(".xml")).is_file()), None)
    if not file:
        return []
    if (owner := owners.setdefault(file, sample.path)) != sample.path:
        raise DataError(
            f"{file} could be about {owner} or {sample.path}. Rename one, or put each file beside its picture."
        )
    size, things = read_annotation(file, first=1)
    try:
        if not all(thing.name for thing in things):
            raise DataError("an object has no <name>. Give its class.")
        return [
            replace(sample, label=thing.name, box=_upright(ordered(thing.box), size, picture))
            for thing in things
            if not thing.difficult
        ]
    except DataError as error:
        raise DataError(f"{file}: {error}") from None


def _upright(box: Box, drawn_on: tuple[int, int] | None, picture: Path) -> Box:
    """Some tools apply a photo's EXIF rotation before they show it, and some do not. The XML's size tells which."""
    try:
        stored, turn = stored_form(picture)
    except UnreadableImage:  # whoever reads the picture reports it
        return box
    upright = turn.size(stored)
    if turn != UPRIGHT and (upright == stored or not drawn_on):
        raise DataError(
            f"{picture.name} has an EXIF rotation, and nothing shows whether its boxes were drawn before or after it. "
            "Save the picture without the rotation, as it was labelled, or give the boxes in a CSV list."
        )
    drawn_on = drawn_on or upright
    if _same_shape(drawn_on, upright):
        return within(rescaled(box, drawn_on, upright), upright)
    if _same_shape(drawn_on, stored):
        return within(turn.box(rescaled(box, drawn_on, stored), stored), upright)
    raise DataError(
        f"it is about a picture of {drawn_on[0]}×{drawn_on[1]}, and {picture.name} is {upright[0]}×{upright[1]}. "
        "Use the picture that was labelled, or correct <size>."
    )


def _same_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether one could be the other resized, with its sides rounded."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)


def _thing(element: ElementTree.Element, first: int) -> Thing:
    box = parse_box([_text(element, f"bndbox/{corner}") for corner in CORNERS], first)
    return Thing(composed(_text(element, "name")), box, _text(element, "difficult").lower() in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()
