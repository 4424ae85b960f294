"""The XML file of one picture's objects, which VOC defined and ILSVRC and many labelling tools took over."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from vggzoo.data.boxes import CORNERS, parse_box
from vggzoo.data.samples import Box, composed
from vggzoo.errors import DataError


class Thing(NamedTuple):
    name: str
    box: Box
    difficult: bool


class Annotation(NamedTuple):
    size: tuple[int, int] | None
    """Of the picture that the boxes were drawn on, where the file says."""
    things: list[Thing]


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


def _thing(element: ElementTree.Element, first: int) -> Thing:
    box = parse_box([_text(element, f"bndbox/{corner}") for corner in CORNERS], first)
    return Thing(composed(_text(element, "name")), box, _text(element, "difficult").lower() in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()
