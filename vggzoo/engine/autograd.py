"""The engine under torch's autograd, and the cases in which plain torch must do the work instead."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from vggzoo.engine.cpu.memory import allocate
from vggzoo.engine.cpu.trunk import FP32_BLOCKS_FOR_A_GRADIENT, BackwardPart, CpuTrunk
from vggzoo.engine.plan import channels_after, lengths_after
from vggzoo.errors import VggzooError


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the graph, since inside one torch 2.11 says yes for `torch.compile` too."""
    return torch.compiler.is_exporting()


def is_transformed(*inputs: Tensor) -> bool:
    """Whether torch must see each operation: to trace or export it, under `torch.func`, or for forward-mode AD."""
    if torch.jit.is_tracing() or _is_exporting() or torch._C._are_functorch_transforms_active():
        return True
    return any(x.is_meta or forward_ad.unpack_dual(x).tangent is not None for x in inputs)


def is_ordinary(x: Tensor) -> bool:
    """Whether the engine may read this tensor's memory, with nothing in torch that waits to see each operation."""
    if type(x) not in (Tensor, nn.Parameter) or not (x.is_cpu and x.numel()) or is_transformed(x):
        return False
    return not (is_in_torch_dispatch_mode() or nn.modules.module._has_any_global_hook())  # make_fx and profilers


def needs_plain_backward(gradient: Tensor) -> bool:
    """For a second derivative, or for many gradients at once."""
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(gradient) or is_transformed(gradient)


def plain_gradients(function: Callable[..., Any], inputs: Sequence[Any], gradient: Tensor) -> list[Tensor | None]:
    """Of `function(*inputs)`, which is computed again, for those inputs that need one."""
    is_differentiated, is_wanted = torch.is_grad_enabled(), [getattr(x, "requires_grad", False) for x in inputs]
    with torch.enable_grad():
        # Views, so that an input that is made from another has only its own share.
        inputs = [x.view_as(x) if wanted else x for x, wanted in zip(inputs, is_wanted, strict=True)]
        output = function(*inputs)
    found = iter(torch.autograd.grad(output, [*compress(inputs, is_wanted)], gradient, create_graph=is_differentiated))
    return [next(found) if wanted else None for wanted in is_wanted]


def engine_maps(
    trunk: CpuTrunk, x: Tensor, channels_last: bool, fp32_blocks: int, backward: bool
) -> tuple[list[np.ndarray], list[BackwardPart]]:
    """The plan's outputs for a batch, and the parts of the backward pass, as `CpuTrunk.maps` gives them."""
    steps, (heights, widths) = trunk.plan.steps, (lengths_after(trunk.plan.steps, side) for side in x.shape[2:])
    shapes = [(len(x), channels_after(steps[: at + 1]), heights[at], widths[at]) for at in trunk.plan.outputs]
    outputs = [_empty(shape, channels_last) for shape in shapes]
    return outputs, trunk.maps(x.numpy(force=True), outputs, fp32_blocks, backward)


def tapped(trunk: CpuTrunk, plain_parts: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> list[Tensor]:
    """A frozen trunk's outputs, from one pass. To autograd each is made from the one before, as Grad-CAM needs.

    `plain_parts` make each from the one before in torch, for second derivatives.
    """
    backward = x.requires_grad and torch.is_grad_enabled()
    each = engine_maps(trunk, x, is_channels_last(x), FP32_BLOCKS_FOR_A_GRADIENT, backward)
    return [x := _Link.apply(*link, x) for link in zip(*each, plain_parts, strict=True)]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: np.ndarray, backward: BackwardPart, plain: Any, x: Tensor) -> Tensor:
        ctx.backward_part, ctx.plain = backward, plain
        ctx.save_for_backward(x)
        return torch.from_numpy(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), backward_part = ctx.saved_tensors, ctx.backward_part
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.backward_part = None  # the masks go when saved tensors do
        if needs_plain_backward(gradient):
            return None, None, None, *plain_gradients(ctx.plain, [x], gradient)
        backward_part(gradient.numpy(force=True), of_x := _empty(x.shape, is_channels_last(x)))
        return None, None, None, torch.from_numpy(of_x)


def is_channels_last(x: Tensor) -> bool:
    """As torch's own convolutions judge it."""
    return suggest_memory_format(x) == torch.channels_last


def _empty(shape: Sequence[int], channels_last: bool) -> np.ndarray:
    """NumPy asks for huge pages, which are three times as quick to fill as torch's."""
    n, channels, *size = shape
    if channels_last:
        return allocate((n, *size, channels), np.float32).transpose(0, 3, 1, 2)
    return allocate(shape, np.float32)


class RangeChecking(nn.Module):
    """A module that refuses input in the wrong range."""

    _batches = 0

    def _refuse_if(
        self, is_wrong: Callable[[], Tensor], device: torch.device, kind: type[VggzooError], message: str
    ) -> None:
        """A graph that is saved gets no check. One that is compiled gets a check that needs no answer from the GPU."""
        if torch.jit.is_tracing() or _is_exporting():
            return
        if torch.compiler.is_compiling():
            torch._assert_async(~is_wrong(), message)
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        # Reading the answer makes the host wait for a GPU, so there only the first batches are checked, and then a few.
        if device.type == "cpu" or self._batches < 8 or self._batches % 101 == 0:
            with suppress(RuntimeError):  # under vmap and on the meta device there is no answer to read
                if is_wrong():
                    raise kind(message)
        self._batches += 1
