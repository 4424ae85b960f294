"""From a torch model to the engine that suits this machine."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.data import resolve_model_data_config
from timm.models import VGG
from torch import Tensor

from vggzoo.devices import choose_device, choose_dtype
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.cpu.pack import pack
from vggzoo.engine.engine import Backend, Engine, MaxHead
from vggzoo.engine.generic import GenericBackend
from vggzoo.engine.lower import LUMA, has_steps_through, input_scaling, plan_for, takes_maxima
from vggzoo.engine.plan import Convolution, Plan, Step, channels_after, stride
from vggzoo.engine.torch_backend import TorchBackend
from vggzoo.parallel import workers
from vggzoo.weights.folder import short_side_of


def build_engine(model: Any, layer: str | None = None, device: str = "auto", precision: str = "auto") -> Engine:
    """The layer is relu7 unless named. A model that is no plain VGG is run whole, for its pooled features or fc8."""
    chosen, config = choose_device(device), model.pretrained_cfg | {"reading": getattr(model, "reading", None)}
    is_vgg = layer not in (None, "fc8") or (isinstance(model, VGG) and has_steps_through(model, layer or "relu7"))
    with workers(1) as aside:
        sha256 = aside.submit(digest, model.state_dict())
        build = _dense if is_vgg else _whole
        backend, layer, channels, precision, least_side = build(model, layer, chosen, precision)
        return Engine(
            *(backend, layer, channels, chosen.type, precision, least_side),
            ceil_pooling=any(getattr(module, "ceil_mode", False) for module in model.modules()),
            sha256=sha256.result(),
            short_side=short_side_of(model),
            config=config,
            data_config=resolve_model_data_config(model),
            is_vgg=is_vgg,
            fixed_size=bool(config.get("fixed_input_size"))
            or (isinstance(backend, GenericBackend) and backend.takes_one_size()),
        )


def _dense(model: Any, layer: str | None, device: torch.device, precision: str) -> tuple[Backend, str, int, str, int]:
    layer = layer or "relu7"
    by_maxima = layer == "fc8" and bool(model.num_classes) and takes_maxima(model)
    plan = plan_for(model, ["relu7" if by_maxima else layer])
    backend, precision = backend_for(plan, device, precision)
    if by_maxima:
        fc8 = {name: tensor.float().cpu().numpy() for name, tensor in model.head.fc.state_dict().items()}
        backend = MaxHead(backend, model.head.global_pool.pool_type.lower(), **fc8)
    return backend, layer, model.num_classes if by_maxima else channels_after(plan.steps), precision, stride(plan.steps)


def _whole(model: Any, layer: str | None, device: torch.device, precision: str) -> tuple[Backend, str, int, str, int]:
    precision = "fp32" if precision == "auto" else precision  # what 16 bits cost is measured for VGG only
    gain, shift = input_scaling(model)
    mixing = np.diag(gain) if len(gain) == 3 else LUMA[:, None] * gain
    backend = GenericBackend(model, bool(layer), mixing, shift, device, choose_dtype(precision, device))
    return backend, layer or "pooled", model.num_classes if layer else backend.channels(), precision, 32


def check_precision(precision: str) -> None:
    """For a module that meets its device only later: refuse now what no backend has."""
    if precision not in this_processor().formats:
        choose_dtype(precision, torch.device("cpu"))


def backend_for(plan: Plan, device: torch.device, precision: str) -> tuple[Backend, str]:
    """The backend, and the precision that it computes in."""
    if device.type == "cpu" and (numbers := this_processor().formats.get(precision)):
        return pack(plan, numbers), numbers.name
    dtype = choose_dtype(precision, device)
    return TorchBackend(plan, device, dtype), "bf16" if dtype == torch.bfloat16 else "fp32"


def on_tensors(steps: Sequence[Step], device: torch.device, precision: str) -> tuple[Callable[[Tensor], Tensor], str]:
    """The steps as a function of a batch (n, channels, height, width) that is normalised already, and its precision."""
    assert isinstance(steps[0], Convolution)
    gain = np.ones(steps[0].weight.shape[1], np.float32)
    backend, precision = backend_for(Plan(gain, 0 * gain, steps, [len(steps) - 1]), device, precision)
    return backend.forward if isinstance(backend, TorchBackend) else partial(_through_numpy, backend), precision


def _through_numpy(backend: Backend, x: Tensor) -> Tensor:
    outputs = backend.run(x.float().cpu().permute(0, 2, 3, 1).numpy(), flip=False, pooled=False)
    return torch.from_numpy(np.concatenate([maps for [maps] in outputs])).permute(0, 3, 1, 2)


def digest(state: Mapping[str, Tensor]) -> str:
    sha256 = hashlib.sha256()
    for tensor in state.values():
        sha256.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()
