"""The flags that several commands share."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from vggzoo.errors import SettingError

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


def parse_scales(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    scales = text.replace(",", " ").split()
    if not scales or not all(scale.isdecimal() for scale in scales):
        raise SettingError(f'--scales takes short sides in whole pixels, such as 256,384, not "{text}".')
    return tuple(dict.fromkeys(map(int, scales)))


def command_line(context: Context) -> str:
    """The command that is running, quoted for a shell."""
    return shlex.join(["vggzoo", *context.obj])
