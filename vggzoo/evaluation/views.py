"""Class probabilities from one net, by the views of section 3.2."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vggzoo.data.images import Source, UnreadableImage
from vggzoo.engine.net import Net
from vggzoo.errors import SettingError

KINDS = ("single-crop", "dense", "multi-crop")
CHOICES = (*KINDS, "dense+multi-crop")
_GRID = 5


@dataclass(frozen=True)
class View:
    """One way to look at a picture, with one net at one scale."""

    net: Net
    kind: str
    short_side: int

    def __call__(self, sources: Sequence[Source]) -> Iterator[np.ndarray | UnreadableImage]:
        """Logits are averaged over a dense map's positions, and probabilities over the crops and the flip."""
        for logits in self.net.engine.run(sources, self._cut, flip=self.kind != "single-crop"):
            yield logits if isinstance(logits, UnreadableImage) else _softmax(np.stack(logits)).mean(axis=(0, 1))

    def _cut(self, source: Source) -> list[np.ndarray]:
        [pixels] = self.net.read(source, [self.short_side])
        if self.kind == "dense":
            return [pixels]
        side = self.net.config["input_size"][-1]
        shares = np.linspace(0, 1, _GRID) if self.kind == "multi-crop" else np.array([0.5])
        tops, lefts = (np.rint(shares * (length - side)).astype(int) for length in pixels.shape[:2])
        return [pixels[top : top + side, left : left + side] for top in tops for left in lefts]


def views_of(nets: Sequence[Net], kinds: str, scales: Sequence[int] | None) -> list[View]:
    """Every net with every kind and scale. The paper combines them by averaging their probabilities."""
    if kinds not in CHOICES:
        raise SettingError(f'The views must be one of {", ".join(CHOICES)}, not "{kinds}".')
    views = [
        View(net, kind, scale)
        for net in nets
        for kind in kinds.split("+")
        for scale in net.scales(scales, usual=[net.short_side])
    ]
    for view in views:
        side = view.net.config["input_size"][-1]
        if view.kind != "dense" and view.short_side < side:
            raise SettingError(
                f"A crop of {side} pixels does not fit a short side of {view.short_side}. Raise the scale."
            )
    return views


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
