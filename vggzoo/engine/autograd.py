"""The engine under torch's autograd, and the cases in which plain torch must do the work instead."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from vggzoo.engine.cpu.ops import allocate
from vggzoo.engine.cpu.trunk import CpuTrunk
from vggzoo.engine.plan import channels_after, lengths_after
from vggzoo.errors import VggzooError


def is_transformed(*inputs: Tensor) -> bool:
    """Whether torch must see each operation: to trace or export it, under `torch.func`, or for forward-mode AD."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
        return True
    return any(x.is_meta or forward_ad.unpack_dual(x).tangent is not None for x in inputs)


def needs_plain_gradients(gradients: Sequence[Tensor | None]) -> bool:
    """In a backward pass: whether it is itself to be differentiated, or is one of a vectorised batch."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    given = [one for one in gradients if one is not None]
    return torch.is_grad_enabled() or is_transformed(*given) or any(map(is_batched, given))


def plain_gradients(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Of `function(*inputs)`, which is computed again, for those inputs that need one."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input that is made from another has only its own share.
        inputs = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in inputs]
        used = [pair for pair in zip(function(*inputs), gradients, strict=True) if pair[1] is not None]
    wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
    outputs, given = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=is_differentiated))
    return [next(found) if getattr(x, "requires_grad", False) else None for x in inputs]


def engine_maps(trunk: CpuTrunk, x: Tensor, channels_last: bool, with_backward: bool) -> tuple[list[Tensor], Any]:
    """The plan's outputs for a batch, and the backward pass that `CpuTrunk.maps` gives."""
    steps, outputs = trunk.plan.steps, []
    heights, widths = (lengths_after(steps, side) for side in x.shape[2:])
    for at in trunk.plan.outputs:  # NumPy asks for huge pages, which are three times as quick to fill as torch's
        channels, size = channels_after(steps[: at + 1]), (heights[at], widths[at])
        one = allocate((len(x), *size, channels) if channels_last else (len(x), channels, *size), np.float32)
        outputs.append(one.transpose(0, 3, 1, 2) if channels_last else one)
    return list(map(torch.from_numpy, outputs)), trunk.maps(x.detach().numpy(), outputs, with_backward)


class Tapped(torch.autograd.Function):
    """The outputs of a frozen trunk. `plain` computes the same in torch, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, trunk: CpuTrunk, plain: Any, with_backward: bool, x: Tensor) -> tuple[Tensor, ...]:
        channels_last = x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
        outputs, ctx.backward_pass = engine_maps(trunk, x, channels_last, with_backward)
        ctx.trunk, ctx.plain = trunk, plain
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if needs_plain_gradients(gradients):
            return None, None, None, *plain_gradients(ctx.plain, [x], gradients)
        # The masks go now, as saved tensors do. A graph that was retained makes them again.
        backward_pass, ctx.backward_pass = ctx.backward_pass or engine_maps(ctx.trunk, x, True, True)[1], None
        ctx.trunk.prepare_backward()
        backward_pass([one if one is None else one.numpy() for one in gradients], (of_x := torch.empty_like(x)).numpy())
        return None, None, None, of_x


class RangeChecking(nn.Module):
    """A module that refuses input in the wrong range."""

    _batches = 0

    def _refuse_if(
        self, is_wrong: Callable[[], Tensor], device: torch.device, kind: type[VggzooError], message: str
    ) -> None:
        """A graph that is saved gets no check. One that is compiled gets a check that needs no answer from the GPU."""
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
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
