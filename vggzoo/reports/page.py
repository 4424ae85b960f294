"""Renders a template to one page that needs no network. Every value is escaped, and pictures are data URLs."""

from base64 import b64encode
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from vggzoo.data.images import UnreadableImage, read_scaled
from vggzoo.files import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("vggzoo.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

_THUMBNAIL = 144
_MOST_CELLS = 1024
_RIGHT, _WRONG = (47, 111, 222), (217, 72, 15)


def write_page(path: Path, template: str, **values: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(values))


def thumbnail(file: Path, short_side: int = _THUMBNAIL) -> str:
    """Empty for a picture that has gone since it was described."""
    try:
        image = Image.fromarray(read_scaled(file, [short_side], draft=True)[0])
    except UnreadableImage:
        return ""
    image.thumbnail((2 * short_side, 2 * short_side))
    return data_url(image, "jpeg")


def heat_map(shares: Mapping[tuple[int, int], float], classes: int) -> str:
    """A confusion matrix, a pixel a cell. Small shares are brightened, since most mistakes are rare."""
    side = min(classes, _MOST_CELLS)
    image = Image.new("RGBA", (side, side))
    for (true, said), share in sorted(shares.items(), key=lambda cell: cell[1]):
        colour = (*(_RIGHT if true == said else _WRONG), round(255 * share**0.4))
        image.putpixel((said * side // classes, true * side // classes), colour)
    return data_url(image, "png")


def data_url(image: Image.Image, kind: str) -> str:
    image.save(buffer := BytesIO(), kind)
    return f"data:image/{kind};base64,{b64encode(buffer.getvalue()).decode()}"
