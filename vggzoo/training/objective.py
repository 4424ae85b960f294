"""What the net is asked to learn, classes or boxes (appendix A): the loss, and the score on validation pictures."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from timm.data.mixup import mixup_target
from torch import Tensor
from torch.nn import functional

from vggzoo.boxes import clipped, decode, is_hit
from vggzoo.training.loader import Batch
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Stage


class Classification:
    """Softmax cross-entropy, with label smoothing and mixup where the stage asks for them."""

    error = "top1_error"
    """The score whose plateau lowers the learning rate."""

    def __init__(self, stage: Stage, pictures: Pictures) -> None:
        self._stage, self._classes = stage, len(pictures.classes)
        shares = [count / len(pictures.train) for count in Counter(s.label for s in pictures.train).values()]
        self.blind_losses = (-sum(share * math.log(share) for share in shares), math.log(self._classes))
        """The losses of a net that ignores the picture: if it knows how common each class is, and if it does not."""

    def loss(self, outputs: Tensor, batch: Batch, blend: float) -> Tensor:
        """Summed over the pictures, each of which is `blend` of itself and the rest its mirror in the batch's order."""
        targets = mixup_target(batch.labels, self._classes, blend, self._stage.label_smoothing)
        counted = batch.readable & batch.readable.flip(0) if self._stage.mixup else batch.readable
        return (functional.cross_entropy(outputs, targets, reduction="none") * counted).sum()

    def tally(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Sums that add up over batches and ranks, for `scores`."""
        hits = outputs.topk(min(5, self._classes)).indices == batch.labels[:, None]
        losses = functional.cross_entropy(outputs, batch.labels, reduction="none")
        return (torch.stack([torch.ones_like(losses), losses, ~hits[:, 0], ~hits.any(1)]) * batch.readable).sum(1)

    def scores(self, tallies: Sequence[Sequence[float]]) -> dict[str, float]:
        images, loss, top1, top5 = map(math.fsum, zip(*tallies, strict=True))
        if not images:
            return {"images": 0}
        return {"images": int(images), "loss": loss / images, "top1_error": top1 / images, "top5_error": top5 / images}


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
        answers, wrong = decode(_own(outputs, batch).cpu().numpy()), 0
        for answer, sample, frame in zip(answers, batch.samples, batch.frames, strict=True):
            if frame:
                box = clipped(answer * (frame.steps * 2) + frame.corner * 2, frame.size)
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
