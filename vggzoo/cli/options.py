"""The flags that several commands share."""

import os
import re
import shlex
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Context, Option

from vggzoo.errors import SettingError

Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides every random choice.")]
Models = Annotated[
    list[str] | None,
    Option(help="A timm name, hf-hub:owner/repo or a model's folder. May be repeated.  [default: vgg_d_repro]"),
]
Out = Annotated[Path | None, Option(help="The run's folder.  [default: one under runs/, the same for the same job]")]
Scales = Annotated[str | None, Option(metavar="Q,Q,...", help="The short sides to resize to, such as 256,384.")]
Views = Annotated[str | None, Option(help="single-crop, dense, multi-crop or dense+multi-crop.  [default: dense]")]
SplitName = Annotated[
    str | None, Option(metavar="train|val|test", help="The pictures to score.  [default: test if labelled, else val]")
]

_READING = "pixel_range", "images_folder", "path_column", "label_column", "split_column", "group_column"
_ABSOLUTE = re.compile(r"(.*?=|local-dir:)?((?:/|[A-Za-z]:[/\\]).*)", re.DOTALL)  # as an argument, or an option's value


def _column(meaning: str, metavar: str = "NAME|none") -> Any:
    return Option(metavar=metavar, help=f"A list's column {meaning}.")


@dataclass(frozen=True)
class Flags:
    """Those of every command that reads pictures."""

    context: Context
    strict: Annotated[bool, Option("--strict", help="Stop at an unreadable picture, rather than skip it.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the results in --out for other DATA.")] = False
    images_folder: Annotated[Path | None, Option("--images", help="The folder that a list's paths start from.")] = None
    path_column: Annotated[str | None, _column("of paths", "NAME")] = None
    label_column: Annotated[str | None, _column("of labels")] = None
    split_column: Annotated[str | None, _column("that says train, val or test")] = None
    group_column: Annotated[str | None, _column("of groups that no split parts")] = None
    pixel_range: Annotated[
        str | None,
        Option(metavar="BLACK,WHITE", help="For more than 8 bits, such as 0,4095.  [default: found from the pictures]"),
    ] = None
    device: Annotated[str, Option(help="cpu, cuda, cuda:1 or mps; auto takes the best present.")] = "auto"
    precision: Annotated[str, Option(metavar="auto|fp32|bf16|int16", help="auto is the quickest.")] = "auto"

    @property
    def list_options(self) -> Any:
        from vggzoo.data.columns import ListOptions

        return ListOptions(
            self.images_folder, self.path_column, self.label_column, self.split_column, self.group_column
        )

    @property
    def black_and_white(self) -> tuple[float, float] | None:
        if self.pixel_range is None:
            return None
        try:
            black, white = map(float, self.pixel_range.replace(",", " ").split())
        except ValueError:
            fault = f'--pixel-range takes the values of black and white, such as 0,4095, not "{self.pixel_range}".'
            raise SettingError(fault) from None
        return black, white

    @property
    def reading(self) -> list[object]:
        """Those given that change what is read from DATA."""
        return [(name, str(value)) for name in _READING if (value := getattr(self, name)) is not None]

    def for_job(self) -> dict[str, Any]:
        """The keyword fields of `Job`."""
        same = {name: getattr(self, name) for name in ("strict", "overwrite", "device", "precision")}
        command = shlex.join(["vggzoo", *map(_shareable, self.context.obj)])
        return same | {"command": command, "pixel_range": self.black_and_white, "options": self.list_options}


def with_flags(*but: str, **helps: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the shared flags, but for those named, as its parameter `flags`. Typer cannot share any.

    `helps` take the place of the help of the flags that they name.
    """

    def reworded(flag: Parameter) -> Parameter:
        if flag.name not in helps:
            return flag
        kind, option = map(copy, get_args(flag.annotation))
        option.help = helps[flag.name]
        return flag.replace(annotation=Annotated[kind, option])

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        _, *own = signature(command).parameters.values()
        shared = [reworded(flag) for flag in signature(Flags).parameters.values() if flag.name not in but]

        @wraps(command, assigned=("__name__", "__doc__"))
        def run(**given: Any) -> None:
            command(Flags(**{flag.name: given.pop(flag.name) for flag in shared}), **given)

        vars(run)["__signature__"] = Signature([one.replace(kind=Parameter.KEYWORD_ONLY) for one in (*own, *shared)])
        return run

    return decorate


def parse_scales(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    scales = text.replace(",", " ").split()
    if not scales or not all(scale.isdecimal() for scale in scales):
        raise SettingError(f'--scales takes short sides in whole pixels, such as 256,384, not "{text}".')
    return tuple(dict.fromkeys(map(int, scales)))


def _shareable(argument: str) -> str:
    """Without the folders above an absolute path."""
    if not (found := _ABSOLUTE.fullmatch(argument)):
        return argument
    path = Path(found[2])
    return f"{found[1] or ''}{os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path.name}"
