"""One stage, from its first step or its checkpoint to its last validation, and what the stages of a run share."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch._dynamo.exc import ShortenTraceback

from vggzoo.data.samples import Sample
from vggzoo.devices import choose_device
from vggzoo.distributed import Ranks, joined
from vggzoo.errors import DataError, RunError, SettingError
from vggzoo.metrics import WITHOUT_LEAKS
from vggzoo.parallel import align_torch
from vggzoo.runs.results import Record
from vggzoo.training.forward import input_dtype
from vggzoo.training.init import check_models
from vggzoo.training.learner import Classification, Learner, Plateau, fitting_batch, mean_scores, set_rate
from vggzoo.training.loader import Batch, Loader, Sampler, default_workers
from vggzoo.training.pictures import Colours, Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.store import RunFolder
from vggzoo.training.validation import validation_of
from vggzoo.weights.hub import first_line

_GPU_ROUND = 20  # steps between looks at the loss, since each look leaves the GPU with nothing queued
_STUCK_STEPS, _STUCK_MARGIN = 100, 0.01
_MOST_UNREADABLE = 64  # in a row: more means that the disk has gone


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
    dtype = input_dtype(machine.precision, device)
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


@dataclass
class Position:
    """With the learner's tensors, the whole state: the data's order and every random number follow from the step."""

    step: int = 0
    validated: int | None = None
    """The step of the last validation."""
    scores: dict[str, float] = field(default_factory=dict)
    plateau: Plateau = field(default_factory=Plateau)
    records: int = 0
    stuck: int = 0
    """For how many steps the loss has been that of guessing."""


class Stepper:
    """Takes a stage's steps, and writes nothing."""

    def __init__(self, session: Session, stage: Stage, model: Any, colours: Colours) -> None:
        self.session, self.stage, self.at = session, stage, Position()
        self.length, self._schedule = stage.length(len(session.pictures.train)), stage
        fitting = session.machine.micro_batch or fitting_batch(model, session.device, session.dtype)
        self.sampler = Sampler(stage, session.pictures, colours, session.seed, session.ranks, fitting)
        self.learner = Learner(model, stage, session.pictures, session.device, session.machine.precision, session.ranks)
        self.objective = self.learner.objective

    def step(self, batches: Iterator[Batch]) -> Tensor:
        step = self.at.step
        set_rate(self.learner.optimiser, self._schedule, self.length, step, self.at.plateau)
        torch.manual_seed(self.sampler.dropout_seed(step))
        self.at.step += 1
        return self.learner.step(batches, self.sampler.pieces, step, self.sampler.blend(step))


class StageLoop(Stepper):
    """The ranks take each decision together, from values that all of them have gathered."""

    def __init__(self, session: Session, stage: Stage, model: Any, colours: Colours, folder: RunFolder) -> None:
        super().__init__(session, stage, model, colours)
        self._folder, self._saved_at = folder, time.monotonic()
        self._skipped: dict[str, str] = {}
        self._unreadable_run = 0
        self._schedule = folder.recipe.scheduled(stage, self.length)
        self._interval = stage.interval(len(session.pictures.train))
        saved, ended = folder.load_checkpoint(stage), folder.scores(stage)
        if saved and saved[1]["step"] >= ended.get("steps", 0):
            tensors, position = saved
            self.learner.restore(tensors)
            self.at = Position(plateau=Plateau(**position.pop("plateau")), **position)
        elif ended:
            self._take_up(ended, folder.records())
        session.ranks.gather(None)  # every rank has read the folder before the first changes it
        session.ranks.on_first(lambda: folder.rewind(stage, self.at.records))
        session.skipped |= session.ranks.on_first(folder.skipped)

    def _take_up(self, scores: dict[str, float], records: Sequence[Record]) -> None:
        """Go on from the model that the stage once ended with, and its `scores`. The metrics tell the plateau."""
        step = int(scores.pop("steps"))
        own = [record for record in records if record["stage"] == self.stage.name and record["step"] <= step]
        self.at = Position(step, step, scores, records=len(own))
        for record in own:
            if record["kind"] == "val":
                self._observe(record["step"], record)
        if step:
            self.session.listener.remark(
                f"Stage {self.stage.name} has no checkpoint, so it goes on from its model, and momentum starts at zero."
            )

    def run(self) -> dict[str, float]:
        """Train to the end, and return the last validation's scores."""
        at, interval = self.at, self._interval
        if at.plateau.exhausted:
            self.session.listener.remark(
                f"The last plateau ended stage {self.stage.name} at step {at.step:,}, so it takes no more steps. "
                "To train on, add a stage to the recipe."
            )
        else:
            self.session.listener.began(self.stage, at.step, self.length)
        while True:
            if at.validated != at.step and (at.step == self.length or (at.step and at.step % interval == 0)):
                self._validate()
            if at.step == self.length or at.plateau.exhausted:
                return at.scores
            self._train_until(min(self.length, (at.step // interval + 1) * interval))

    def _train_until(self, end: int) -> None:
        at, session = self.at, self.session
        round_steps = _GPU_ROUND if session.device.type == "cuda" else 1
        with closing(session.loader.batches(self.sampler.training(range(at.step, end)))) as stream:
            batches = map(self._noted, stream)
            while at.step < end:
                began, steps = time.monotonic(), min(end - at.step, round_steps - at.step % round_steps)
                share = torch.stack([self.step(batches) for _ in range(steps)]).mean().item()
                due = time.monotonic() - self._saved_at >= session.machine.checkpoint_seconds
                shares, signal = self._confer((share, due))
                loss = sum(share for share, _ in shares)
                if not math.isfinite(loss):
                    self._diverged()
                rate, speed = self.learner.optimiser.param_groups[0]["lr"], steps / (time.monotonic() - began)
                pace = {"images_per_second": speed * self.stage.batch, "precision": self.learner.precision}
                self._record("train", loss=loss, learning_rate=rate, **pace)
                self._watch(loss, steps)
                if signal:
                    self._stop(signal)
                if shares[0][1]:
                    self.save()

    def _validate(self) -> None:
        at, pictures = self.at, self.session.pictures
        self.learner.agree()
        clean = self._tallies([sample for sample in pictures.val if sample.path not in pictures.leaked])
        leaked = self._tallies([sample for sample in pictures.val if sample.path in pictures.leaked])
        scores = mean_scores(self.objective, [*clean.values(), *leaked.values()])
        if leaked:
            without = mean_scores(self.objective, list(clean.values()))
            scores |= {key + WITHOUT_LEAKS: value for key, value in without.items()}
        if not scores["images"]:
            raise DataError("None of the validation pictures can be read. Put them right, and repeat the command.")
        if not math.isfinite(scores["loss"]):
            self._diverged()
        at.validated, at.scores = at.step, scores
        self._observe(at.step, scores)
        if isinstance(self.objective, Classification):
            self.session.ranks.on_first(
                lambda: self._folder.save_validation(
                    validation_of(self.stage.name, at.step, pictures.classes, clean | leaked)
                )
            )
        self._record("val", **scores)

    def _observe(self, step: int, scores: Record) -> None:
        """A validation that only the stage's end calls for does not count, since a longer stage would not have it."""
        if self.stage.schedule == "plateau" and step and step % self._interval == 0:
            self.at.plateau.observe(self.stage, step, scores[self.objective.errors[0]])

    def _tallies(self, samples: Sequence[Sample]) -> dict[Sample, list[float]]:
        """Of every rank's samples."""
        tallies = []
        with closing(self.session.loader.batches(self.sampler.validation(samples))) as stream:
            for batch in map(self._noted, stream):
                tallies.append((batch.samples, self.learner.tally(batch)))
                if self.session.signal:
                    break
        everyones, signal = self._confer([(some, tally.tolist()) for some, tally in tallies])
        if signal:
            self._stop(signal)
        return {sample: row for own in everyones for batch in own for sample, row in zip(*batch, strict=True)}

    def _noted(self, batch: Batch) -> Batch:
        self._skipped |= batch.skipped
        lost = not any(batch.frames)
        self._unreadable_run = self._unreadable_run + len(batch.labels) if lost else 0
        if batch.skipped and self._unreadable_run >= _MOST_UNREADABLE:
            path, reason = batch.skipped.popitem()
            raise DataError(
                f"{self._unreadable_run} pictures in a row cannot be read, such as {path}: {reason}. "
                "Put the data right, and repeat the command."
            )
        return batch

    def _confer(self, value: Any) -> tuple[list[Any], int]:
        """Every rank's `value`, and the signal that any has had. New unreadable pictures are reported on the way."""
        session = self.session
        values, signals, skipped = zip(*session.ranks.gather((value, session.signal, self._skipped)), strict=True)
        self._skipped = {}
        for path, reason in (item for own in skipped for item in own.items()):
            if path not in session.skipped:
                session.skipped[path] = reason
                self._record("skipped", path=path, reason=reason)
        return list(values), max(signals)

    def _watch(self, loss: float, steps: int) -> None:
        if not self.objective.blind_losses:
            return
        least, most = self.objective.blind_losses
        before = self.at.stuck
        self.at.stuck = before + steps if least * (1 - _STUCK_MARGIN) < loss < most * (1 + _STUCK_MARGIN) else 0
        if before < _STUCK_STEPS <= self.at.stuck:
            self.session.listener.remark(
                f"Warning: for {self.at.stuck} steps the loss has sat at {loss:.3f}, which guessing achieves "
                f"(ln {len(self.session.pictures.classes)} = {most:.3f}). If it stays there, try init=glorot or "
                "a lower learning_rate, and check the labels."
            )

    def _record(self, kind: str, **values: object) -> None:
        epoch = self.at.step * self.stage.batch / len(self.session.pictures.train)
        record: Record = {"stage": self.stage.name, "kind": kind, "step": self.at.step, "epoch": round(epoch, 4)}
        self.at.records += 1
        if self.session.ranks.rank == 0:
            self._folder.record(record | values)
            self.session.listener.recorded(record | values)

    def save(self) -> None:
        if not self.learner.is_finite():  # the last step's loss came before its update, and cannot vouch for it
            self._diverged()
        self.session.ranks.on_first(
            lambda: self._folder.save_checkpoint(self.stage, self.learner.state(), asdict(self.at))
        )
        self._saved_at = time.monotonic()

    def _stop(self, signal: int) -> NoReturn:
        self.save()
        raise Stopped(signal)

    def _diverged(self) -> NoReturn:
        kept = " The last good checkpoint is kept." if self._folder.checkpoint.is_file() else ""
        raise RunError(
            f"The loss is not finite by step {self.at.step} of stage {self.stage.name}.{kept} "
            f"Try a learning_rate below {self.stage.learning_rate:g}, or a warmup, with a new --out. A finished stage "
            "carries over with --set STAGE.model=ITS_FOLDER --set STAGE.start=pretrained --set STAGE.epochs=0."
        )
