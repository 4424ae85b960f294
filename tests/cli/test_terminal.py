"""The progress bar, on a clock that the test moves."""

from io import StringIO
from types import SimpleNamespace

import pytest
from rich.console import Console

from vggzoo.cli import terminal


@pytest.fixture
def screen(monkeypatch):
    screen = SimpleNamespace(now=1000.0, file=StringIO())
    monkeypatch.setattr(terminal, "stderr", Console(file=screen.file, width=120, get_time=lambda: screen.now))
    return screen


@pytest.mark.parametrize(("total", "shown"), [(68, "1.7 images/s 0:00:40"), (170, "1.7 images/s 0:01:00")])
def test_the_rate_is_the_mean_since_the_start_however_results_come(screen, total, shown):
    with terminal.counting("Describing") as progress:
        screen.now += 500  # loading the net is no part of it
        progress(0, total)
        screen.now += 39.32
        for done in range(1, 69):
            screen.now += 0.01
            progress(done, total)
    assert shown in screen.file.getvalue()
