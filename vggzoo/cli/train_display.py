"""What `vggzoo train` shows. It imports torch, so the command loads it only when it runs."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path

from vggzoo.cli.terminal import note, progress_bar
from vggzoo.data.samples import describe_classes
from vggzoo.errors import RunError
from vggzoo.metrics import WITHOUT_LEAKS
from vggzoo.reports.training import ERRORS, write_training_report
from vggzoo.runs.sharing import short_path
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.session import Listener
from vggzoo.training.store import Record, RunFolder
from vggzoo.weights.folder import public_recipe

_STARTS = {
    "random": "random weights",
    "pretrained": "its pretrained weights",
    "previous": "the stage before",
    "shallower": "seven layers of the stage before",
}


class Display(Listener, AbstractContextManager["Display"]):
    """A bar for the stage in hand, a line for each validation, and a report that keeps up with them."""

    def __init__(self, recipe: Recipe, pictures: Pictures, out: Path, seed: int) -> None:
        self._recipe, self._pictures, self._folder, self._seed = recipe, pictures, RunFolder(out, recipe), seed
        self._bar = progress_bar()

    def __exit__(self, failure: object, *_: object) -> None:
        if self._bar.tasks:
            self._bar.stop()
            if failure:
                with suppress(RunError):  # the run's own error matters more
                    self.write_report()

    def began(self, stage: Stage, step: int, length: int) -> None:
        note(f"Stage {describe_stage(stage, length)}" + (f". Resuming at step {step:,}." if step else "."))
        self._batch = stage.batch
        done = step * stage.batch
        self._task = self._bar.add_task(stage.name, total=length * stage.batch, completed=done, resumed_at=done)
        self._bar.start()

    def recorded(self, record: Record) -> None:
        self._bar.update(self._task, completed=record["step"] * self._batch)
        if record["kind"] == "train":
            self._bar.update(self._task, description=f"{record['stage']}, loss {record['loss']:.3f}")
        elif record["kind"] == "val":
            note(f"{record['stage']}, step {record['step']:,} (epoch {record['epoch']:.1f}): {describe_scores(record)}")
            self.write_report()
        else:
            note(f"Skipping {record['path']}: {record['reason']}.")

    def remark(self, text: str) -> None:
        note(text)

    def write_report(self) -> None:
        stages = self._recipe.stages
        write_training_report(
            self._folder.path / "report.html",
            recipe=public_recipe(asdict(self._recipe)),
            data=f"{describe_data(self._pictures)} Seed {self._seed}.",
            classes=len(self._pictures.classes),
            records=self._folder.records(),
            finished=[stage.name for stage in stages if self._folder.is_finished(stage)],
        )


def describe_data(pictures: Pictures) -> str:
    samples = "boxes" if pictures.truths else "pictures"
    source = " (held out from the training pictures, as there is no val split)" if pictures.held_out else ""
    sentences = [
        f"{describe_classes(pictures.classes)}.",
        f"{len(pictures.train):,} training {samples} and {len(pictures.val):,} for validation{source}.",
    ]
    if pictures.leaked:
        sentences.append(
            f"Validation pictures with a copy or their group in training: {len(pictures.leaked):,}, such as "
            f"{short_path(min(pictures.leaked))}."
        )
    elif copies := [size for size in Counter(pictures.survey.copies.values()).values() if size > 1]:
        sentences.append(f"Copies of one picture lie on one side: {sum(copies):,} files, in {len(copies):,} sets.")
    return " ".join(sentences)


def describe_stage(stage: Stage, length: int) -> str:
    return (
        f"{stage.name}: {stage.model} from {_STARTS[stage.start]}, S={'–'.join(map(str, stage.short_side))}, "
        f"{'at most ' if stage.schedule == 'plateau' else ''}{length:,} steps of {stage.batch}, "
        f"learning rate {stage.learning_rate:g} ({stage.schedule})"
    )


def describe_scores(scores: Mapping[str, float]) -> str:
    def errors(suffix: str) -> str:
        return ", ".join(f"{name} error {scores[key + suffix]:.1%}" for key, name in ERRORS.items() if key in scores)

    whole = f"{errors('')}, loss {scores['loss']:.3f} on {scores['images']:,} validation pictures"
    if (clean := scores.get(f"images{WITHOUT_LEAKS}")) is None:
        return whole
    if not clean:
        return f"{whole}, which says nothing of new pictures: each has a copy or its group in training"
    return f"{whole}; {errors(WITHOUT_LEAKS)} on the {clean:,} without a copy or their group in training"


def describe_plan(
    recipe: Recipe, pictures: Pictures, rates: Mapping[str, float], finished: Collection[str]
) -> list[str]:
    def lines() -> Iterator[str]:
        yield describe_data(pictures)
        total = 0.0
        for stage in recipe.stages:
            length = stage.length(len(pictures.train))
            yield describe_stage(stage, length)
            if stage.name in finished:
                yield "  already finished"
            else:
                seconds = length * stage.batch / rates[stage.name]
                total += seconds
                yield f"  {_duration(seconds)} at a measured {rates[stage.name]:,.1f} images/s"
        yield f"In all: about {_duration(total)}, without validation and start-up."

    return list(lines())


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
