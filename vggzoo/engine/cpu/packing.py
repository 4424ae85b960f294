"""From a net's steps to the kernels that run them, with the weights laid out as each kernel reads them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from vggzoo.engine.cpu.backend import CpuBackend, Kernel
from vggzoo.engine.cpu.maps import Maps, allocate
from vggzoo.engine.cpu.resampling import Resampling
from vggzoo.engine.cpu.sparse import WIDTH, Sparse
from vggzoo.engine.cpu.transforms import FILTER_TRANSFORM
from vggzoo.engine.cpu.vectors import INTERLEAVED, LANES, PANEL
from vggzoo.engine.cpu.winograd import POINTS, Winograd
from vggzoo.engine.plan import Convolution, Plan, Step, Stretch, pools
from vggzoo.engine.streams import Team


def pack(plan: Plan, bf16: bool) -> CpuBackend:
    kernels: list[Kernel] = []
    channels = len(plan.gain)
    for step in plan.steps:
        if isinstance(step, Convolution):
            step = step.padded(channels, -(-len(step.bias) // PANEL) * PANEL)
            channels = len(step.bias)
        if isinstance(step, nn.MaxPool2d) and isinstance(last := kernels[-1], Winograd):
            kernels[-1] = replace(last, pool=True, ceil=step.ceil_mode)
        else:
            kernels.append(kernel_for(step, bf16))
    return CpuBackend(plan.gain, plan.shift, kernels, plan.channels)


def kernel_for(step: Step, bf16: bool) -> Kernel:
    if isinstance(step, Stretch):
        return Resampling(step.side, step.shrink)
    if isinstance(step, Convolution) and (step.side, step.padding) == (3, 1):
        return _winograd(step, bf16)
    if isinstance(step, Convolution) and not step.padding:
        return _sparse(step, bf16)
    return _ThroughTorch(step, pools(step))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """The same memory, for torch."""
    return torch.from_numpy(array).view(torch.bfloat16 if array.dtype == np.uint16 else torch.float32)


def _winograd(layer: Convolution, bf16: bool) -> Winograd:
    outputs, inputs = layer.weight.shape[:2]
    # The picture's three channels are multiplied in fp32: it costs little, and edge filters need the digits.
    pair = 2 if bf16 and inputs % LANES == 0 else 1
    filters = allocate((outputs // PANEL, POINTS, inputs // pair, PANEL, pair), np.uint16 if pair == 2 else np.float32)
    transform = torch.from_numpy(FILTER_TRANSFORM).float()
    for packed, panel in zip(as_tensor(filters), layer.weight.split(PANEL), strict=True):
        taps = panel.reshape(PANEL, -1, pair, 9).permute(3, 1, 0, 2)
        packed.copy_((transform @ taps.flatten(1)).view(packed.shape))
    return Winograd(filters, layer.bias.numpy().copy(), layer.relu, layer.pool, bf16)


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
    """For the rare steps that have no kernel here: LRN, 5×5 filters, pooling that is not fused."""

    step: Step
    pool: bool

    def __call__(self, source: Maps, team: Team) -> Maps:
        results = (self.step(as_tensor(one).float().permute(2, 0, 1)[None]) for one in source)
        return Maps.join([result[0].permute(1, 2, 0).numpy() for result in results])
