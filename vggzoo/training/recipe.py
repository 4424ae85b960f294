"""A recipe: everything that decides a run, but for the data and the seed."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vggzoo.weights.record import CROP

FORMAT = 1


def _within(default: Any, least: float, most: float = 10**9) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class Stage:
    """One run of SGD. The defaults are the paper's where it gives a figure; docs/training.md explains each key."""

    name: str
    model: str = "vgg_d_repro"
    start: Literal["random", "pretrained", "previous", "shallower"] = "random"
    init: Literal["normal", "glorot", "kaiming"] = "normal"
    tune: Literal["all", "fc", "fc8"] = "all"
    objects: Literal["none", "largest", "all"] = "none"
    regress: Literal["none", "shared", "per-class"] = "none"

    short_side: tuple[int, ...] = _within((256,), CROP, 2048)
    flip: bool = True
    colour_shift: float = _within(0.1, 0, 1)
    standardise: bool = False

    batch: int = _within(256, 1, 2**20)
    learning_rate: float = _within(0.01, 0)
    momentum: float = _within(0.9, 0, 0.9999)
    weight_decay: float = _within(5e-4, 0, 1)
    dropout: float = _within(0.5, 0, 0.99)
    label_smoothing: float = _within(0.0, 0, 0.99)
    mixup: float = _within(0.0, 0)
    average: float = _within(0.0, 0, 0.999999)

    epochs: float = _within(74.0, 0)
    steps: int = _within(0, 0)
    schedule: Literal["plateau", "fixed", "cosine"] = "plateau"
    warmup: float = _within(0.0, 0, 1)
    drops: int = _within(3, 0)
    patience: int = _within(3, 1)
    min_gain: float = _within(0.001, 0, 1)
    drop_at: tuple[float, ...] = _within((0.5, 0.75, 0.9), 0, 1)
    validate_every: float = _within(1.0, 0.001)

    @property
    def test_side(self) -> int:
        """Section 4.1: Q = S, or the middle of the range for a jittered net."""
        return (self.short_side[0] + self.short_side[-1]) // 2

    def length(self, pictures: int) -> int:
        """The steps that the stage takes, unless a plateau ends it sooner."""
        return self.steps or (self._steps_in(self.epochs, pictures) if self.epochs else 0)

    def interval(self, pictures: int) -> int:
        """The steps between validations."""
        return self._steps_in(self.validate_every, pictures)

    def _steps_in(self, epochs: float, pictures: int) -> int:
        return max(1, round(epochs * pictures / self.batch))


@dataclass(frozen=True)
class Recipe:
    name: str
    stages: tuple[Stage, ...]

    @property
    def objects(self) -> str:
        """Which of a picture's boxes are samples. All stages agree on it."""
        return self.stages[0].objects
