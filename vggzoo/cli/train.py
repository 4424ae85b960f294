"""`vggzoo train`"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from vggzoo.cli.options import Flags, Seed, with_flags
from vggzoo.cli.terminal import note, progress_bar, say
from vggzoo.errors import RunError, SettingError


@with_flags("strict", "overwrite")
def train(
    flags: Flags,
    recipe: Annotated[
        str, Argument(help="ilsvrc, ilsvrc-glorot, modern, finetune, localise, or the path of a TOML file.")
    ],
    data: Annotated[str, Argument(help="A folder of class folders, with or without train/ and val/, or a CSV list.")],
    out: Annotated[Path | None, Option(help="The run's folder, which ends as a model. Required to train.")] = None,
    model: Annotated[str | None, Option(help="The net to train, in place of the recipe's.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", metavar="[STAGE.]KEY=VALUE", help="Change a key, in all stages or in one.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and a measured estimate of its time.")] = False,
    seed: Seed = 0,
    workers: Annotated[int | None, Option(min=1, max=256, help="Processes that decode, for each rank.")] = None,
    micro_batch: Annotated[int | None, Option(min=1, help="The most pictures in the net at once.")] = None,
    checkpoint_minutes: Annotated[float, Option(min=0, help="How often the whole state is saved.")] = 10,
) -> None:
    """Train or fine-tune a net. The same command resumes a run that was stopped, or with more epochs lengthens it."""
    from vggzoo.data.datasets import open_dataset
    from vggzoo.training.recipe import read_recipe

    chosen, pixel_range = read_recipe(recipe, changes or (), model), flags.black_and_white
    if out is None and not dry_run:
        raise SettingError("Name a folder for the run with --out.")
    boxes = chosen.objects != "none"
    dataset = open_dataset(data, splits=("train", "val", None), boxes=boxes, options=flags.list_options)

    from vggzoo.devices import choose_device
    from vggzoo.distributed import joined
    from vggzoo.reports import training as reports
    from vggzoo.training import run
    from vggzoo.training.loop import Machine, Stopped
    from vggzoo.training.pictures import Pictures, choose_pictures
    from vggzoo.training.store import RunFolder

    machine = Machine(flags.device, flags.precision, workers, micro_batch, 60 * checkpoint_minutes)
    folder = RunFolder(out, chosen) if out else None

    def choose() -> Pictures:
        note(*dataset.remarks)
        return choose_pictures(dataset, seed, chosen.objects, pixel_range, folder.survey() if folder else None)

    with joined(choose_device(flags.device)) as ranks:
        pictures = ranks.on_first(choose)
        classes = len(pictures.classes)
        if dry_run or not folder:
            chosen, lines = folder.check(pictures, seed) if folder else (chosen, [])
            finished = RunFolder(out, chosen).finished() if out else []
            lines += reports.describe_plan(chosen, pictures, run.measure_rates(chosen, pictures, machine), finished)
        else:
            ranks.on_first(lambda: note(reports.describe_data(pictures)))
            try:
                with _Display(partial(reports.write_report, folder, pictures, seed), classes) as display:
                    scores = run.train(chosen, pictures, folder.path, seed=seed, machine=machine, listener=display)
                    ranks.on_first(display.write_report)
            except Stopped as stopped:
                if not ranks.rank:
                    note(stopped)
                raise Exit(128 + stopped.number) from None
            lines = [f"{name}: {reports.describe_scores(own, classes)}" for name, own in scores.items()]
            lines.append(f"The model is in {out}, and its curves are in {folder.path / 'report.html'}.")
    if not ranks.rank:
        say(*lines)


class _Display(AbstractContextManager["_Display"]):
    """A `Listener`: a bar for the stage in hand, a line for each validation, and a report that keeps up with them."""

    def __init__(self, write_report: Callable[[], None], classes: int) -> None:
        self.write_report, self._classes, self._bar = write_report, classes, progress_bar()

    def __exit__(self, failure: object, *_: object) -> None:
        if self._bar.tasks:
            self._bar.stop()
            if failure:
                with suppress(RunError):  # the run's own error matters more
                    self.write_report()

    def remark(self, text: str) -> None:
        note(text)

    def began(self, stage: Any, step: int, length: int) -> None:
        from vggzoo.reports.training import describe_stage

        note(f"Stage {describe_stage(stage, length)}" + (f". Resuming at step {step:,}." if step else "."))
        self._batch, done = stage.batch, step * stage.batch
        self._task = self._bar.add_task(stage.name, total=length * stage.batch, completed=done, resumed_at=done)
        self._bar.start()

    def recorded(self, record: dict[str, Any]) -> None:
        from vggzoo.reports.training import describe_scores

        self._bar.update(self._task, completed=record["step"] * self._batch)
        if record["kind"] == "train":
            self._bar.update(self._task, description=f"{record['stage']}, loss {record['loss']:.3f}")
        elif record["kind"] == "val":
            scores = describe_scores(record, self._classes)
            note(f"{record['stage']}, step {record['step']:,} (epoch {record['epoch']:.1f}): {scores}")
            self.write_report()
        else:
            note(f"Skipping {record['path']}: {record['reason']}.")
