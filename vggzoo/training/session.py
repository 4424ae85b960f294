"""What the stages of a run share: the data, the machine, and whoever is watching."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch._dynamo.exc import ShortenTraceback

from vggzoo.devices import choose_device, choose_dtype
from vggzoo.distributed import Ranks, joined
from vggzoo.errors import RunError, SettingError
from vggzoo.parallel import align_torch
from vggzoo.runs.results import Record
from vggzoo.training.init import check_models
from vggzoo.training.loader import Loader, default_workers
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.weights.hub import first_line


@dataclass(frozen=True)
class Machine:
    """How a run is carried out. Unlike the recipe, any of this may change when it resumes."""

    device: str = "auto"
    precision: str = "auto"
    workers: int | None = None
    """The processes that decode pictures, for each rank."""
    micro_batch: int | None = None
    """The most pictures that go through the net at once. By default, as many as fit."""
    checkpoint_seconds: float = 600


class Listener(Protocol):
    """Hears how a run goes, on rank 0."""

    def began(self, stage: Stage, step: int, length: int) -> None:
        """A stage starts, or resumes at `step`."""

    def recorded(self, record: Record) -> None:
        """A line has been added to the metrics."""

    def remark(self, text: str) -> None:
        """Something that the user should know."""


class Silent:
    began = recorded = remark = staticmethod(lambda *_, **__: None)


class Stopped(Exception):
    """A signal asked the run to stop, and it has saved its place."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. The same command resumes from here.")
        self.number = number


@dataclass
class Session:
    pictures: Pictures
    seed: int
    machine: Machine
    device: torch.device
    dtype: torch.dtype
    ranks: Ranks
    loader: Loader
    listener: Listener
    signal: int = 0
    """The signal that this rank has had, if any."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The unreadable pictures that have been reported."""


@contextmanager
def opened(recipe: Recipe, pictures: Pictures, seed: int, machine: Machine, listener: Listener) -> Iterator[Session]:
    device = choose_device(machine.device)
    dtype = choose_dtype(machine.precision, device)
    align_torch()
    check_models(recipe)
    with joined(device) as ranks, Loader(pictures, device, machine.workers or default_workers(device)) as loader:
        for stage in recipe.stages:
            if stage.batch < ranks.size * (2 if stage.mixup else 1):
                raise SettingError(f"A batch of {stage.batch} is too small to share among {ranks.size} ranks.")
        try:
            yield Session(pictures, seed, machine, device, dtype, ranks, loader, Silent() if ranks.rank else listener)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{device} ran out of memory. Repeat the command with a smaller --micro-batch; the batch is kept."
            ) from error
        except ShortenTraceback as error:  # the base of every failure of the compiler
            raise RunError(
                f"The net cannot be compiled here ({first_line(error)}). That needs Triton and a C compiler. "
                "Set TORCHDYNAMO_DISABLE=1 to train without, more slowly."
            ) from error


@contextmanager
def noting_signals(session: Session) -> Iterator[None]:
    """SIGTERM and Ctrl-C wait for the end of the step. A second Ctrl-C does not."""

    def note(number: int, _: object) -> None:
        if session.signal and number == signal.SIGINT and not session.ranks.group:  # torchrun repeats the first
            raise KeyboardInterrupt
        session.signal = number

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
