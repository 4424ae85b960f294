"""Results go to stdout; progress, warnings and errors to stderr. Users' names are never read as markup or codes."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def printable(text: object) -> str:
    """`text` with its control characters spelt out, so that a file's name cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def say(result: object) -> None:
    """One line of results."""
    stdout.print(printable(result))


def note(remark: object) -> None:
    """One line that is not a result."""
    stderr.print(printable(remark))


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.1f} images/s" if speed else "")


def progress_bar() -> Progress:
    """A bar that counts images, with their rate and the time left."""
    title = TextColumn("{task.description}", markup=False)
    left = TimeRemainingColumn(elapsed_when_finished=True)
    return Progress(title, BarColumn(), MofNCompleteColumn(), _Rate(), left, console=stderr, redirect_stdout=False)
