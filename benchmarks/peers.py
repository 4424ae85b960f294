"""The other ways to run a VGG, each with its best settings. They start from timm's own model, not from ours.

A peer is called with `prepare` and `items`. `prepare(item)` gives uint8 batches of shape (views, height, width, 3),
and the peer returns the position-averaged output, (views, channels), of every batch in order.
"""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor, nn

Prepare = Callable[[Any], list[np.ndarray]]
Peer = Callable[[Prepare, Sequence[Any]], list[np.ndarray]]

_SCRATCH = tempfile.TemporaryDirectory()


class _NativeLRN(nn.LocalResponseNorm):
    """Exports as ONNX's own operator, for which the peers have kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(x)
        settings = {"size": self.size, "alpha": self.alpha, "beta": self.beta, "bias": self.k}
        return torch.onnx.ops.symbolic("::LRN", (x,), settings, dtype=x.dtype, shape=x.shape)


class Dense(nn.Module):
    """A timm VGG from uint8 pixels to relu7 or the logits, averaged over positions unless the maps are wanted."""

    def __init__(self, model: Any, logits: bool = False, maps: bool = False) -> None:
        super().__init__()
        hidden = model.pre_logits
        trunk = (_NativeLRN(5, 5 * one.alpha, 0.75, one.k) if hasattr(one, "alpha") else one for one in model.features)
        self.body = nn.Sequential(*trunk, hidden.fc1, nn.ReLU(), hidden.fc2, nn.ReLU())
        self.head, self.maps = model.head.fc if logits else nn.Identity(), maps
        self.register_buffer("mean", 255 * torch.tensor(model.pretrained_cfg["mean"]))
        self.register_buffer("std", 255 * torch.tensor(model.pretrained_cfg["std"]))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor, layout: torch.memory_format = torch.channels_last) -> Tensor:
        x = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2).to(self.body[0].weight.dtype)
        x = self.body(x if layout == torch.channels_last else x.contiguous())
        return self.head(x.permute(0, 2, 3, 1) if self.maps else x.mean((2, 3))).float()


def _decoded_ahead(prepare: Prepare, items: Sequence[Any]) -> Iterator[np.ndarray]:
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        waiting = deque(pool.submit(prepare, item) for item in items[: 2 * threads])
        for item in items[2 * threads :]:
            waiting.append(pool.submit(prepare, item))
            yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


def plain(net: Dense) -> Peer:
    """What most people write: eager fp32, one picture after another."""
    return lambda prepare, items: [
        net(torch.from_numpy(batch), torch.contiguous_format).numpy() for item in items for batch in prepare(item)
    ]


def channels_last(net: Dense, dtype: torch.dtype, compiled: bool = False) -> Peer:
    net = deepcopy(net)
    net.body.to(dtype=dtype, memory_format=torch.channels_last)
    net.head.to(dtype)
    forward = torch.compile(net, dynamic=True) if compiled else net

    @torch.no_grad()
    @torch._inductor.config.patch(freezing=True)
    def run(prepare: Prepare, items: Sequence[Any]) -> list[np.ndarray]:
        return [forward(torch.from_numpy(batch)).numpy() for batch in _decoded_ahead(prepare, items)]

    return run


@lru_cache(1)
def _exported(net: Dense) -> Path:
    path = Path(_SCRATCH.name, f"{uuid4()}.onnx")
    free = {"pixels": dict.fromkeys((0, 1, 2), torch.export.Dim.DYNAMIC)}
    torch.onnx.export(net, (torch.zeros(2, 288, 320, 3, dtype=torch.uint8),), path, dynamic_shapes=free, verbose=False)
    return path


def openvino(net: Dense, precision: str, hint: str = "THROUGHPUT") -> Peer:
    import openvino as ov

    settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": precision}
    if hint == "THROUGHPUT":
        settings["NUM_STREAMS"] = str(torch.get_num_threads())
    queue = ov.AsyncInferQueue(ov.Core().compile_model(_exported(net), "CPU", settings))

    def run(prepare: Prepare, items: Sequence[Any]) -> list[np.ndarray]:
        outputs: dict[int, np.ndarray] = {}
        queue.set_callback(lambda request, index: outputs.update({index: request.get_output_tensor().data.copy()}))
        for index, batch in enumerate(_decoded_ahead(prepare, items)):
            queue.start_async([batch], index)
        queue.wait_all()
        return [outputs[index] for index in sorted(outputs)]

    return run


def onnx_runtime(net: Dense) -> Peer:
    import onnxruntime

    session = onnxruntime.InferenceSession(_exported(net), providers=["CPUExecutionProvider"])
    return lambda prepare, items: [session.run(None, {"pixels": batch})[0] for batch in _decoded_ahead(prepare, items)]


class _Prepared(torch.utils.data.Dataset):
    def __init__(self, prepare: Prepare, items: Sequence[Any]) -> None:
        self.prepare, self.items = prepare, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return self.prepare(self.items[index])


def data_loader(net: Dense, autocast: bool = True) -> Peer:
    """On a GPU. The loader's processes stay alive between rounds, and nothing waits for the GPU until the end."""
    net = deepcopy(net).cuda().to(memory_format=torch.channels_last)

    @cache
    def loader(prepare: Prepare, items: tuple[Any, ...]) -> torch.utils.data.DataLoader:
        options = {"num_workers": torch.get_num_threads() - 2, "pin_memory": True, "persistent_workers": True}
        return torch.utils.data.DataLoader(_Prepared(prepare, items), batch_size=None, **options)

    @torch.no_grad()
    @torch.autocast("cuda", torch.bfloat16, enabled=autocast)
    def run(prepare: Prepare, items: Sequence[Any]) -> list[np.ndarray]:
        outputs = [net(batch.cuda(non_blocking=True)) for item in loader(prepare, tuple(items)) for batch in item]
        return list(torch.stack(outputs).cpu().numpy())

    return run
