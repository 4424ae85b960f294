"""The `vggzoo` program."""

import sys
import warnings
from io import TextIOWrapper
from typing import Any

from typer import Typer
from typer.core import TyperGroup

from vggzoo.cli.compare import compare
from vggzoo.cli.evaluate import evaluate
from vggzoo.cli.extract import extract
from vggzoo.cli.localise import localise
from vggzoo.cli.predict import predict
from vggzoo.cli.terminal import note, printable
from vggzoo.cli.train import train
from vggzoo.cli.weights import models, weights
from vggzoo.errors import VggzooError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except EOFError as error:  # Typer would take it for Ctrl-D at a prompt, and print only "Aborted!"
            raise RuntimeError(f"A file or a pipe ended too early: {error!r}") from error


app = Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(models)
app.command()(extract)
app.command()(predict)
app.command()(evaluate)
app.command()(localise)
app.command()(compare)
app.command()(train)
app.add_typer(weights, name="weights")


@app.callback()
def about() -> None:
    """The VGG paper (Simonyan and Zisserman, 2014) in full: its nets, its training and its descriptors."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.formatwarning = lambda message, *_: f"Warning: {printable(message)}\n"
    try:
        app(arguments, prog_name="vggzoo", obj=sys.argv[1:] if arguments is None else arguments)
    except VggzooError as error:
        note(f"Error: {error}")
        sys.exit(2)
