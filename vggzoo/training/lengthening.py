"""How a run takes up a recipe that is longer than the one that it began with."""

from collections.abc import Callable
from dataclasses import replace

import torch

from vggzoo.errors import RunError
from vggzoo.training.learner import Plateau, set_rate
from vggzoo.training.recipe import Lengthening, Recipe, Stage

LENGTH_KEYS = "epochs", "steps"


def lengthen(
    old: Recipe, new: Recipe, pictures: int, done: int, reached: Callable[[Stage], int]
) -> tuple[Recipe, list[str]]:
    """The recipe that a run of `old` goes on with, and what to tell the user about it.

    `new` differs in lengths and in added stages only. `done` stages are finished, and `reached` gives the step that a
    stage has saved. Nothing is undone, so a finished stage that another follows keeps its length.
    """
    stages, changes, kept, remarks = list(old.stages), list(old.lengthened), list[str](), list[str]()
    for number, (before, stage) in enumerate(zip(old.stages, new.stages, strict=False)):
        was, length = before.length(pictures), stage.length(pictures)
        if length == was:
            continue
        step = reached(before)
        is_correctable = number >= done and any(one.step or not step for one in old.changes_of(stage))
        if length < was and not (is_correctable and length > step):
            least = f"--set {stage.name}.steps={step + 1}" if is_correctable else _setting(before)
            raise RunError(
                f"Stage {stage.name} has {was:,} steps, and cannot be shortened to {length:,}. "
                f"Give at least {least}, or choose another --out."
            )
        if number < min(done, len(old.stages) - 1):
            kept.append(f"Stage {stage.name} is finished and the next starts from it, so it keeps its {was:,} steps.")
            continue
        stages[number] = stage
        if not any(one.step >= step for one in old.changes_of(stage)):
            changes.append(Lengthening(stage.name, step, was))
        remarks.append(f"Stage {stage.name} now has {length:,} steps in place of {was:,}.")
        if step and stage.schedule != "plateau":
            longer = replace(old, lengthened=tuple(changes))
            last, first = _rate(old, before, was, step - 1), _rate(longer, stage, length, step)
            remarks[-1] += (
                f" At step {step:,} its learning rate goes from {last:.2g} to {first:.2g}, and then follows the "
                f"{stage.schedule} schedule of the new length."
            )
    added = new.stages[len(stages) :]
    if kept and not (changes or added):
        raise RunError(f"{kept[0]} Lengthen stage {old.stages[-1].name}, or choose another --out.")
    remarks += (f"Stage {stage.name} is added to the run." for stage in added)
    return Recipe(new.name, (*stages, *added), tuple(changes)), kept + remarks


def _rate(recipe: Recipe, stage: Stage, length: int, step: int) -> float:
    optimiser = torch.optim.SGD([torch.zeros(1)], stage.learning_rate)
    return set_rate(optimiser, recipe.scheduled(stage, length), length, step, Plateau())


def _setting(stage: Stage) -> str:
    return f"--set {stage.name}." + (f"steps={stage.steps}" if stage.steps else f"epochs={stage.epochs:g}")
