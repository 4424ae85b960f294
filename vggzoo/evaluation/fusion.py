"""One or more nets as one classifier: the average of their views' probabilities (sections 4.3 and 4.4)."""

from collections.abc import Iterator, Sequence

import numpy as np

from vggzoo.data.images import Source, UnreadableImage
from vggzoo.data.reading import AS_SEEN, Reading
from vggzoo.engine.net import Net
from vggzoo.engine.streams import in_step
from vggzoo.errors import SettingError
from vggzoo.evaluation.classes import is_regressor, labels_of, spelt_out
from vggzoo.evaluation.views import views_of


class Fusion:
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
        self.nets = [Net(name, "fc8", device, precision) for name in models]
        self.views = views_of(self.nets, views, scales, reading)
        first, self.width = self.nets[0], self.nets[0].engine.channels
        self.labels = labels_of(first.config, self.width)
        """What a data set calls each output's class. None if the weights do not say."""
        for net in self.nets:
            labels = labels_of(net.config, net.engine.channels)
            if is_regressor(labels):
                raise SettingError(
                    f"{net.name} gives boxes, not classes. Use `vggzoo localise --run`, or the classifier inside it."
                )
            if (labels, net.engine.channels) != (self.labels, self.width):
                raise SettingError(f"{first.name} and {net.name} have different classes, so cannot be fused.")
        self.classes = [spelt_out(str(label)) for label in self.labels or range(self.width)]
        """What a person calls it."""

    def __call__(self, sources: Sequence[Source]) -> Iterator[np.ndarray | UnreadableImage]:
        for results in in_step(view(sources) for view in self.views):
            errors = [result for result in results if isinstance(result, UnreadableImage)]
            yield errors[0] if errors else np.mean(np.asarray(results), axis=0)
