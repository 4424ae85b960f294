"""Renders a template to one page that needs no network. Every value is escaped."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from vggzoo.files import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("vggzoo.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(values))
