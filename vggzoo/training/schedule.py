"""The learning rate of each step."""

from dataclasses import dataclass, field

from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler
from torch.optim import Optimizer

from vggzoo.training.recipe import Stage


@dataclass
class Plateau:
    """Section 3.1's rule: divide the rate by 10 when validation stops improving. It is all the state a schedule has."""

    best: float | None = None
    waited: int = 0
    drops: list[int] = field(default_factory=list)
    """The first step at each lower rate."""
    exhausted: bool = False
    """It has stopped improving at the last rate too."""

    def observe(self, stage: Stage, step: int, error: float) -> None:
        if self.best is None or error < self.best - stage.min_gain:
            self.best, self.waited = error, 0
            return
        self.waited += 1
        if self.waited == stage.patience:
            self.waited, self.exhausted = 0, len(self.drops) == stage.drops
            if not self.exhausted:
                self.drops.append(step)


def set_rate(optimiser: Optimizer, stage: Stage, length: int, step: int, plateau: Plateau) -> float:
    """Give the optimiser the rate of `step`, which counts from 0 in a stage of `length` steps, and return it."""
    warmup = round(stage.warmup * length)
    first = stage.learning_rate / (warmup + 1)
    shared = {"warmup_t": warmup, "warmup_lr_init": first, "warmup_prefix": False, "t_in_epochs": False}
    if stage.schedule == "cosine":
        CosineLRScheduler(optimiser, max(2, length), **shared).step_update(step)  # type: ignore[arg-type]
    else:
        drops = plateau.drops if stage.schedule == "plateau" else [round(share * length) for share in stage.drop_at]
        counted_from_one = sorted(drop + 1 for drop in drops)
        MultiStepLRScheduler(optimiser, counted_from_one, 0.1, **shared).step_update(step)  # type: ignore[arg-type]
    return optimiser.param_groups[0]["lr"]
