"""Appendix B's descriptor: a layer averaged over positions and the flip, at each scale and for each net."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from vggzoo.boxes import Box
from vggzoo.data.images import AS_SEEN, Reading, Source, UnreadableImage
from vggzoo.engine.engine import Engine
from vggzoo.engine.load import load_engine
from vggzoo.errors import SettingError, WeightsError
from vggzoo.models.registry import DEFAULT_MODEL
from vggzoo.parallel import in_step

Subject = tuple[Source, Box | None, *tuple[Any, ...]]
"""Begins with a picture and perhaps a box in it, as a job's `Item` does."""


@dataclass(frozen=True)
class Settings:
    models: Sequence[str] = (DEFAULT_MODEL,)
    """Their descriptors are stacked."""
    layer: str | None = None
    """relu7 unless named; for a model that is no VGG, its pooled features."""
    scales: Sequence[int] | None = None
    """Short sides Q; 256 unless given."""
    combine: str = "stack"
    flip: bool = True
    box: bool = False
    """Whether the descriptor of a box is stacked on that of the whole picture."""

    def __post_init__(self) -> None:
        if self.combine not in ("stack", "mean"):
            raise SettingError(f'Scales are combined by stack or mean, not by "{self.combine}".')
        if not self.models:
            raise SettingError("Name at least one model.")
        if self.scales is not None:
            scales = np.atleast_1d(self.scales).tolist()
            if not scales or not all(isinstance(scale, Integral) for scale in scales):
                raise SettingError(f"Scales are short sides in whole pixels, such as (256, 384), not {self.scales}.")
            object.__setattr__(self, "scales", tuple(scales))


class Describer:
    """Holds the nets. `usual_scales` apply where the settings name none, to the nets that take any size."""

    def __init__(
        self,
        settings: Settings,
        device: str = "auto",
        precision: str = "auto",
        usual_scales: Sequence[int] | None = None,
    ) -> None:
        self.settings = settings
        self.nets = [load_engine(name, settings.layer, device, precision) for name in settings.models]
        scaled = [net for net in self.nets if not net.fixed_size] or self.nets  # else they refuse any scales
        usual = usual_scales or (256,)
        self._scales = {net: net.scales(settings.scales if net in scaled else None, usual) for net in self.nets}
        self.scales = next((self._scales[net] for net in self.nets if not net.fixed_size), None)

    @property
    def width(self) -> int:
        stacked = self.settings.combine == "stack"
        widths = (net.channels * (len(self._scales[net]) if stacked else 1) for net in self.nets)
        return sum(widths) * (1 + self.settings.box)

    def record(self, reading: Reading) -> dict[str, Any]:
        """Everything that a descriptor depends on, apart from the picture."""
        settings = asdict(self.settings) | {"models": [net.title for net in self.nets], "scales": self.scales}
        if all(net.layer == "relu7" for net in self.nets):
            settings["layer"] = "relu7"
        return {"settings": settings, "weights": [net.record(reading) for net in self.nets]}

    def __call__(self, items: Sequence[Subject], reading: Reading = AS_SEEN) -> Iterator[np.ndarray | UnreadableImage]:
        """For each picture and box, in order, a unit vector or the reason why there is none."""
        streams = [net.run(items, partial(self._views, net, reading), flip=self.settings.flip) for net in self.nets]
        for outputs in in_step(streams):
            if errors := [one for one in outputs if isinstance(one, UnreadableImage)]:
                yield errors[0]
            else:
                yield _unit(np.concatenate([self._combine(one) for one in outputs if isinstance(one, list)]))

    def _views(self, net: Engine, reading: Reading, item: Subject) -> list[np.ndarray]:
        source, box, *_ = item
        parts = [source, _cut_out(source, box, reading) if box else source][: 1 + self.settings.box]
        return [view for part in parts for view in net.read(part, self._scales[net], reading)]

    def _combine(self, outputs: list[np.ndarray]) -> np.ndarray:
        """From each view's (flips, channels) to one net's part of the descriptor."""
        views = np.mean(outputs, axis=1)
        if not np.isfinite(views).all():
            raise WeightsError("The net's output is not finite: its weights are damaged, or its training diverged.")
        by_part = _unit(views).reshape(1 + self.settings.box, -1, views.shape[1])
        combined = by_part.mean(axis=1) if self.settings.combine == "mean" else by_part.reshape(len(by_part), -1)
        return _unit(_unit(combined).ravel())


def _cut_out(source: Source, box: Box, reading: Reading) -> Source:
    image = reading.image(source)
    left, top = max(0, math.floor(box[0])), max(0, math.floor(box[1]))
    right, bottom = min(image.width, math.ceil(box[2])), min(image.height, math.ceil(box[3]))
    if left >= right or top >= bottom:
        raise UnreadableImage(str(source), f"the box {box} lies outside its {image.width}×{image.height} pixels")
    return image.crop((left, top, right, bottom))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.finfo(np.float32).tiny)
