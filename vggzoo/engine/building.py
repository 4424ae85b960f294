"""From a torch model to the engine that suits this machine."""

from typing import Any

import numpy as np
import torch
from timm.models import VGG

from vggzoo.devices import choose_device, choose_dtype
from vggzoo.engine.backbones import BackboneBackend
from vggzoo.engine.engine import Backend, Engine, kernel_precision
from vggzoo.engine.plan import Plan, fuse, stride
from vggzoo.engine.torch_backend import TorchBackend
from vggzoo.models.names import layers_through


def build_engine(model: Any, layer: str | None = None, device: str = "auto", precision: str = "auto") -> Engine:
    """The layer is relu7 unless named. A model that is no VGG has only its pooled features and, as fc8, its logits."""
    mean, std = (np.array(model.pretrained_cfg[name], np.float32) for name in ("mean", "std"))
    gain, shift, chosen = 1 / (255 * std), -mean / std, choose_device(device)
    if isinstance(model, VGG) or layer not in (None, "fc8"):
        layer = layer or "relu7"
        plan = Plan(gain, shift, fuse(layers_through(model, layer)))
        backend, precision = choose_backend(plan, chosen, precision)
        channels, least_side = plan.channels, stride(plan.steps)
    else:
        precision = "fp32" if precision == "auto" else precision  # what bf16 costs is measured for VGG only
        backend = BackboneBackend(model, bool(layer), gain, shift, chosen, choose_dtype(precision, chosen))
        channels, least_side, layer = model.num_classes if layer else model.head_hidden_size, 32, layer or "pooled"
    ceil_pooling = any(getattr(module, "ceil_mode", False) for module in model.modules())
    return Engine(backend, layer, channels, chosen.type, precision, least_side, ceil_pooling)


def choose_backend(plan: Plan, device: torch.device, precision: str) -> tuple[Backend, str]:
    """The backend, and the precision that it computes in."""
    dtype = choose_dtype(precision, device)
    if device.type == "cpu" and (tuned := kernel_precision(precision)):
        from vggzoo.engine.cpu.packing import pack  # loads Numba

        return pack(plan, tuned == "bf16"), tuned
    return TorchBackend(plan, device, dtype), "bf16" if dtype == torch.bfloat16 else "fp32"
