"""From a net's steps to the kernels that run them, with the weights laid out as each kernel reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from vggzoo.engine.cpu.backend import CpuBackend, Kernel
from vggzoo.engine.cpu.maps import Maps, allocate
from vggzoo.engine.cpu.normalising import Normalising
from vggzoo.engine.cpu.pooling import MaxPooling, Resampling
from vggzoo.engine.cpu.sparse import WIDTH, Sparse
from vggzoo.engine.cpu.transforms import filter_transform
from vggzoo.engine.cpu.vectors import INTERLEAVED, LANES, PANEL
from vggzoo.engine.cpu.winograd import Winograd
from vggzoo.engine.plan import Convolution, Plan, Step, Stretch, stride
from vggzoo.engine.streams import Team
from vggzoo.models.vgg import LocalResponseNorm


def pack(plan: Plan, bf16: bool) -> CpuBackend:
    kernels: list[Kernel] = []
    channels, widths = len(plan.gain), []
    for index, step in enumerate(plan.steps):
        if isinstance(step, Convolution):
            widths.append(len(step.bias))
            step = step.padded(channels, -(-len(step.bias) // PANEL) * PANEL)
            channels = len(step.bias)
        last = kernels[-1] if kernels else None
        if isinstance(last, Winograd) and isinstance(step, nn.MaxPool2d) and not last.pool:
            kernels[-1] = replace(last, pool=True, ceil=step.ceil_mode)
            continue
        if isinstance(last, Winograd) and isinstance(step, LocalResponseNorm):
            kernels[-1] = replace(last, bf16=False)
        kernels.append(kernel_for(step, bf16, _span(step, plan.steps[:index], bf16)))
    return CpuBackend(plan.gain, plan.shift, kernels, widths)


def _span(step: Step, earlier: Sequence[Step], bf16: bool) -> int | None:
    """The side of a tile of inputs, if this step is to be worked in tiles."""
    if not isinstance(step, Convolution) or (step.side, step.padding) not in ((1, 0), (3, 1), (5, 2)):
        return None
    if step.side == 1:
        return None if any(isinstance(one, Stretch) for one in earlier) else 2  # fc7 and fc8 have zeros to skip
    # Eight takes a fifth fewer multiplications than six. But in bf16 its rounding errors are too large, the first layer
    # has little to multiply, and the last block's small maps would leave its tiles half empty.
    return 8 if not bf16 and earlier and stride(earlier) < 16 else 6


def kernel_for(step: Step, bf16: bool, span: int | None = None) -> Kernel:
    match step:
        case Convolution() if span:
            return _winograd(step, bf16, span)
        case Convolution(padding=0):
            return _sparse(step, bf16)
        case Stretch():
            return Resampling(step.side, step.shrink)
        case nn.MaxPool2d():
            return MaxPooling(step.ceil_mode)
        case LocalResponseNorm():
            return Normalising(step.k, step.alpha)
    return _ThroughTorch(step)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """The same memory, for torch."""
    return torch.from_numpy(array).view(torch.bfloat16 if array.dtype == np.uint16 else torch.float32)


def _winograd(layer: Convolution, bf16: bool, span: int) -> Winograd:
    outputs, inputs = layer.weight.shape[:2]
    # The picture's three channels are multiplied in fp32: it costs little, and edge filters need the digits.
    pair = 2 if bf16 and inputs % LANES == 0 else 1
    filters = allocate((outputs // PANEL, span**2, inputs // pair, PANEL, pair), np.uint16 if pair == 2 else np.float32)
    transform = torch.from_numpy(filter_transform(span, layer.side)).float()
    for packed, panel in zip(as_tensor(filters), layer.weight.split(PANEL), strict=True):
        taps = panel.reshape(PANEL, -1, pair, layer.side**2).permute(3, 1, 0, 2)
        packed.copy_((transform @ taps.flatten(1)).view(packed.shape))
    return Winograd(filters, span, span - layer.side + 1, layer.bias.numpy().copy(), layer.relu, layer.pool, bf16)


def _sparse(layer: Convolution, bf16: bool) -> Sparse:
    inputs, panels = layer.weight.shape[1], layer.weight.split(WIDTH)
    weights = allocate((len(panels), layer.side**2, inputs, WIDTH), np.uint16 if bf16 else np.float32)
    order = torch.arange(WIDTH)
    if bf16:  # the kernel's interleaving puts the channels back in order
        order = order.view(-1, len(INTERLEAVED))[:, INTERLEAVED.argsort()].flatten()
    for packed, panel in zip(as_tensor(weights), panels, strict=True):
        # The last panel repeats its last channel to fill up; those outputs are dropped.
        columns = panel.to(packed.dtype)[order.clamp(max=len(panel) - 1)].flatten(1).T.contiguous()
        packed.copy_(columns.view(inputs, -1, WIDTH).transpose(0, 1))
    return Sparse(weights, layer.bias.numpy().copy(), layer.relu)


@dataclass(frozen=True)
class _ThroughTorch:
    """For steps that none of the paper's nets has: a plugin's 7×7 filters, or another activation than ReLU."""

    step: Step
    pool: bool = False

    def __call__(self, source: Maps, team: Team) -> Maps:
        results = (self.step(as_tensor(one).float().permute(2, 0, 1)[None]) for one in source)
        return Maps.join([result[0].permute(1, 2, 0).numpy() for result in results])
