"""What is compared at one layer, in plain torch. A distance is a sum of such terms.

A term first reduces two maps, (n, channels, height, width), to sums over their positions. So a large picture can be
read in parts, and `on_cpu.py` can make the same sums band by band. The gradients are written out, since the
backends run inside one of torch's operators, where autograd does not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

INPUT = "input"
"""In place of a layer's name: the picture, normalised for the net."""


@dataclass(frozen=True, eq=False)
class Term(ABC):
    layer: str
    IS_DELICATE: ClassVar[bool] = False
    """Whether it magnifies the rounding of the maps."""

    def to(self, device: torch.device) -> Self:
        values = (getattr(self, one.name) for one in fields(self))
        settings: Any = [one.to(device) if isinstance(one, Tensor) else one for one in values]
        return type(self)(*settings)

    def features(self, y: Tensor) -> Tensor:
        """All that is needed of the target's map."""
        return y

    @abstractmethod
    def sums(self, x: Tensor, features: Tensor) -> Tensor: ...

    def total(self, sums: Tensor) -> Tensor:
        """The form in which the sums of a picture's parts add up."""
        return sums

    @abstractmethod
    def distance(self, total: Tensor, positions: int) -> Tensor:
        """(n,)"""

    @abstractmethod
    def slopes(self, total: Tensor, positions: int) -> Sequence[Tensor]:
        """For x and for y, what `gradient` needs to know of the whole picture."""

    @abstractmethod
    def gradient(self, own: Tensor, other: Tensor, slope: Tensor) -> Tensor:
        """Of the distance, for one side's map."""


@dataclass(frozen=True, eq=False)
class Local(Term):
    """A mean over positions. Its sums are each position's own, (n, height, width)."""

    weight: float

    def total(self, sums: Tensor) -> Tensor:
        return sums.sum((1, 2))

    def distance(self, total: Tensor, positions: int) -> Tensor:
        return total * (self.weight / positions)

    def slopes(self, total: Tensor, positions: int) -> Sequence[Tensor]:
        return [torch.full_like(total, self.weight / positions)] * 2


@dataclass(frozen=True, eq=False)
class Difference(Local):
    power: int
    """1 for the absolute difference, 2 for its square."""

    def sums(self, x: Tensor, features: Tensor) -> Tensor:
        return _to_power(x - features, self.power).sum(1)

    def gradient(self, own: Tensor, other: Tensor, slope: Tensor) -> Tensor:
        return _slope_of_power(own - other, self.power) * slope[:, None, None, None]


@dataclass(frozen=True, eq=False)
class UnitDifference(Local):
    """LPIPS's (Zhang et al., 2018): the squared difference of the two positions' directions."""

    by_channel: Tensor
    EPSILON: ClassVar[float] = 1e-10

    def sums(self, x: Tensor, features: Tensor) -> Tensor:
        difference = x / (_norm(x) + self.EPSILON) - features / (_norm(features) + self.EPSILON)
        return (difference.square() * self.by_channel[:, None, None]).sum(1)

    def gradient(self, own: Tensor, other: Tensor, slope: Tensor) -> Tensor:
        inverse = 1 / ((norm := _norm(own)) + self.EPSILON)
        weighted = (own * inverse - other * (1 / (_norm(other) + self.EPSILON))) * self.by_channel[:, None, None]
        along = (weighted * own).sum(1, keepdim=True) * inverse / norm
        return (weighted - own * along) * (2 * inverse * slope[:, None, None, None])


@dataclass(frozen=True, eq=False)
class Gram(Term):
    """Style (Gatys et al., 2016): the difference of the Gram matrices, each divided by its map's size."""

    weight: float
    power: int

    def features(self, y: Tensor) -> Tensor:
        return y.flatten(2) @ y.flatten(2).mT / (y.shape[2] * y.shape[3])

    def sums(self, x: Tensor, features: Tensor) -> Tensor:
        return (self.features(x) - features) * (x.shape[2] * x.shape[3])

    def distance(self, total: Tensor, positions: int) -> Tensor:
        return self.weight * _to_power(total / (positions * total.shape[1]), self.power).mean((1, 2))

    def slopes(self, total: Tensor, positions: int) -> Sequence[Tensor]:
        """(n, channels, channels): the gradient is this times each position's channels."""
        size = positions * total.shape[1]
        slope = _slope_of_power(total / size, self.power) * (2 * self.weight / size / total.shape[1] ** 2)
        return slope, -slope

    def gradient(self, own: Tensor, other: Tensor, slope: Tensor) -> Tensor:
        return (own.flatten(2).mT @ slope).mT.unflatten(2, own.shape[2:])


@dataclass(frozen=True, eq=False)
class TextureAndStructure(Term):
    """DISTS's (Ding et al., 2020): how far each channel's means, and its covariance, are from agreeing.

    The sums are (n, 2, 3, channels): of the values and of their squares, for x, y and x − y.
    """

    texture: Tensor
    structure: Tensor
    """The two parts' weights, by channel."""
    gain: Tensor
    shift: Tensor
    """What is compared is map × gain + shift."""
    EPSILON: ClassVar[float] = 1e-6
    IS_DELICATE = True  # a channel that is all but dead weighs as much as any other

    def sums(self, x: Tensor, features: Tensor) -> Tensor:
        moments = zip(*(torch.var_mean(one, (2, 3), correction=0) for one in (x, features, x - features)), strict=True)
        variances, means = (torch.stack(one, 1).to(torch.float32 if x.is_mps else torch.float64) for one in moments)
        return torch.stack([means, variances + means.square()], 1) * (x.shape[2] * x.shape[3])

    def distance(self, total: Tensor, positions: int) -> Tensor:
        _, (texture, structure), _ = self._parts(total, positions)
        return (texture * self.texture + structure * self.structure).sum(1).float()

    def slopes(self, total: Tensor, positions: int) -> Sequence[Tensor]:
        """(n, 3, channels): the gradient is a + b·own + c·(own − other)."""
        (x, y, apart), (texture, structure), (of_means, of_variances) = self._parts(total, positions)
        c = self.structure * self.gain.square() * 2 / (positions * of_variances)
        b, by_mean = -c * structure, self.texture * self.gain * 2 / (positions * of_means)

        def slope(mean: Tensor, above: Tensor) -> Tensor:
            a = by_mean * (above * self.gain - (mean * self.gain + self.shift) * texture) - b * mean - c * above
            return torch.stack([a, b, c], 1).float()

        return slope(x, apart), slope(y, -apart)

    def gradient(self, own: Tensor, other: Tensor, slope: Tensor) -> Tensor:
        a, b, c = slope[..., None, None].unbind(1)
        return a + b * own + c * (own - other)

    def _parts(self, total: Tensor, positions: int) -> tuple[Sequence[Tensor], ...]:
        """The three means; 1 − the paper's two similarities; and the denominators of those."""
        means, squares = (total / positions).unbind(1)
        x_variance, y_variance, unshared = ((squares - means.square()).clamp(min=0) * self.gain.square()).unbind(1)
        x, y, apart = (means * self.gain).unbind(1)
        of_means = (x + self.shift).square() + (y + self.shift).square() + self.EPSILON
        of_variances = x_variance + y_variance + self.EPSILON
        return means.unbind(1), (apart.square() / of_means, unshared / of_variances), (of_means, of_variances)


def _to_power(difference: Tensor, power: int) -> Tensor:
    return difference.abs() if power == 1 else difference.square()


def _slope_of_power(difference: Tensor, power: int) -> Tensor:
    return difference.sign() if power == 1 else 2 * difference


def _norm(maps: Tensor) -> Tensor:
    """Never quite 0, where the root's gradient is infinite."""
    return maps.square().sum(1, keepdim=True).clamp(min=1e-24).sqrt()


@dataclass(frozen=True)
class Tap:
    """A term in its place in a plan."""

    term: Term
    step: int
    """−1 for the net's input."""
    channels: int


@dataclass(frozen=True)
class Pair:
    """A batch, and either the batch of its targets or each term's features of them."""

    x: Tensor
    y: Tensor | None
    features: list[Tensor] = field(default_factory=list)
    wanted: tuple[bool, bool] = (False, False)
    """Whether each of x and y needs a gradient."""

    @property
    def pictures(self) -> list[Tensor]:
        return [self.x] if self.y is None else [self.x, self.y]

    def __getitem__(self, some: slice) -> "Pair":
        y = self.y if self.y is None else self.y[some]
        return Pair(self.x[some], y, [one[some] for one in self.features], self.wanted)


Region = tuple[slice, slice]
BackwardPass = Callable[[Sequence[Sequence[Tensor]]], list[Tensor]]
"""From each term's slopes to the gradient of each side that is wanted."""
Read = Callable[[Pair, Sequence[Region]], AbstractContextManager[tuple[list[Tensor], BackwardPass]]]
"""A backend's forward pass. It gives each term's sums over that region of its maps, and holds its memory."""
