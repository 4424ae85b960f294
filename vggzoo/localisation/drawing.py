"""A picture with boxes drawn on it."""

from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from vggzoo.data.datasets import Box
from vggzoo.data.images import Source
from vggzoo.data.reading import AS_SEEN, Reading
from vggzoo.localisation.boxes import in_pixels

ANSWER, TRUE = (217, 72, 15), (47, 111, 222)
_LONGEST_SIDE = 4096
_LONGEST_CAPTION = 40


class Mark(NamedTuple):
    box: Box
    colour: tuple[int, int, int]
    caption: str = ""


def drawn(source: Source, marks: Iterable[Mark], reading: Reading = AS_SEEN) -> Image.Image:
    """A box's line lies on its outermost pixels and inside them. Later marks cover earlier ones."""
    image = reading.image(source)
    size = image.size
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    factors = [new / old for new, old in zip(image.size, size, strict=True)] * 2
    line = max(1, round(max(image.size) / 160))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(10, 6 * line))
    for box, colour, caption in marks:
        corners = in_pixels(edge * factor for edge, factor in zip(box, factors, strict=True))
        pen.rectangle(corners, outline=colour, width=line)
        if text := " ".join(caption.split())[-_LONGEST_CAPTION:]:
            _, _, width, height = pen.textbbox((line, line), text, font)
            x, y = max(0, min(corners[0], image.width - width - line)), min(corners[1], image.height - height - line)
            pen.rectangle((x, y, x + width + line, y + height + line), fill=colour)
            pen.text((x + line, y + line), text, "white", font)
    return image
