"""`vggzoo train`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from vggzoo.cli import options
from vggzoo.cli.options import Device, Precision, Seed
from vggzoo.cli.terminal import note, say


def train(
    context: Context,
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
    images_folder: options.ImagesFolder = None,
    path_column: options.PathColumn = None,
    label_column: options.LabelColumn = None,
    split_column: options.SplitColumn = None,
    group_column: options.GroupColumn = None,
    pixel_range: options.PixelRange = None,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
    workers: Annotated[int | None, Option(min=1, max=256, help="Processes that decode, for each rank.")] = None,
    micro_batch: Annotated[int | None, Option(min=1, help="The most pictures in the net at once.")] = None,
    checkpoint_minutes: Annotated[float, Option(min=0, help="How often the whole state is saved.")] = 10,
) -> None:
    """Train or fine-tune a net. The same command resumes a run that was stopped."""
    from vggzoo.data.datasets import open_dataset
    from vggzoo.errors import SettingError
    from vggzoo.training.recipe_file import read_recipe

    chosen, given_range = read_recipe(recipe, changes or (), model), options.parse_range(pixel_range)
    if out is None and not dry_run:
        raise SettingError("Name a folder for the run with --out.")
    boxes, columns = chosen.objects != "none", options.list_options(context)
    dataset = open_dataset(data, splits=("train", "val", None), boxes=boxes, options=columns)

    from vggzoo.cli.train_display import Display, describe_data, describe_plan, describe_scores
    from vggzoo.devices import choose_device
    from vggzoo.training import estimate, run
    from vggzoo.training.pictures import Pictures, choose_pictures
    from vggzoo.training.ranks import joined
    from vggzoo.training.session import Machine, Stopped
    from vggzoo.training.store import RunFolder

    machine = Machine(device, precision, workers, micro_batch, 60 * checkpoint_minutes)
    folder = RunFolder(out, chosen) if out else None

    def choose() -> Pictures:
        for remark in dataset.remarks:
            note(remark)
        return choose_pictures(dataset, seed, chosen.objects, given_range, folder.survey() if folder else None)

    with joined(choose_device(device)) as ranks:
        pictures, first = ranks.on_first(choose), ranks.rank == 0
        if dry_run or out is None:
            begun = folder and folder.check(pictures, seed)
            finished = [stage.name for stage in chosen.stages if folder and begun and folder.is_finished(stage)]
            lines = describe_plan(chosen, pictures, estimate.measure_rates(chosen, pictures, machine), finished)
        else:
            if first:
                note(describe_data(pictures))
            try:
                with Display(chosen, pictures, out, seed) as display:
                    scores = run.train(chosen, pictures, out, seed=seed, machine=machine, listener=display)
                    if first:
                        display.write_report()
            except Stopped as stopped:
                if first:
                    note(stopped)
                raise Exit(128 + stopped.number) from None
            lines = [f"{name}: {describe_scores(own)}" for name, own in scores.items()]
            lines.append(f"The model is in {out}, and its curves are in {out / 'report.html'}.")
    for line in lines if first else ():
        say(line)
