"""One or more nets as one classifier: the average of their views' probabilities (sections 4.3 and 4.4)."""

from collections.abc import Iterator, Sequence

import numpy as np
from timm.data import ImageNetInfo

from vggzoo.data.images import Source, UnreadableImage
from vggzoo.engine.net import Net
from vggzoo.errors import SettingError
from vggzoo.evaluation.views import views_of


class Fusion:
    def __init__(
        self,
        models: Sequence[str],
        views: str = "dense",
        scales: Sequence[int] | None = None,
        device: str = "auto",
        precision: str = "auto",
        as_stored: bool = False,
    ) -> None:
        self.nets = [Net(name, "fc8", device, precision, as_stored) for name in models]
        self.views = views_of(self.nets, views, scales)
        self.classes = class_names(self.nets[0])
        for net in self.nets[1:]:
            if class_names(net) != self.classes:
                raise SettingError(f"{self.nets[0].name} and {net.name} have different classes, so cannot be fused.")

    def __call__(self, sources: Sequence[Source]) -> Iterator[np.ndarray | UnreadableImage]:
        for results in zip(*(view(sources) for view in self.views), strict=True):
            errors = [result for result in results if isinstance(result, UnreadableImage)]
            yield errors[0] if errors else np.mean(np.asarray(results), axis=0)


def class_names(net: Net) -> list[str]:
    """The names that the weights carry. A thousand classes without any are ImageNet's, and others are numbered."""
    if names := net.config.get("label_names"):
        return list(names)
    if net.engine.channels == 1000:
        imagenet = ImageNetInfo()
        return [imagenet.index_to_description(index) for index in range(1000)]
    return [str(index) for index in range(net.engine.channels)]
