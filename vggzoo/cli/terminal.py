"""Results go to stdout; progress, warnings and errors to stderr. Users' names are never read as markup or codes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# Control codes, line separators, changes of writing direction, and the bytes of a name that are not text.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` with its control characters spelt out, so that a file's name cannot steer the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(*lines: object) -> None:
    """Lines of results."""
    for line in lines:
        stdout.print(printable(line))


def note(*lines: object) -> None:
    """Lines that are not results."""
    for line in lines:
        stderr.print(printable(line))


class _Pace(ProgressColumn):
    """The mean rate since the start, and the time left at it. Results come in bursts, whose own rate means nothing."""

    def render(self, task: Task) -> Text:
        done, seconds = task.completed - task.fields.get("resumed_at", 0), task.finished_time or task.elapsed
        if not (done > 0 and seconds and task.total):
            return Text("")
        shown = seconds if task.finished else (task.total - task.completed) * seconds / done
        return Text(f"{done / seconds:,.1f} {task.fields.get('unit', 'images')}/s {timedelta(seconds=round(shown))}")


def progress_bar() -> Progress:
    """A bar that counts images, with their rate and the time left. A task may have fields `resumed_at` and `unit`."""
    title = TextColumn("{task.description}", markup=False)
    return Progress(title, BarColumn(), MofNCompleteColumn(), _Pace(), console=stderr, redirect_stdout=False)


@contextmanager
def counting(title: str, wanted: bool = True, unit: str = "images") -> Iterator[Callable[[int, int], None]]:
    """A function to tell how many images are done, and of how many. The bar shows from then until they all are."""
    bar = progress_bar()
    task = bar.add_task(title, start=False, unit=unit)

    def advance(done: int, total: int) -> None:
        if not done:
            bar.reset(task, unit=unit)
        bar.update(task, total=total, completed=done)
        if done == total:
            stop()
        elif wanted:
            bar.start()

    def stop() -> None:
        if bar.live.is_started:
            bar.stop()

    try:
        yield advance
    finally:
        stop()


def spreadsheet_text(text: str) -> str:
    """`text` for a CSV cell, with an apostrophe before whatever a spreadsheet would take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
