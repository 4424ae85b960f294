"""From a torch model to the engine that suits this machine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.models import VGG
from torch import Tensor

from vggzoo.devices import choose_device, choose_dtype
from vggzoo.engine.backbones import BackboneBackend
from vggzoo.engine.engine import Backend, Engine, kernel_precision
from vggzoo.engine.plan import Convolution, Plan, Step, fuse, stride
from vggzoo.engine.torch_backend import TorchBackend
from vggzoo.models.names import layers_through


def build_engine(model: Any, layer: str | None = None, device: str = "auto", precision: str = "auto") -> Engine:
    """The layer is relu7 unless named. A model that is no VGG has only its pooled features and, as fc8, its logits."""
    mean, std = (np.array(model.pretrained_cfg[name], np.float32) for name in ("mean", "std"))
    gain, shift, chosen = 1 / (255 * std), -mean / std, choose_device(device)
    if isinstance(model, VGG) or layer not in (None, "fc8"):
        layer = layer or "relu7"
        plan = Plan(gain, shift, fuse(layers_through(model, layer)))
        backend, precision = _choose_backend(plan, chosen, precision)
        channels, least_side = plan.channels, stride(plan.steps)
    else:
        precision = "fp32" if precision == "auto" else precision  # what bf16 costs is measured for VGG only
        backend = BackboneBackend(model, bool(layer), gain, shift, chosen, choose_dtype(precision, chosen))
        channels, least_side, layer = model.num_classes if layer else model.head_hidden_size, 32, layer or "pooled"
    ceil_pooling = any(getattr(module, "ceil_mode", False) for module in model.modules())
    return Engine(backend, layer, channels, chosen.type, precision, least_side, ceil_pooling)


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
