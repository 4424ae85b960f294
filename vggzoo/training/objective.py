"""What the net is asked to learn: the targets, the loss, and the score on validation pictures."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from timm.data.mixup import mixup_target
from torch import Tensor
from torch.nn import functional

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
