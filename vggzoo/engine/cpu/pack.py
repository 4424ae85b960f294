"""From a net's steps to the kernels that run them, with the weights laid out as each kernel reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from vggzoo.engine.cpu.backend import CpuBackend, Kernel
from vggzoo.engine.cpu.isa import FP32, InstructionSet, NumberFormat, format_of
from vggzoo.engine.cpu.ops import LRN, AdaptivePooling, Maps, MaxPooling, allocate
from vggzoo.engine.cpu.simd import LANES
from vggzoo.engine.cpu.sparse import Sparse
from vggzoo.engine.cpu.winograd import Winograd, filter_transform
from vggzoo.engine.plan import Convolution, Plan, Step, Stretch, stride
from vggzoo.models.vgg import LocalResponseNorm
from vggzoo.parallel import Team


def pack(plan: Plan, isa: InstructionSet, numbers: NumberFormat) -> CpuBackend:
    kernels: list[Kernel] = []
    channels, panel, widths, outputs = len(plan.gain), isa.product_tile[1], [], []
    for index, step in enumerate(plan.steps):
        if isinstance(step, Convolution):
            width, step = len(step.bias), step.padded(channels, -(-len(step.bias) // panel) * panel)
            channels = len(step.bias)
        last, is_kept = kernels[-1] if kernels else None, index - 1 in plan.outputs
        if isinstance(last, Winograd) and isinstance(step, nn.MaxPool2d) and not (last.pool or is_kept):
            kernels[-1] = replace(last, pool=True, ceil=step.ceil_mode)
        else:
            if isinstance(last, Winograd) and isinstance(step, LocalResponseNorm):
                kernels[-1] = replace(last, output=FP32.dtype.name)
            kernels.append(kernel_for(step, isa, numbers, _span(step, plan.steps[:index], numbers)))
            widths.append(width)
        outputs += [len(kernels) - 1] * (index in plan.outputs)
    return CpuBackend(plan.gain, plan.shift, kernels, widths, outputs)


def _span(step: Step, earlier: Sequence[Step], numbers: NumberFormat) -> int | None:
    """The side of a tile of inputs, if this step is to be worked in tiles."""
    if not isinstance(step, Convolution) or (step.side, step.padding) not in ((1, 0), (3, 1), (5, 2)):
        return None
    if step.side == 1:
        return None if any(isinstance(one, Stretch) for one in earlier) else 2  # fc7 and fc8 have zeros to skip
    # Eight takes a fifth fewer multiplications than six. But the first layer has little to multiply, and the last
    # block's small maps would leave its tiles half empty.
    return numbers.widest_tile if earlier and stride(earlier) < 16 else 6


def kernel_for(step: Step, isa: InstructionSet, numbers: NumberFormat, span: int | None = None) -> Kernel:
    match step:
        case Convolution() if span:
            return _winograd(step, *isa.product_tile, numbers, span)
        case Convolution(padding=0):
            return _sparse(step, *isa.sparse_tile, numbers)
        case Stretch():
            return AdaptivePooling(step.side, step.shrink)
        case nn.MaxPool2d():
            return MaxPooling(step.ceil_mode)
        case LocalResponseNorm():
            return LRN(step.k, step.alpha)
    return _ThroughTorch(step)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """The same memory, for torch."""
    return torch.from_numpy(array).view(getattr(torch, format_of(array).torch_name))


def _winograd(layer: Convolution, rows: int, width: int, numbers: NumberFormat, span: int) -> Winograd:
    outputs, inputs = layer.weight.shape[:2]
    # The picture's three channels are multiplied in fp32: it costs little, and edge filters need the digits.
    own = FP32 if inputs % LANES else numbers
    filters = allocate((outputs // width, span**2, inputs // own.per_lane, width, own.per_lane), own.dtype)
    transform = torch.from_numpy(filter_transform(span, layer.side)).float()
    for packed, panel in zip(as_tensor(filters), layer.weight.split(width), strict=True):
        taps = panel.reshape(width, -1, own.per_lane, layer.side**2).permute(3, 1, 0, 2)
        packed.copy_((transform @ taps.flatten(1)).view(packed.shape))
    bias = layer.bias.numpy().copy()
    return Winograd(filters, rows, span, span - layer.side + 1, bias, layer.relu, layer.pool, numbers.dtype.name)


def _sparse(layer: Convolution, group: int, width: int, numbers: NumberFormat) -> Sparse:
    inputs, panels = layer.weight.shape[1], layer.weight.split(width)
    weights = allocate((len(panels), layer.side**2, inputs, width), numbers.dtype)
    # The kernel's interleaving puts the channels back in order.
    order = torch.arange(width).view(-1, len(numbers.order))[:, numbers.order.argsort()].flatten()
    for packed, panel in zip(as_tensor(weights), panels, strict=True):
        # The last panel repeats its last channel to fill up; those outputs are dropped.
        columns = panel.to(packed.dtype)[order.clamp(max=len(panel) - 1)].flatten(1).T.contiguous()
        packed.copy_(columns.view(inputs, -1, width).transpose(0, 1))
    return Sparse(weights, group, layer.bias.numpy().copy(), layer.relu)


@dataclass(frozen=True)
class _ThroughTorch:
    """For steps that none of the paper's nets has: a plugin's 7×7 filters, or another activation than ReLU."""

    step: Step

    def __call__(self, source: Maps, team: Team) -> Maps:
        results = (self.step(as_tensor(one).float().permute(2, 0, 1)[None]) for one in source)
        return Maps.join([result[0].permute(1, 2, 0).numpy() for result in results])
