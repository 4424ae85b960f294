"""How long a recipe will take, from a few steps of each stage that are then thrown away."""

import time
from contextlib import closing
from dataclasses import replace

from vggzoo.training.colours import Colours, measure_colours
from vggzoo.training.learner import fitting_batch
from vggzoo.training.loop import Stepper
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Recipe, Stage
from vggzoo.training.session import Listener, Machine, Session, opened
from vggzoo.training.starts import starting_model


def measure_rates(recipe: Recipe, pictures: Pictures, machine: Machine) -> dict[str, float]:
    """Each stage's pictures a second, over all ranks, with the real loader. Nothing is written or downloaded."""
    with opened(recipe, pictures, 0, machine, Listener()) as session:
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
