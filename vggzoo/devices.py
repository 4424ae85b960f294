"""Which device computes, and in which number format."""

import os
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from vggzoo.errors import SettingError
from vggzoo.parallel import overriding

R = TypeVar("R")

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


def choose_device(name: str = "auto") -> torch.device:
    """The named device, or the best that works. Under `torchrun`, plain `cuda` means the rank's own card."""
    device = _find_device(name)
    if device.type == "cuda" and (fault := _cuda_fault(device)):
        problem = f"torch {torch.__version__} cannot use {device} ({fault})"
        fix = "Install a build of torch that suits the card and its driver"
        if name != "auto" or os.environ.get("WORLD_SIZE", "1") != "1":  # the other ranks' cards may work
            raise SettingError(f"{problem}. {fix}, or give --device cpu.")
        _warn_once(f"{problem}, so the CPU does the work. {fix}, to use the GPU.")
        return torch.device("cpu")
    return device


def _cuda_fault(device: torch.device) -> str | None:
    """Why torch cannot convolve on a card that it counts: a driver too old for it, say, or no code for that card."""
    try:
        one = torch.ones(1, 1, 1, 1, device=device)
        torch.conv2d(one, one).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).partition("\n")[0].partition(". ")[0]
    return None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _find_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    kind, _, number = (present[0] if name == "auto" else name).partition(":")
    if kind == "cuda" and not number:
        number = os.environ.get("LOCAL_RANK", "0")
    if kind not in present or (number and not (number.isdecimal() and int(number) < counts[kind])):
        names = [*(f"cuda:{index}" for index in range(counts["cuda"])), *(k for k in present if k != "cuda")]
        raise SettingError(f'There is no device "{name}" for this process. This machine has: {", ".join(names)}.')
    return torch.device(kind, int(number)) if kind == "cuda" else torch.device(kind)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the device multiplies it natively, and otherwise fp32. fp16 overflows on 0–255 input."""
    if precision == "auto":
        return torch.bfloat16 if _has_bf16(device) else torch.float32
    if precision == "int16":
        raise SettingError("int16 is for running a VGG on an x86 processor with AVX2. Here, give auto, fp32 or bf16.")
    if precision not in PRECISIONS:
        raise SettingError(f'The precision must be auto, fp32, bf16 or int16, not "{precision}".')
    return PRECISIONS[precision]


def full_fp32() -> Any:
    """A context or a decorator. By default, cuDNN rounds the operands of an fp32 convolution to ten bits."""
    return overriding(torch.backends.cudnn.conv, "fp32_precision", lambda _: "ieee")  # type: ignore[attr-defined]


def convolve_and_rectify(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """`conv2d` and then ReLU, without a gradient. cuDNN has one kernel for both, which torch does not document."""
    if x.is_cuda and torch.backends.cudnn.enabled and not torch.version.hip:
        return torch.cudnn_convolution_relu(x, weight, bias, (1, 1), (padding, padding), (1, 1), 1)
    return torch.conv2d(x, weight, bias, padding=padding).relu_()


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def fused_on_gpu(function: Callable[..., R]) -> Callable[..., R]:
    """Compiled, for any sizes, when its last argument is on a GPU: there each unfused operation is a pass over memory.

    It runs as it is on a machine that lacks Triton, or the C compiler that Triton needs.
    """
    compiled = cache(lambda: torch.compile(function, dynamic=True))
    can_compile = True

    @wraps(function)
    def call(*arguments: Any) -> R:
        nonlocal can_compile
        if can_compile and arguments[-1].is_cuda:
            try:
                with torch._dynamo.config.patch(recompile_limit=64):  # each kind of term and of map needs a graph
                    return compiled()(*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                can_compile, reason = False, str(error).strip().partition("\n")[0]
                _warn_once(f"torch.compile fails here ({reason}), so perceptual losses take more time and memory.")
        return function(*arguments)

    return call
