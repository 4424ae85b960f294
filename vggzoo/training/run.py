"""A recipe's stages, one after another: run, or timed for an estimate."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from vggzoo.data.samples import Dataset
from vggzoo.errors import RunError
from vggzoo.files import exclusive
from vggzoo.models.load import public_recipe, resolve
from vggzoo.training.init import outputs_of, starting_model
from vggzoo.training.learner import fitting_batch
from vggzoo.training.loop import Listener, Machine, Session, Silent, StageLoop, Stepper, noting_signals, opened
from vggzoo.training.pictures import Colours, Pictures, mean_boxes, measure_colours
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.store import CLASSIFIER, RunFolder
from vggzoo.weights.folder import LocaliserFile, save_folder


def train(
    recipe: Recipe,
    pictures: Pictures,
    out: Path,
    *,
    seed: int = 0,
    machine: Machine | None = None,
    listener: Listener | None = None,
) -> dict[str, dict[str, float]]:
    """Run, resume or lengthen a recipe in `out`, which ends as a model folder. Returns each stage's validation scores.

    Under `torchrun` every rank calls it. Raises `Stopped` after saving its place on SIGTERM or Ctrl-C.
    """
    asked = recipe
    with ExitStack() as held:
        session = held.enter_context(opened(recipe, pictures, seed, machine or Machine(), listener or Silent()))
        ranks = session.ranks
        ranks.on_first(lambda: held.enter_context(exclusive(out)))
        recipe, remarks = ranks.on_first(lambda: RunFolder(out, asked).check(pictures, seed))
        folder = RunFolder(out, recipe)
        colours = ranks.on_first(lambda: folder.claim(pictures, seed))
        seen = ranks.gather((folder.description.is_file(), asked.stages, seed, pictures.summary()))
        if any(other != seen[0] for other in seen):
            raise RunError(f"Every rank needs the same command and data, and {out} on a disk that they share.")
        for remark in remarks:
            session.listener.remark(remark)
        held.enter_context(noting_signals(session))
        done = ranks.on_first(folder.stages_done)
        is_localiser = recipe.stages[-1].regress != "none"
        classifier = [stage for stage in recipe.stages if stage.regress == "none"][-1]
        for number, stage in enumerate(recipe.stages):
            if number < done:
                session.listener.remark(f"Stage {stage.name} is already finished.")
            else:
                previous = folder.model(recipe.stages[number - 1]) if number else None
                _run_stage(session, folder, stage, colours, previous)
            if is_localiser and stage == classifier:
                ranks.on_first(lambda: folder.keep_classifier(classifier))
        if is_localiser:
            boxes = Dataset(pictures.root, pictures.train, pictures.reading.as_stored)
            ranks.on_first(lambda: LocaliserFile(CLASSIFIER, mean_boxes(boxes)).save(out))
        return {stage.name: folder.scores(stage) for stage in folder.finished()}


def _run_stage(session: Session, folder: RunFolder, stage: Stage, colours: Colours, previous: Path | None) -> None:
    is_lengthened = bool(folder.scores(stage))  # its own model will do, and what it started from may have been deleted
    start, source = (replace(stage, start="previous"), folder.model(stage)) if is_lengthened else (stage, previous)
    model = starting_model(start, session.pictures.classes, colours, source, session.seed)
    loop = StageLoop(session, stage, model, colours, folder)
    scores, recipe, settings = loop.run(), folder.recipe, model.pretrained_cfg
    is_last = stage == recipe.stages[-1]
    if is_last or is_lengthened:  # for the run to be lengthened from, and for a kill between the model's two files
        loop.save()

    def save() -> None:
        save_folder(
            loop.learner.result,
            folder.model(stage),
            origin=_origin(recipe, start, session.pictures, settings),
            licence=settings.get("license") or "unknown",
            class_names=outputs_of(stage, session.pictures.classes),
            interpolation="bilinear",
            short_side=stage.test_side,
            recipe={**public_recipe(recipe.record()), "seed": session.seed, "data": session.pictures.summary()},
            metrics=scores | {"steps": loop.at.step},
            reading=session.pictures.reading.record(),
        )
        if not is_last:
            folder.checkpoint.unlink(missing_ok=True)

    session.ranks.on_first(save)


def _origin(recipe: Recipe, stage: Stage, pictures: Pictures, inherited: dict[str, Any]) -> str:
    if stage.start in ("previous", "shallower"):
        return str(inherited["description"])
    work = f'Trained by the vggzoo recipe "{recipe.name}" on {len(pictures.train):,} pictures'
    if stage.start == "random":
        return f"{work}, from random weights"
    return f"{work}, from earlier weights ({inherited.get('description') or resolve(stage.model).title})"


def measure_rates(recipe: Recipe, pictures: Pictures, machine: Machine) -> dict[str, float]:
    """Each stage's pictures a second, over all ranks, with the real loader. Nothing is written or downloaded."""
    with opened(recipe, pictures, 0, machine, Silent()) as session:
        colours = measure_colours(pictures, most=32)
        return {stage.name: _rate(session, stage, colours) for stage in recipe.stages}


def _rate(session: Session, stage: Stage, colours: Colours) -> float:
    stage = replace(stage, start="random", init="glorot", learning_rate=0.0)
    model = starting_model(stage, session.pictures.classes, colours, None, 0)
    warm, timed = (10, 30) if session.device.type == "cuda" else (1, 2)
    if session.device.type != "cuda":  # a whole batch could take minutes, and its pieces are all alike
        piece = session.machine.micro_batch or fitting_batch(model, session.device, session.dtype)
        stage = replace(stage, batch=min(stage.batch, max(2, piece) * session.ranks.size))
    stepper = Stepper(session, stage, model, colours)
    with closing(session.loader.batches(stepper.sampler.training(range(warm + timed)))) as batches:
        for steps in (warm, timed):
            began = time.monotonic()
            [stepper.step(batches) for _ in range(steps)][-1].item()
    return timed * stage.batch / (time.monotonic() - began)
