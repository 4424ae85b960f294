"""From a net's steps to the kernels that run them, with the weights laid out as each kernel reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.engine.cpu.backend import CpuBackend, Kernel
from vggzoo.engine.cpu.filters import pack_filters
from vggzoo.engine.cpu.isa import PANEL, NumberFormat, this_processor
from vggzoo.engine.cpu.memory import allocate
from vggzoo.engine.cpu.ops import LRN, AdaptivePooling, Maps
from vggzoo.engine.cpu.pooling import Pool
from vggzoo.engine.cpu.rounding import round_weights
from vggzoo.engine.cpu.sparse import Sparse
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.plan import Convolution, L2Pooling, Plan, Pooling, Step, Stretch, stride
from vggzoo.models.vgg import LocalResponseNorm
from vggzoo.parallel import ALONE, Team

_SCALE_FREE = Stretch | Pooling | nn.ReLU | nn.LeakyReLU | nn.Identity | nn.Dropout | nn.Dropout2d
"""Steps whose output channels grow as their input channels do."""
Gains = tuple[Tensor, Tensor]
"""What a convolution's input channels come multiplied by, and what its output channels are to be."""


def pack(plan: Plan, numbers: NumberFormat) -> CpuBackend:
    kernels: list[Kernel] = []
    units, outputs = [], []
    for index, (step, own_numbers, gains, channels) in enumerate(balanced(plan, numbers)):
        last, is_kept = kernels[-1] if kernels else None, index - 1 in plan.outputs
        if isinstance(last, Winograd) and isinstance(step, nn.MaxPool2d) and not (last.pool or is_kept):
            kernels[-1] = replace(last, pool=True, ceil=step.ceil_mode)
        else:
            span = span_for(step, plan.steps[:index], own_numbers.large_tile_blocks)
            kernels.append(kernel_for(step, own_numbers, span, gains))
            units.append(1 / gains[1][:channels].numpy())
        outputs += [len(kernels) - 1] * (index in plan.outputs)
    return CpuBackend(plan.gain, plan.shift, kernels, units, outputs)


def balanced(plan: Plan, numbers: NumberFormat) -> Iterator[tuple[Step, NumberFormat, Gains, int]]:
    """Each step in whole panels, the numbers that it may compute in, its gains, and how many channels are the net's."""
    balance = _balance(plan.steps) if numbers.rounds else {}
    gains = padded = _ones(len(plan.gain))  # of the latest convolution's channels
    is_balanced = False
    for index, step in enumerate(plan.steps):
        # Only balanced inputs can be rounded safely. The picture's are not, and edge filters need the digits too.
        before, own_numbers = padded, numbers if is_balanced else this_processor().fp32
        if isinstance(step, Convolution):
            gains, is_balanced = balance.get(index, _ones(len(step.bias))), index in balance
            padded = nn.functional.pad(gains, (0, -len(gains) % PANEL), value=1)
            step = step.padded(len(before), len(padded))
        yield step, own_numbers, (before, padded), len(gains)


def _ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.float32, device="cpu")  # whatever torch's defaults have been set to


def _balance(steps: Sequence[Step]) -> dict[int, Tensor]:
    """By step, powers of two to multiply a convolution's output channels by, and to divide the next one's weights by.

    Channels share a scale when they are rounded, and so do the weights that meet them. A channel that is large and has
    small weights, as batch norm may leave it, would cost all the others their digits. So each is brought to the size of
    its weights (Nagel et al., 2019), as far as the weights alone can tell.
    """
    convolutions = {index: step for index, step in enumerate(steps) if isinstance(step, Convolution)}
    sizes, uses, size = {}, {}, None
    for index, step in convolutions.items():  # mean squares, if all inputs were independent
        squares = torch.linalg.vector_norm(step.weight, dim=(2, 3)).double() ** 2
        size, biases = squares.sum(1) if size is None else squares @ size, step.bias.double() ** 2
        # The picture's range is unknown, but no layer is likely to be mostly its biases.
        sizes[index] = size = size * _median(biases / size).clamp(min=1) + biases * (step.bias > 0)
        uses[index] = (1 / size).nan_to_num(posinf=0) @ squares
    gains = {}
    for index, following in pairwise(convolutions):
        if all(isinstance(step, _SCALE_FREE) for step in steps[index + 1 : following]):
            powers = (uses[following] / sizes[index]).log2() / 4
            gains[index] = 2 ** (powers - _median(powers)).nan_to_num().clamp(-20, 20).round().float()
    return gains


def _median(by_channel: Tensor) -> Tensor:
    """Without the channels that are dead or unused, which may be most."""
    return by_channel.nan_to_num(torch.nan, torch.nan, torch.nan).nanmedian().nan_to_num()


def span_for(step: Step, earlier: Sequence[Step], large_tile_blocks: Sequence[int]) -> int | None:
    """The side of a tile of inputs, if this step is to be worked in tiles."""
    if not isinstance(step, Convolution) or (step.side, step.padding) not in ((1, 0), (3, 1), (5, 2)):
        return None
    if step.side == 1:
        return None if any(isinstance(one, Stretch) for one in earlier) else 2  # fc7 and fc8 have zeros to skip
    return 8 if stride(earlier).bit_length() in large_tile_blocks else 6


def kernel_for(step: Step, numbers: NumberFormat, span: int | None, gains: Gains) -> Kernel:
    match step:
        case Convolution() if span:
            return winograd_for(step, numbers, span, gains)
        case Convolution(padding=0):
            return _sparse(step, numbers, gains)
        case Convolution():
            [weight] = _panels(step, len(step.bias), gains)
            return _ThroughTorch(replace(step, weight=torch.from_numpy(weight), bias=step.bias * gains[1]))
        case Stretch():
            return AdaptivePooling(step.side, step.shrink)
        case nn.MaxPool2d():
            return Pool("max", step.ceil_mode)
        case nn.AvgPool2d(divisor_override=None):
            return Pool("mean", step.ceil_mode)
        case L2Pooling():
            return Pool("l2", step.ceil_mode, np.array(step.TAPS, np.float32), step.EPSILON * gains[0].numpy() ** 2)
        case LocalResponseNorm():
            return LRN(step.k, step.alpha)
    return _ThroughTorch(step)


def _panels(layer: Convolution, width: int, gains: Gains) -> Iterator[np.ndarray]:
    """The weights of so many outputs at a time, since a copy of all fc6's would take 400 MB."""
    for weights, after in zip(layer.weight.split(width), gains[1].split(width), strict=True):
        yield weights.numpy() * (after[:, None] / gains[0])[..., None, None].numpy()


def winograd_for(layer: Convolution, numbers: NumberFormat, span: int, gains: Gains) -> Winograd:
    filters = pack_filters(layer.weight.numpy(), gains[0].numpy(), gains[1].numpy(), span, numbers, allocate, ALONE)
    return Winograd(filters, span, span - layer.side + 1, (layer.bias * gains[1]).numpy(), layer.relu, layer.pool)


def _sparse(layer: Convolution, numbers: NumberFormat, gains: Gains) -> Sparse:
    (outputs, inputs), width = layer.weight.shape[:2], numbers.sparse_tile[1]
    weights = allocate((-(-outputs // width), layer.side**2, inputs, width), numbers.dtype)
    scales = np.ones(outputs, np.float32)
    # The kernel's interleaving puts the channels back in order.
    order = np.arange(width).reshape(-1, len(numbers.order))[:, numbers.order.argsort()].ravel()
    for index, panel in enumerate(_panels(layer, width, gains)):
        if numbers.rounds:
            panel, scales[index * width :][:width] = round_weights(panel.reshape(len(panel), -1).T)
            panel = panel.T
        # The last panel repeats its last channel to fill up; those outputs are dropped.
        columns = torch.from_numpy(panel[order.clip(max=len(panel) - 1)]).flatten(1).T.contiguous()
        torch.from_numpy(weights[index]).copy_(columns.view(inputs, -1, width).transpose(0, 1))
    return Sparse(weights, scales, (layer.bias * gains[1]).numpy(), layer.relu)


@dataclass(frozen=True)
class _ThroughTorch:
    """For steps that none of the paper's nets has: a plugin's 7×7 filters, or another activation than ReLU."""

    step: Step

    def __call__(self, source: Maps, team: Team) -> Maps:
        results = (self.step(torch.from_numpy(one).permute(2, 0, 1)[None]) for one in source)
        return Maps.join([result[0].permute(1, 2, 0).numpy() for result in results])
