"""The entrance to the engine, which chooses how this machine runs a net."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from timm.models import VGG

from vggzoo.data.images import UnreadableImage
from vggzoo.devices import choose_device, choose_dtype
from vggzoo.engine.backbones import BackboneBackend
from vggzoo.engine.plan import Plan, fuse, pools
from vggzoo.engine.streams import run_ahead, workers
from vggzoo.engine.torch_backend import TorchBackend
from vggzoo.errors import SettingError
from vggzoo.models.names import layers_through

T = TypeVar("T")

_MOST_READERS = 16  # more threads only queue for the interpreter's lock


class Backend(Protocol):
    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[np.ndarray]:
        """For each view, its map and perhaps its mirror image's: (1 or 2, height, width, channels).

        `pooled` averages height and width away.
        """


class Engine:
    """A net run densely up to one layer, on pictures of any size. Several threads may share one.

    The layer is relu7 unless named. A model that is no VGG offers only its pooled features and, as "fc8", its logits.
    """

    def __init__(self, model: Any, layer: str | None = None, device: str = "auto", precision: str = "auto") -> None:
        mean, std = (np.array(model.pretrained_cfg[name], np.float32) for name in ("mean", "std"))
        gain, shift = 1 / (255 * std), -mean / std
        self.device = choose_device(device)
        self._backend: Backend
        if isinstance(model, VGG) or layer not in (None, "fc8"):
            self.layer = layer or "relu7"
            plan = Plan(gain, shift, fuse(layers_through(model, self.layer)))
            self._backend, dtype = _choose_backend(plan, self.device, precision)
            self.channels, self._least_side = plan.channels, 2 ** sum(map(pools, plan.steps))
        else:
            # We have measured what bf16 does to VGG only, so other models get it when it is asked for.
            self.layer, dtype = layer or "pooled", choose_dtype(precision.replace("auto", "fp32"), self.device)
            self._backend = BackboneBackend(model, bool(layer), gain, shift, self.device, dtype)
            self.channels, self._least_side = model.num_classes if layer else model.head_hidden_size, 32
        self.ceil_pooling = any(getattr(module, "ceil_mode", False) for module in model.modules())
        self.precision = "bf16" if dtype == torch.bfloat16 else "fp32"

    def run(
        self, items: Iterable[T], read: Callable[[T], Sequence[np.ndarray]], *, flip: bool, pooled: bool = True
    ) -> Iterator[list[np.ndarray] | UnreadableImage]:
        """For each item in order, the layer's output on each of its views, or the reason why it could not be read.

        `read` gives an item's views as uint8 RGB of shape (height, width, 3), and runs in threads beside the net.
        An output is float32 of shape (2, channels) with `flip`, the mirror image second, and (1, channels) without.
        Unless `pooled`, it keeps its positions: (1 or 2, height, width, channels).
        """

        def attempt(item: T) -> tuple[Iterator[np.ndarray], int | UnreadableImage]:
            try:
                views = read(item)
            except UnreadableImage as error:
                return iter(()), error.with_traceback(None)
            if any(min(view.shape[:2]) < self._least_side for view in views):
                raise SettingError(
                    f"This net needs a short side of at least {self._least_side} pixels. Raise the scale."
                )
            return iter(views), len(views)  # a spent iterator lets go of the pixels

        readers = min(torch.get_num_threads(), _MOST_READERS)
        with workers(readers) as pool:
            for_net, for_caller = tee(run_ahead(pool, attempt, items, ahead=4 * readers))
            outputs = self._backend.run(chain.from_iterable(views for views, _ in for_net), flip, pooled)
            for _, count in for_caller:
                yield count if isinstance(count, UnreadableImage) else list(islice(outputs, count))


def _choose_backend(plan: Plan, device: torch.device, precision: str) -> tuple[Backend, torch.dtype]:
    dtype = choose_dtype(precision, device)
    if device.type != "cpu" or (dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")):
        return TorchBackend(plan, device, dtype), dtype

    from vggzoo.engine.cpu.backend import CpuBackend  # loads Numba
    from vggzoo.engine.cpu.vectors import HAS_BF16

    if dtype == torch.bfloat16 and not HAS_BF16:
        if precision == "bf16":
            return TorchBackend(plan, device, dtype), dtype
        dtype = torch.float32
    return CpuBackend(plan, dtype), dtype
