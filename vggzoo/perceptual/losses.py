"""LPIPS, DISTS and the VGG loss, as torch modules."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.engine.autograd import RangeChecking
from vggzoo.engine.build import digest
from vggzoo.engine.lower import plan_for
from vggzoo.engine.plan import L2Pooling, channels_after, stride
from vggzoo.errors import DataError, SettingError
from vggzoo.models.layers import UNTRAINED, input_statistics, is_untrained, layers_through
from vggzoo.models.load import load_through
from vggzoo.perceptual.measure import Measure
from vggzoo.perceptual.terms import INPUT, Difference, Gram, Tap, Term, TextureAndStructure, UnitDifference

LEAST_SIDE = 32
_NET, _LAYERS = "vgg_d_repro.tv_in1k", ("relu1_2", "relu2_2", "relu3_3", "relu4_3", "relu5_3")
"""What the weights of LPIPS and of DISTS were learnt on."""
_WIDE = 100  # a range in which 0–1 is black
_FAR, _VERY_FAR = (0.5, 0.01), (10, 0.5)
"""For a target, and for the other batch: at most so many widths of the range outside it, but for this share."""


@dataclass(frozen=True, eq=False)
class Target:
    """The features of fixed pictures, which the loss that made them takes in the pictures' place."""

    features: list[Tensor]
    count: int
    size: tuple[int, ...] | None
    """The height and width that a batch must have. A style alone suits any."""
    made_by: str
    """All of the loss that they depend on."""

    def to(self, device: torch.device | str) -> "Target":
        return replace(self, features=[one.to(device) for one in self.features])


class _Loss(RangeChecking):
    """It has no parameters and no buffers, so nothing that is done to a module that holds it can change it."""

    def __init__(
        self, model: Any, terms: Sequence[Term], input_range: Any, precision: str, pooling: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.input_range = low, high = _checked_range(input_range)
        names = sorted({term.layer for term in terms} - {INPUT}, key=lambda name: len(layers_through(model, name)))
        with torch.device("cpu"), torch.inference_mode(False):
            plan = plan_for(model, names, pooling)  # which takes 0–255
            gain = plan.gain * np.float32(255 / (high - low))
            plan = replace(plan, gain=gain, shift=plan.shift - np.float32(low) * gain, steps=deepcopy(plan.steps))
        for step in plan.steps:
            if getattr(step, "inplace", False):  # it would overwrite the layer before it
                step.inplace = False  # type: ignore[union-attr]
        steps = dict(zip(names, plan.outputs, strict=True)) | {INPUT: -1}
        channels = {name: channels_after(plan.steps[: at + 1]) if at >= 0 else 3 for name, at in steps.items()}
        self._measure = Measure(plan, [Tap(term, steps[term.layer], channels[term.layer]) for term in terms], precision)
        self._least_side, self._config = max(LEAST_SIDE, stride(plan.steps)), dict(model.pretrained_cfg)
        values = [one for part in (*plan.steps, *terms) for one in vars(part).values()]
        self._sha256 = digest({str(at): one for at, one in enumerate(values) if isinstance(one, Tensor)})
        kinds = [type(part).__name__ for part in (*plan.steps, *terms)]
        self._settings = repr((self._sha256, self.input_range, kinds, [term.layer for term in terms]))

    def extra_repr(self) -> str:
        return f"input_range={self.input_range}, precision={self._measure.precision!r}"

    def forward(self, x: Tensor, y: Tensor | Target) -> Tensor:
        """Float32 (n,): the distance of each picture of `x` from its target in `y`, or from the only one there.

        Both are (n, 3, height, width) in RGB or (n, 1, height, width) in grey, and either may need a gradient.
        """
        if not isinstance(y, Target):
            return self._measure(*self._checked_pair(x, y), [])
        if y.made_by != self._settings:
            raise SettingError("This target was made by another loss. Make it with this one's target().")
        x = self._checked(x, "x")
        _check_alike(x, y.count, y.size or x.shape[2:], y.features[0].device)
        self._check_ranges(other=x)
        return self._measure(x, None, [one.expand(x.shape[0], *one.shape[1:]) for one in y.features])

    def target(self, y: Tensor) -> Target:
        """The features of `y`, computed once, to give in its place. They take about 500 bytes a pixel."""
        self._check_ranges(target=(y := self._checked(y, "y").detach()))
        has_content = not all(isinstance(tap.term, Gram) for tap in self._measure.taps)
        return Target(self._measure.features(y), len(y), tuple(y.shape[2:]) if has_content else None, self._settings)

    def record(self, device: torch.device) -> dict[str, Any]:
        """What its values on that device depend on, and where its weights come from."""
        return {
            "name": ".".join(filter(None, map(self._config.get, ("architecture", "tag")))),
            "origin": self._config.get("description") or self._config.get("hf_hub_id"),
            "licence": self._config.get("license"),
            "sha256": self._sha256,
            "precision": self._measure.backend(device).precision if self._measure.has_backends else "fp32",
            "device": device.type,
        }

    def _checked(self, batch: Tensor, name: str) -> Tensor:
        if not isinstance(batch, Tensor):
            raise DataError(f"{name} must be a tensor of (n, 3, height, width), not a {type(batch).__name__}.")
        if batch.ndim != 4 or batch.shape[1] not in (1, 3):
            hint = " Add an axis with [None]." if batch.ndim == 3 else ""
            hint += " Move the channels with movedim(-1, -3)." if batch.shape[-1:] in ((1,), (3,)) else ""
            raise DataError(f"{name} must be (n, 1 or 3, height, width), not {tuple(batch.shape)}.{hint}")
        if not batch.shape[0]:
            raise DataError(f"{name} is an empty batch.")
        if min(batch.shape[2:]) < self._least_side:
            raise DataError(f"{name} has {_size(batch.shape[2:])} pixels, and needs {self._least_side} a side.")
        return (batch if batch.dtype == torch.uint8 else batch.float()).expand(-1, 3, -1, -1)

    def _checked_pair(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self._checked(x, "x"), self._checked(y, "y")
        _check_alike(x, y.shape[0], y.shape[2:], y.device)
        self._check_ranges(*((x, y) if y.requires_grad and not x.requires_grad else (y, x)))
        return x, y.expand_as(x)

    def _check_ranges(self, target: Tensor | None = None, other: Tensor | None = None) -> None:
        """A batch that is being learnt may lie anywhere."""
        low, high = self.input_range
        is_covered, width = low <= 0 and high >= 255, high - low
        batches = [
            (one, widths * width, most)
            for one, (widths, most) in ((target, _FAR), (other, _VERY_FAR))
            if not (one is None or one.requires_grad or (is_covered and one.dtype == torch.uint8))
        ]

        def is_wrong() -> Tensor:
            outside = [((one < low - by) | (one > high + by), most) for one, by, most in batches]
            return torch.stack([mask.count_nonzero() > most * mask.numel() for mask, most in outside]).any()

        if batches:
            message = (
                f"The pictures lie far outside input_range=({low:g}, {high:g}). Give the values that black and white "
                "have in both batches, such as (0, 1), (-1, 1) or (0, 255), and do not normalise them for ImageNet."
            )
            self._refuse_if(is_wrong, batches[0][0].device, DataError, message)
        is_first = not torch.compiler.is_compiling() and self._batches <= 1  # a graph cannot count
        if is_first and width >= _WIDE and target is not None and target.is_floating_point():
            message = f"The first target lies between 0 and 1, where input_range=({low:g}, {high:g}) has only black."
            self._refuse_if(lambda: _looks_like_unit_range(target), target.device, DataError, message)


class LPIPS(_Loss):
    """The learned perceptual image patch similarity (Zhang et al., 2018), version 0.1 on VGG-16.

    Args:
        input_range: The values of black and of white, such as (0, 1) or (-1, 1).
        precision: "auto" for the quickest that stays within 2e-4 of the authors' values, "fp32" or "bf16".

    Example:
        >>> distances = vggzoo.LPIPS(input_range=(0, 1))(torch.rand(2, 3, 64, 64), torch.rand(2, 3, 64, 64))
    """

    def __init__(self, *, input_range: tuple[float, float], precision: str = "auto") -> None:
        learnt = _learnt("lpips", "lpips/weights/v0.1/vgg.pth")
        terms = [UnitDifference(name, 1, learnt[f"lin{at}.model.1.weight"]) for at, name in enumerate(_LAYERS)]
        super().__init__(load_through(_NET, _LAYERS), terms, input_range, precision)

    def heat_map(self, x: Tensor, y: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Where they differ, without a gradient: (n, height, width), or of that `size`. Its mean is about theirs."""
        x, y = self._checked_pair(x, y)
        height, width = size = size or (x.shape[2], x.shape[3])
        total = torch.zeros(len(x), 1, height, width, dtype=torch.float32, device=x.device)
        for one in self._measure.heat_maps(x, y):
            total += nn.functional.interpolate(one[:, None], size, mode="bilinear", antialias=width < one.shape[2])
        return total[:, 0]


class DISTS(_Loss):
    """Deep image structure and texture similarity (Ding et al., 2020), of the pictures as they are: none is resized.

    Args:
        input_range: The values of black and of white, such as (0, 1) or (-1, 1).
        precision: "auto" for the quickest that stays within 2e-4 of the authors' values, "fp32" or "bf16".

    Example:
        >>> distances = vggzoo.DISTS(input_range=(0, 1))(torch.rand(2, 3, 64, 64), torch.rand(2, 3, 64, 64))
    """

    def __init__(self, *, input_range: tuple[float, float], precision: str = "auto") -> None:
        learnt, model = _learnt("DISTS_pytorch", "DISTS_pytorch/weights.pt"), load_through(_NET, _LAYERS)
        weights = torch.stack([learnt["alpha"], learnt["beta"]])
        by_layer = (weights / weights.sum()).split((3, 64, 128, 256, 512, 512), dim=1)
        mean, std = weights.new_tensor(input_statistics(model))
        unchanged = std.new_ones(1), std.new_zeros(1)
        scalings = [(std, mean), *[unchanged] * len(_LAYERS)]  # the first gives the picture in 0–1
        each = zip((INPUT, *_LAYERS), by_layer, scalings, strict=True)
        terms = [TextureAndStructure(name, alpha, beta, gain, shift) for name, (alpha, beta), (gain, shift) in each]
        super().__init__(model, terms, input_range, precision, L2Pooling())


class PerceptualLoss(_Loss):
    """The VGG loss: a weighted sum of the mean differences of some layers' maps, and of some layers' Gram matrices.

    Args:
        model: A model's name, or a VGG from `timm.create_model`, whose weights are taken as they are now.
        content, style: Weights by the paper's names for layers: `conv5_4` is before its ReLU, and `relu5_4` after.
            A Gram matrix is divided by its map's channels × height × width.
        distance: "l1" for the mean absolute difference, "l2" for the mean squared one.
        input_range: The values of black and of white, such as (0, 1) or (-1, 1).
        pooling: "avg" puts average pooling in the place of the net's own.
        precision: "auto" for the quickest that keeps the gradient's direction, "fp32" or "bf16".
        allow_untrained: Whether it takes weights that were never trained.

    Example:
        >>> loss = vggzoo.PerceptualLoss("vgg_d_repro", content={"relu2_2": 1.0}, input_range=(0, 1))
        >>> loss(torch.rand(2, 3, 64, 64, requires_grad=True), torch.rand(2, 3, 64, 64)).mean().backward()
    """

    def __init__(
        self,
        model: Any,
        content: Mapping[str, float] | None = None,
        style: Mapping[str, float] | None = None,
        distance: Literal["l1", "l2"] = "l1",
        *,
        input_range: tuple[float, float],
        pooling: Literal["max", "avg"] = "max",
        precision: str = "auto",
        allow_untrained: bool = False,
    ) -> None:
        power = _choice("distance", distance, {"l1": 1, "l2": 2})
        content, style = _checked_weights("content", content), _checked_weights("style", style)
        if not (content or style):
            raise SettingError('Give a weight to at least one layer, as in content={"relu3_3": 1.0}.')
        model = load_through(model, [*content, *style]) if isinstance(model, str | Path) else model
        terms = [
            *(Difference(name, weight / _channels(model, name), power) for name, weight in content.items()),
            *(Gram(name, weight, power) for name, weight in style.items()),
        ]
        ceil = any(getattr(module, "ceil_mode", False) for module in model.modules())
        replacement = _choice("pooling", pooling, {"max": None, "avg": nn.AvgPool2d(2, ceil_mode=ceil)})
        super().__init__(model, terms, input_range, precision, replacement)
        if not allow_untrained and is_untrained(model.features):
            raise SettingError(UNTRAINED)

    def target(self, y: Tensor, style: Tensor | None = None) -> Target:
        """The features of `y`, computed once, to give in its place. The Gram matrices are `style`'s, of any size."""
        content = super().target(y)
        if style is None:
            return content
        styled = super().target(style)
        if 1 < content.count != styled.count > 1:
            raise DataError(f"There are {content.count} pictures and {styled.count} styles. Give one, or one for each.")
        each = zip(self._measure.taps, content.features, styled.features, strict=True)
        features = [of_style if isinstance(tap.term, Gram) else own for tap, own, of_style in each]
        return replace(content, features=features, count=max(content.count, styled.count))


def _looks_like_unit_range(batch: Tensor) -> Tensor:
    """Fractions, and none beyond ±1. Later in a run, that may be a dark crop."""
    return (batch.abs().max() <= 1) & (batch.frac().count_nonzero() > batch.numel() / 10)


def _learnt(package: str, file: str) -> dict[str, Tensor]:
    """The authors' weights, from their own package, which is not imported."""
    state = torch.load(str(distribution(package).locate_file(file)), map_location="cpu", weights_only=True)
    return {name: one.detach().flatten() for name, one in state.items()}


def _channels(model: Any, name: str) -> int:
    return len(list(nn.ModuleDict(layers_through(model, name)).parameters())[-1])


def _choice(name: str, given: str, choices: Mapping[str, Any]) -> Any:
    if given not in list(choices):
        raise SettingError(f"{name} must be {' or '.join(map(repr, choices))}, not {given!r}.")
    return choices[given]


def _checked_weights(name: str, weights: Any) -> dict[str, float]:
    try:
        checked = {layer: float(weight) for layer, weight in (weights or {}).items()}
    except (AttributeError, TypeError, ValueError):
        checked = {"": math.nan}
    if not all(isinstance(layer, str) and math.isfinite(weight) for layer, weight in checked.items()):
        raise SettingError(f'{name} takes a weight for each layer, as in {{"relu3_3": 1.0}}, not {weights!r}.')
    return checked


def _checked_range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise SettingError(f"input_range takes the values of black and of white, such as (0, 1), not {given!r}.")
    return low, high


def _check_alike(x: Tensor, count: int, size: Sequence[int], device: torch.device) -> None:
    if tuple(size) != x.shape[2:]:
        raise DataError(f"x has {_size(x.shape[2:])} pixels and its target {_size(size)}. Crop or resize one of them.")
    if count != 1 and count != x.shape[0]:
        raise DataError(f"x has {len(x)} pictures and there are {count} targets. Give one, or one for each.")
    if device != x.device:
        raise DataError(f"x is on {x.device} and its target on {device}. Move one of them.")


def _size(sides: Sequence[int]) -> str:
    return f"{sides[1]}×{sides[0]}"
