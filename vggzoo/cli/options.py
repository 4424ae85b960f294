"""The flags that several commands share."""

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from vggzoo.errors import SettingError

if TYPE_CHECKING:
    from vggzoo.data.datasets import ListOptions

Device = Annotated[str, Option(help="cpu, cuda, cuda:1 or mps; auto takes the best present.")]
Precision = Annotated[str, Option(metavar="auto|fp32|bf16", help="auto is bf16 where the device has it.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides every random choice.")]
Models = Annotated[
    list[str] | None,
    Option(help="A timm name, hf-hub:owner/repo or a model's folder. May be repeated.  [default: vgg_d_repro]"),
]
Out = Annotated[Path | None, Option(help="The run's folder.  [default: one under runs/, the same for the same job]")]
Scales = Annotated[str | None, Option(metavar="Q,Q,...", help="The short sides to resize to, such as 256,384.")]
Strict = Annotated[bool, Option("--strict", help="Stop at a picture that cannot be read, rather than skip it.")]
Views = Annotated[str | None, Option(help="single-crop, dense, multi-crop or dense+multi-crop.  [default: dense]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results that --out holds for other DATA.")]
PixelRange = Annotated[
    str | None,
    Option(metavar="BLACK,WHITE", help="For pictures of more than 8 bits, such as 0,4095.  [default: found from them]"),
]
ImagesFolder = Annotated[Path | None, Option("--images", help="The folder that a list's paths start from.")]
PathColumn = Annotated[str | None, Option(metavar="NAME", help="A list's column of paths.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME|none", help="A list's column of labels.")]
SplitColumn = Annotated[str | None, Option(metavar="NAME|none", help="A list's column that says train, val or test.")]
GroupColumn = Annotated[str | None, Option(metavar="NAME|none", help="A list's column of groups that no split parts.")]

_ABSOLUTE = re.compile(r"(.*?=|local-dir:)?((?:/|[A-Za-z]:[/\\]).*)", re.DOTALL)  # as an argument, or an option's value


def parse_scales(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    scales = text.replace(",", " ").split()
    if not scales or not all(scale.isdecimal() for scale in scales):
        raise SettingError(f'--scales takes short sides in whole pixels, such as 256,384, not "{text}".')
    return tuple(dict.fromkeys(map(int, scales)))


def parse_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        black, white = map(float, text.replace(",", " ").split())
    except ValueError:
        raise SettingError(
            f'--pixel-range takes the values of black and white, such as 0,4095, not "{text}".'
        ) from None
    return black, white


def list_options(context: Context) -> "ListOptions":
    """From those of `images_folder`, `path_column` and the rest that the running command has."""
    from vggzoo.data.datasets import ListOptions

    given: dict[str, Any] = context.params
    columns = {name: value for name, value in given.items() if name.endswith("_column")}
    return ListOptions(given["images_folder"], **columns)


def reading_flags(context: Context) -> list[object]:
    """Those given of the flags that change what is read from DATA."""
    names = "pixel_range", "images_folder", "path_column", "label_column", "split_column", "group_column"
    return [(name, str(context.params[name])) for name in names if context.params[name] is not None]


def command_line(context: Context) -> str:
    """The command that is running, quoted for a shell, without the folders above an absolute path."""

    def shareable(argument: str) -> str:
        if not (found := _ABSOLUTE.fullmatch(argument)):
            return argument
        path = Path(found[2])
        return f"{found[1] or ''}{os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path.name}"

    return shlex.join(["vggzoo", *map(shareable, context.obj)])
