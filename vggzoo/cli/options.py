"""The flags that several commands share."""

from typing import Annotated

from typer import Option

Device = Annotated[str, Option(help="cpu, cuda, cuda:1 or mps; auto takes the best present.")]
Precision = Annotated[str, Option(metavar="auto|fp32|bf16", help="auto is bf16 where the device has it.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides every random choice.")]
