"""Appendix A's objective: the Euclidean loss on a box's centre and size, and the error by the simple protocol."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vggzoo.localisation import boxes
from vggzoo.localisation.scoring import is_hit
from vggzoo.training.loader import Batch
from vggzoo.training.pictures import Pictures


class Regression:
    error = "localisation_error"
    blind_losses = None

    def __init__(self, pictures: Pictures) -> None:
        self._truths = pictures.truths

    def loss(self, outputs: Tensor, batch: Batch, blend: float = 1.0) -> Tensor:
        """Summed over the samples."""
        return ((_own(outputs, batch) - batch.targets).square().sum(1) / 2 * batch.readable).sum()

    def tally(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Sums that add up over batches and ranks, for `scores`. Any true box of the sample's class will do."""
        answers, wrong = boxes.decode(_own(outputs, batch).cpu().numpy()), 0
        for answer, sample, frame in zip(answers, batch.samples, batch.frames, strict=True):
            if frame:
                box = boxes.clipped(answer * (frame.steps * 2) + frame.corner * 2, frame.size)
                wrong += not is_hit([box], self._truths[sample.path][str(sample.label)])
        return torch.stack([batch.readable.sum(), self.loss(outputs, batch), outputs.new_tensor(wrong)])

    def scores(self, tallies: Sequence[Sequence[float]]) -> dict[str, float]:
        images, loss, wrong = map(math.fsum, zip(*tallies, strict=True))
        if not images:
            return {"images": 0}
        return {"images": int(images), "loss": loss / images, "localisation_error": wrong / images}


def _own(outputs: Tensor, batch: Batch) -> Tensor:
    """(n, 4): the outputs for each sample's class, which are all of them for a shared regressor."""
    if outputs.shape[1] == 4:
        return outputs
    return outputs.unflatten(1, (-1, 4))[torch.arange(len(outputs), device=outputs.device), batch.labels]
