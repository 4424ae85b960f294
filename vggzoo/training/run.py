"""A recipe's stages, one after another."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vggzoo.data.datasets import Dataset
from vggzoo.errors import RunError
from vggzoo.files import exclusive
from vggzoo.localisation.trained import Trained, mean_boxes
from vggzoo.training.colours import Colours
from vggzoo.training.loop import StageLoop
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.session import Listener, Machine, Session, noting_signals, opened
from vggzoo.training.starts import outputs_of, starting_model
from vggzoo.training.store import CLASSIFIER, RunFolder
from vggzoo.weights.folder import public_recipe, read_config, save_folder, without_folders


def train(
    recipe: Recipe,
    pictures: Pictures,
    out: Path,
    *,
    seed: int = 0,
    machine: Machine | None = None,
    listener: Listener | None = None,
) -> dict[str, dict[str, float]]:
    """Run, or resume, a recipe in `out`, which ends as a model folder. Returns each stage's validation scores.

    Under `torchrun` every rank calls it. Raises `Stopped` after saving its place on SIGTERM or Ctrl-C.
    """
    folder = RunFolder(out, recipe)
    with ExitStack() as held:
        session = held.enter_context(opened(recipe, pictures, seed, machine or Machine(), listener or Listener()))
        ranks = session.ranks
        ranks.on_first(lambda: held.enter_context(exclusive(out)))
        colours = ranks.on_first(lambda: folder.claim(pictures, seed))
        if ranks.size > 1:
            _check_ranks_agree(session, recipe, folder)
        held.enter_context(noting_signals(session))
        done = ranks.on_first(folder.stages_done)
        is_localiser = recipe.stages[-1].regress != "none"
        classifier = [stage for stage in recipe.stages if stage.regress == "none"][-1]
        for number, stage in enumerate(recipe.stages):
            if number < done:
                session.listener.remark(f"Stage {stage.name} is already finished.")
            else:
                previous = folder.model(recipe.stages[number - 1]) if number else None
                _run_stage(session, recipe, stage, colours, folder, previous)
            if is_localiser and stage == classifier:
                ranks.on_first(lambda: folder.keep_classifier(classifier))
        ranks.on_first(lambda: folder.checkpoint.unlink(missing_ok=True))
        if is_localiser:
            boxes = Dataset(pictures.root, pictures.train, pictures.reading.as_stored)
            ranks.on_first(lambda: Trained(CLASSIFIER, mean_boxes(boxes)).save(out))
        kept = filter(folder.is_finished, recipe.stages)
        return {stage.name: read_config(folder.model(stage))["vggzoo"]["metrics"] for stage in kept}


def _check_ranks_agree(session: Session, recipe: Recipe, folder: RunFolder) -> None:
    views = session.ranks.gather(
        (folder.description.is_file(), recipe.stages, session.seed, session.pictures.summary())
    )
    if any(view != views[0] for view in views):
        raise RunError(f"Every rank needs the same command and data, and {folder.path} on a disk that they share.")


def _run_stage(
    session: Session, recipe: Recipe, stage: Stage, colours: Colours, folder: RunFolder, previous: Path | None
) -> None:
    model = starting_model(stage, session.pictures.classes, colours, previous, session.seed)
    loop = StageLoop(session, stage, model, colours, folder)
    scores = loop.run()
    settings = model.pretrained_cfg

    def save() -> None:
        save_folder(
            loop.learner.result,
            folder.model(stage),
            origin=_origin(recipe, stage, session.pictures, settings),
            licence=settings.get("license") or "unknown",
            class_names=outputs_of(stage, session.pictures.classes),
            interpolation="bilinear",
            short_side=stage.test_side,
            recipe={**public_recipe(asdict(recipe)), "seed": session.seed, "data": session.pictures.summary()},
            metrics=scores | {"steps": loop.at.step},
            reading=session.pictures.reading.record(),
        )
        folder.checkpoint.unlink(missing_ok=True)

    session.ranks.on_first(save)


def _origin(recipe: Recipe, stage: Stage, pictures: Pictures, inherited: dict[str, Any]) -> str:
    if stage.start in ("previous", "shallower"):
        return str(inherited["description"])
    work = f'Trained by the vggzoo recipe "{recipe.name}" on {len(pictures.train):,} pictures'
    if stage.start == "random":
        return f"{work}, from random weights"
    return f"{work}, from earlier weights ({inherited.get('description') or without_folders(stage.model)})"
