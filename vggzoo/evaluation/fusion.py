"""Class probabilities by the views of section 3.2, and their average over scales and nets (sections 4.3 and 4.4)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vggzoo.data.images import AS_SEEN, Reading, Source, UnreadableImage
from vggzoo.engine.engine import Engine
from vggzoo.engine.load import load_engine
from vggzoo.errors import SettingError, WeightsError
from vggzoo.metrics import softmax
from vggzoo.models.outputs import is_regressor, labels_of, spelt_out
from vggzoo.parallel import in_step

KINDS = ("single-crop", "dense", "multi-crop")
CHOICES = (*KINDS, "dense+multi-crop")
_GRID = 5


class Fusion:
    """One or more nets as one classifier, by the mean of their views' probabilities.

    Args:
        models: Names, as `--model` takes them.
        views: "dense", "single-crop", "multi-crop" or "dense+multi-crop".
        scales: Short sides. By default the one that suits each model.

    Example:
        >>> [probabilities] = Fusion(["vgg_d_repro"])(["photo.jpg"])  # or an `UnreadableImage`
    """

    def __init__(
        self,
        models: Sequence[str],
        views: str = "dense",
        scales: Sequence[int] | None = None,
        device: str = "auto",
        precision: str = "auto",
        reading: Reading = AS_SEEN,
    ) -> None:
        if not models:
            raise SettingError("Name at least one model.")
        self.nets = [load_engine(name, "fc8", device, precision) for name in models]
        self.views = views_of(self.nets, views, scales, reading)
        first, self.width = self.nets[0], self.nets[0].channels
        self.labels = labels_of(first.config, self.width)
        """What a data set calls each output's class. None if the weights do not say."""
        for net in self.nets:
            labels = labels_of(net.config, net.channels)
            if is_regressor(labels):
                raise SettingError(
                    f"{net.name} gives boxes, not classes. Use `vggzoo localise --run`, or the classifier inside it."
                )
            if (labels, net.channels) != (self.labels, self.width):
                raise SettingError(f"{first.name} and {net.name} have different classes, so cannot be fused.")
        self.classes = [spelt_out(str(label)) for label in self.labels or range(self.width)]
        """What a person calls it."""

    def __call__(self, sources: Sequence[Source]) -> Iterator[np.ndarray | UnreadableImage]:
        for results in in_step(view(sources) for view in self.views):
            errors = [result for result in results if isinstance(result, UnreadableImage)]
            yield errors[0] if errors else np.mean(np.asarray(results), axis=0)


@dataclass(frozen=True)
class View:
    """One way to look at a picture, with one net at one scale."""

    net: Engine
    kind: str
    short_side: int
    reading: Reading = AS_SEEN

    def __post_init__(self) -> None:
        side = max(self.net.crop)
        if self.kind != "dense" and self.short_side < side and not self._is_timms:
            raise SettingError(
                f"A crop of {side} pixels does not fit a short side of {self.short_side}. Raise the scale."
            )
        if self.kind == "multi-crop" and self.net.fixed_size:
            raise SettingError(f"{self.net.name} takes pictures of one size only, so has no crops to choose from.")

    @property
    def _is_timms(self) -> bool:
        """Whether timm's transform makes the view. Models that are no VGG have their published figures by it."""
        net = self.net
        own_crop = self.kind == "single-crop" and not net.is_vgg and self.short_side == net.short_side_for_crops
        return net.fixed_size or own_crop

    def record(self) -> dict[str, Any]:
        """Everything that the probabilities depend on, apart from the picture."""
        cut = self.net.data_config if self._is_timms else None if self.kind == "dense" else list(self.net.crop)
        return {"kind": self.kind, "short_side": self.short_side, "cut": cut, "weights": self.net.record(self.reading)}

    def __call__(self, sources: Sequence[Source]) -> Iterator[np.ndarray | UnreadableImage]:
        """Logits are averaged over a dense map's positions, and probabilities over the crops and the flip."""
        for logits in self.outputs(sources, flip=self.kind != "single-crop"):
            yield logits if isinstance(logits, UnreadableImage) else softmax(logits).mean(axis=(0, 1))

    def outputs(
        self, sources: Sequence[Source], *, flip: bool, pooled: bool = True
    ) -> Iterator[np.ndarray | UnreadableImage]:
        """fc8 for each picture: (crops, flips, outputs) or, unless `pooled`, (crops, flips, height, width, outputs)."""
        for result in self.net.run(sources, self._cut, flip=flip, pooled=pooled):
            if isinstance(result, UnreadableImage):
                yield result
            elif np.isfinite(outputs := np.stack(result)).all():
                yield outputs
            else:
                raise WeightsError(f"The output of {self.net.name} is not finite: its weights are damaged.")

    def _cut(self, source: Source) -> list[np.ndarray]:
        if self._is_timms:
            return [self.net.read_as_timm(source, self.reading)]
        [pixels] = self.net.read(source, [self.short_side], self.reading)
        if self.kind == "dense":
            return [pixels]
        height, width = self.net.crop
        tops, lefts = (crop_starts(self.kind, slack) for slack in np.subtract(pixels.shape[:2], (height, width)))
        return [pixels[top : top + height, left : left + width] for top in tops for left in lefts]


def crop_starts(kind: str, slack: int) -> np.ndarray:
    """Where the crops begin along a side that is `slack` pixels longer than they are."""
    shares = np.linspace(0, 1, _GRID) if kind == "multi-crop" else np.array([0.5])
    return np.rint(shares * slack).astype(int)


def views_of(
    nets: Sequence[Engine], kinds: str, scales: Sequence[int] | None, reading: Reading = AS_SEEN
) -> list[View]:
    """Every net with every kind and scale. The paper combines them by averaging their probabilities."""
    if kinds not in CHOICES:
        raise SettingError(f'The views must be one of {", ".join(CHOICES)}, not "{kinds}".')
    return [
        View(net, kind, scale, net.as_trained(reading))
        for net in nets
        for kind in kinds.split("+")
        for scale in net.scales(scales, usual=[_usual_side(net, kind)])
    ]


def _usual_side(net: Engine, kind: str) -> int:
    if kind == "dense":
        return net.short_side
    # timm pads a crop that is larger than the picture, as a few models ask. A grid of crops has to fit.
    return net.short_side_for_crops if kind == "single-crop" else max(net.short_side_for_crops, *net.crop)
