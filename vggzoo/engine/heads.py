"""fc8 of a net whose head takes maxima over positions, where the paper takes the mean."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from vggzoo.engine.engine import Backend


@dataclass(frozen=True)
class MaxHead:
    """A backend that pools relu7's map as timm does, and only then applies fc8."""

    relu7: Backend
    pooling: str
    """timm's `global_pool`: it ends in max, avgmax or catavgmax."""
    weight: np.ndarray
    bias: np.ndarray | float = 0.0

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[np.ndarray]:
        """Unless `pooled`, each position has the logits that its window would have alone."""
        for maps in self.relu7.run(views, flip, pooled=False):
            mean, most = (maps.mean(axis=(1, 2)), maps.max(axis=(1, 2))) if pooled else (maps, maps)
            if self.pooling.endswith("catavgmax"):
                features = np.concatenate([mean, most], axis=-1)
            else:
                features = (mean + most) / 2 if self.pooling.endswith("avgmax") else most
            yield features @ self.weight.T + self.bias
