"""A net with its objective, optimiser and schedule: a step of SGD, a validation, and a checkpoint's tensors."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from timm.data.mixup import mixup_target
from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler
from timm.utils import ModelEmaV3, distribute_bn
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from vggzoo.boxes import clipped, decode, is_hit
from vggzoo.distributed import Ranks
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.models.layers import named_layers
from vggzoo.paper import CROP
from vggzoo.training.forward import CropNet, EngineNet, compiled, input_dtype, net_input, runs_on_engine
from vggzoo.training.init import freeze
from vggzoo.training.loader import Batch
from vggzoo.training.pictures import Pictures
from vggzoo.training.recipe import Stage

_MICRO_BATCH_OFF_GPU = 32  # a CPU gains nothing from more, and D then needs under 5 GB
_LARGEST_MAP = 2**31  # elements; cuDNN's quick kernels index with 32 bits


class Classification:
    """Softmax cross-entropy, with label smoothing and mixup where the stage asks for them."""

    errors = "top1_error", "top5_error"
    """The first one's plateau lowers the learning rate."""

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
        """(n, 6): the columns for `mean_scores`, then the predicted class and its lead over the true one."""
        best, labels = outputs.topk(min(5, self._classes)), batch.labels[:, None]
        hits, leads = best.indices == labels, best.values[:, :1] - outputs.gather(1, labels)
        losses = functional.cross_entropy(outputs, batch.labels, reduction="none")
        columns = torch.ones_like(losses), losses, ~hits[:, 0], ~hits.any(1), best.indices[:, 0], leads
        return torch.column_stack([column.float() for column in columns]) * batch.readable[:, None]


class Regression:
    errors = ("localisation_error",)
    blind_losses = None

    def __init__(self, pictures: Pictures) -> None:
        self._truths = pictures.truths

    def loss(self, outputs: Tensor, batch: Batch, blend: float = 1.0) -> Tensor:
        """Summed over the samples."""
        return self._losses(outputs, batch).sum()

    def tally(self, outputs: Tensor, batch: Batch) -> Tensor:
        """(n, 3), for `mean_scores`. Any true box of the sample's class will do."""
        answers, wrong = decode(_own(outputs, batch).cpu().numpy()), [False] * len(outputs)
        for row, (answer, sample, frame) in enumerate(zip(answers, batch.samples, batch.frames, strict=True)):
            if frame:
                box = clipped(answer * (frame.steps * 2) + frame.corner * 2, frame.size)
                wrong[row] = not is_hit([box], self._truths[sample.path][str(sample.label)])
        return torch.column_stack([batch.readable, self._losses(outputs, batch), outputs.new_tensor(wrong)])

    def _losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        return (_own(outputs, batch) - batch.targets).square().sum(1) / 2 * batch.readable


def _own(outputs: Tensor, batch: Batch) -> Tensor:
    """(n, 4): the outputs for each sample's class, which are all of them for a shared regressor."""
    if outputs.shape[1] == 4:
        return outputs
    return outputs.unflatten(1, (-1, 4))[torch.arange(len(outputs), device=outputs.device), batch.labels]


def mean_scores(objective: Classification | Regression, tallies: Sequence[Sequence[float]]) -> dict[str, float]:
    """A tally has a row for each sample: 1, its loss and its `errors`, or zeros if it could not be read."""
    images, *sums = [math.fsum(column) for column in zip(*tallies, strict=True)] or [0]
    names = ("loss", *objective.errors) if images else ()
    return {"images": int(images)} | {name: total / images for name, total in zip(names, sums, strict=False)}


class Learner:
    def __init__(
        self, model: Any, stage: Stage, pictures: Pictures, device: torch.device, precision: str, ranks: Ranks
    ) -> None:
        self._stage, self._dtype, self._ranks = stage, input_dtype(precision, device), ranks
        self.objective = Classification(stage, pictures) if stage.regress == "none" else Regression(pictures)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            torch._dynamo.config.optimize_ddp = False  # it would cut the compiled trunk into pieces
        freeze(model, stage.tune)
        model.pre_logits.drop.p = model.head.drop.p = stage.dropout
        on_engine = runs_on_engine(precision, device)
        in_torch = "bf16" if self._dtype == torch.bfloat16 else "fp32"
        self.precision = this_processor().formats[precision].name if on_engine else in_torch
        # On a CPU, torch's fused SGD takes seven times as long over weights that are channels-last.
        self._model = model.to(device, memory_format=torch.contiguous_format if on_engine else torch.channels_last)
        self._average = ModelEmaV3(model, stage.average, use_warmup=True) if stage.average else None
        net_of = partial(EngineNet, precision=precision) if on_engine else CropNet
        self._net: nn.Module = net_of(model)
        self._validated = net_of(self._average.module) if self._average else self._net
        if ranks.group:
            self._net = DistributedDataParallel(self._net, gradient_as_bucket_view=True)
        self._tuned = {name: weights for name, weights in model.named_parameters() if weights.requires_grad}
        self.optimiser = torch.optim.SGD(
            self._tuned.values(), stage.learning_rate, stage.momentum, weight_decay=stage.weight_decay, fused=True
        )
        self._mean, deviation = (255 * torch.tensor(model.pretrained_cfg[k], device=device) for k in ("mean", "std"))
        self._scale = 1 / deviation
        self._compiled_input = compiled(net_input, device)

    @property
    def result(self) -> Any:
        """The model that is validated and saved: the averaged one, if there is one."""
        return self._average.module if self._average else self._model

    def step(self, batches: Iterator[Batch], pieces: int, number: int, blend: float = 1.0) -> Tensor:
        """Learn from the next `pieces` batches. Returns this rank's share of the mean loss, without waiting for it."""
        self._net.train()
        self._model.features.train(self._stage.tune == "all")  # frozen batch norm keeps its statistics too
        self.optimiser.zero_grad()
        losses = []
        for piece, batch in enumerate(islice(batches, pieces), 1):
            x = self._compiled_input(batch.pixels, batch.flips, batch.shifts - self._mean, self._scale, self._dtype)
            if self._stage.mixup:
                x = x.flip(0).lerp(x, blend)
            early = isinstance(self._net, DistributedDataParallel) and piece < pieces
            with self._net.no_sync() if early else nullcontext():  # type: ignore[operator]
                loss = self.objective.loss(self._net(x), batch, blend) / self._stage.batch
                (loss * self._ranks.size).backward()  # the ranks' gradients are averaged, and these are shares
            losses.append(loss.detach())
        self.optimiser.step()
        if self._average:
            self._average.update(self._model, number + 1)
        return torch.stack(losses).sum()

    def agree(self) -> None:
        """Give every rank the first's batch-norm statistics, which are the ones that are saved."""
        if self._ranks.group:
            distribute_bn(self.result, self._ranks.size)

    @torch.no_grad()
    def tally(self, batch: Batch) -> Tensor:
        x = net_input(batch.pixels, batch.flips, batch.shifts - self._mean, self._scale, self._dtype)
        return self.objective.tally(self._validated.eval()(x), batch)

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.state().values()]).all())

    def state(self) -> dict[str, Tensor]:
        state = self._model.state_dict(prefix="model.")
        if self._average:
            state |= self._average.module.state_dict(prefix="average.")
        for name, weights in self._tuned.items():
            if (momentum := self.optimiser.state[weights].get("momentum_buffer")) is not None:
                state[f"momentum.{name}"] = momentum
        return state

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, weights in self._tuned.items():
            if f"momentum.{name}" in saved:  # the fused optimiser needs it laid out as the weights are
                self.optimiser.state[weights]["momentum_buffer"] = torch.empty_like(weights)
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])


def fitting_batch(model: Any, device: torch.device, dtype: torch.dtype) -> int:
    """How many crops can go through `model` together in the memory that the device has free."""
    if device.type != "cuda":
        return _MICRO_BATCH_OFF_GPU
    maps, side, channels = [], CROP, 3
    for name, layer in named_layers(model).items():
        side //= 2 if isinstance(layer, nn.MaxPool2d) else 1
        channels = layer.out_channels if isinstance(layer, nn.Conv2d) else channels
        if name.startswith(("conv", "bn", "lrn")):
            maps.append(side**2 * channels * (8 if name.startswith("lrn") else 1))
    torch.cuda.empty_cache()
    # Beside the weights come their gradients, momentum, average, bf16 copies and the buckets that ranks exchange.
    free = 0.8 * torch.cuda.mem_get_info(device)[0] - 6 * sum(weights.nbytes for weights in model.parameters())
    return max(1, min(int(free / ((sum(maps) + 2 * max(maps)) * dtype.itemsize)), _LARGEST_MAP // max(maps)))


@dataclass
class Plateau:
    """Section 3.1's rule: divide the rate by 10 when validation stops improving. It is all the state a schedule has."""

    best: float | None = None
    waited: int = 0
    drops: list[int] = field(default_factory=list)
    """The first step at each lower rate."""
    exhausted: bool = False
    """It has stopped improving at the last rate too."""

    def observe(self, stage: Stage, step: int, error: float) -> None:
        if self.best is None or error < self.best - stage.min_gain:
            self.best, self.waited = error, 0
            return
        self.waited += 1
        if self.waited == stage.patience:
            self.waited, self.exhausted = 0, len(self.drops) == stage.drops
            if not self.exhausted:
                self.drops.append(step)


def set_rate(optimiser: Optimizer, stage: Stage, length: int, step: int, plateau: Plateau) -> float:
    """Give the optimiser the rate of `step`, which counts from 0 in a stage of `length` steps, and return it."""
    warmup = round(stage.warmup * length)
    first = stage.learning_rate / (warmup + 1)
    shared = {"warmup_t": warmup, "warmup_lr_init": first, "warmup_prefix": False, "t_in_epochs": False}
    if stage.schedule == "cosine":
        CosineLRScheduler(optimiser, max(2, length), **shared).step_update(step)  # type: ignore[arg-type]
    else:
        drops = plateau.drops if stage.schedule == "plateau" else [round(share * length) for share in stage.drop_at]
        counted_from_one = sorted(drop + 1 for drop in drops)
        MultiStepLRScheduler(optimiser, counted_from_one, 0.1, **shared).step_update(step)  # type: ignore[arg-type]
    return optimiser.param_groups[0]["lr"]
