"""From a torch model to the engine that suits this machine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.models import VGG
from torch import Tensor

from vggzoo.devices import choose_device, choose_dtype
from vggzoo.engine.backbones import BackboneBackend
from vggzoo.engine.engine import Backend, Engine, kernel_precision
from vggzoo.engine.lower import has_steps_through, steps_through
from vggzoo.engine.plan import Convolution, Plan, Step, stride
from vggzoo.engine.torch_backend import TorchBackend
from vggzoo.errors import SettingError
from vggzoo.models.layers import input_statistics

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow turns RGB to grey


def build_engine(model: Any, layer: str | None = None, device: str = "auto", precision: str = "auto") -> Engine:
    """The layer is relu7 unless named. A model that is no plain VGG is run whole, for its pooled features or fc8.

    A plain VGG's fc8 is each position's logits. Their mean is the model's output unless its head takes maxima.
    """
    mean, std = (np.array(values, np.float32) for values in input_statistics(model))
    gain, shift, chosen = 1 / (255 * std), -mean / std, choose_device(device)
    if len(gain) not in (1, 3):
        raise SettingError(f"This model takes {len(gain)} channels, and pictures are read as RGB or grey.")
    backend: Backend
    if layer not in (None, "fc8") or (isinstance(model, VGG) and has_steps_through(model, layer or "relu7")):
        layer = layer or "relu7"
        steps = steps_through(model, layer)
        plan = Plan(gain.repeat(3 // len(gain)), shift.repeat(3 // len(gain)), [_for_rgb(steps[0]), *steps[1:]])
        backend, precision = _choose_backend(plan, chosen, precision)
        channels, least_side = plan.channels, stride(plan.steps)
    else:
        precision = "fp32" if precision == "auto" else precision  # what bf16 costs is measured for VGG only
        mixing = np.diag(gain) if len(gain) == 3 else _LUMA[:, None] * gain
        backend = whole = BackboneBackend(model, bool(layer), mixing, shift, chosen, choose_dtype(precision, chosen))
        channels, least_side, layer = model.num_classes if layer else whole.channels(), 32, layer or "pooled"
    ceil_pooling = any(getattr(module, "ceil_mode", False) for module in model.modules())
    return Engine(backend, layer, channels, chosen.type, precision, least_side, ceil_pooling)


def _for_rgb(first: Step) -> Step:
    """A grey net's first convolution takes on the mixing of the colours."""
    assert isinstance(first, Convolution)
    if first.weight.shape[1] == 1:
        return replace(first, weight=first.weight * torch.from_numpy(_LUMA)[:, None, None])
    return first


def on_tensors(steps: Sequence[Step], device: torch.device, precision: str) -> tuple[Callable[[Tensor], Tensor], str]:
    """The steps as a function of a batch (n, channels, height, width) that is normalised already, and its precision."""
    assert isinstance(steps[0], Convolution)
    gain = np.ones(steps[0].weight.shape[1], np.float32)
    backend, precision = _choose_backend(Plan(gain, 0 * gain, steps), device, precision)
    return backend.forward if isinstance(backend, TorchBackend) else partial(_through_numpy, backend), precision


def _through_numpy(backend: Backend, x: Tensor) -> Tensor:
    maps = backend.run(x.float().cpu().permute(0, 2, 3, 1).numpy(), flip=False, pooled=False)
    return torch.from_numpy(np.concatenate(list(maps))).permute(0, 3, 1, 2)


def _choose_backend(plan: Plan, device: torch.device, precision: str) -> tuple[Backend, str]:
    """The backend, and the precision that it computes in."""
    dtype = choose_dtype(precision, device)
    if device.type == "cpu" and (tuned := kernel_precision(precision)):
        from vggzoo.engine.cpu.packing import pack  # loads Numba

        return pack(plan, tuned == "bf16"), tuned
    return TorchBackend(plan, device, dtype), "bf16" if dtype == torch.bfloat16 else "fp32"
