"""The other ways to run a VGG, each with its best settings. They start from timm's own model, not from ours.

A peer is called with `prepare` and `items`. `prepare(item)` gives uint8 batches of shape (views, height, width, 3),
and the peer returns the position-averaged output, (views, channels), of every batch in order.

With `latency`, all cores work on one batch; without it, each core has a stream of its own.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from benchmarks.conversions import Converted, Dense

Prepare = Callable[[Any], list[np.ndarray]]
Peer = Callable[[Prepare, Sequence[Any]], list[np.ndarray]]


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


def openvino(converted: Converted, bf16: bool, latency: bool = False) -> Peer:
    import openvino as ov

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32"}
    if not latency:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(torch.get_num_threads())}
    queue = ov.AsyncInferQueue(ov.Core().compile_model(converted.onnx(), "CPU", settings))

    def run(prepare: Prepare, items: Sequence[Any]) -> list[np.ndarray]:
        outputs: dict[int, np.ndarray] = {}
        queue.set_callback(lambda request, index: outputs.update({index: request.get_output_tensor().data.copy()}))
        for index, batch in enumerate(_decoded_ahead(prepare, items)):
            queue.start_async([batch], index)
        queue.wait_all()
        return [outputs[index] for index in sorted(outputs)]

    return run


def onnx_runtime(converted: Converted) -> Peer:
    import onnxruntime

    session = onnxruntime.InferenceSession(converted.onnx(), providers=["CPUExecutionProvider"])
    return lambda prepare, items: [session.run(None, {"pixels": batch})[0] for batch in _decoded_ahead(prepare, items)]


def _streams_and_threads(latency: bool) -> tuple[int, int]:
    return (1, torch.get_num_threads()) if latency else (torch.get_num_threads(), 1)


def _in_streams(streams: Sequence[Callable[[np.ndarray], np.ndarray]], single_views: bool = False) -> Peer:
    """Hands each batch, or each view, to whichever stream is idle. The streams must release the interpreter's lock."""
    pool, idle = ThreadPoolExecutor(len(streams)), SimpleQueue()
    for stream in streams:
        idle.put(stream)

    def forward(pixels: np.ndarray) -> np.ndarray:
        stream = idle.get()
        try:
            return stream(np.ascontiguousarray(pixels))
        finally:
            idle.put(stream)

    def run(prepare: Prepare, items: Sequence[Any]) -> list[np.ndarray]:
        batches = _decoded_ahead(prepare, items)
        started = [pool.map(forward, batch[:, None] if single_views else [batch]) for batch in batches]
        return [np.concatenate(list(outputs)) for outputs in started]

    return run


def mnn(converted: Converted, latency: bool = False) -> Peer:
    """Always in fp32 with AVX2: the x86 wheel has no wider or 16-bit kernels, and its precision modes change nothing.

    Sessions release the interpreter's lock, which Modules do not. Resizing one takes under a millisecond.
    """
    import MNN

    def forward(interpreter: Any, session: Any, batch: np.ndarray) -> np.ndarray:
        pixels = interpreter.getSessionInput(session)
        interpreter.resizeTensor(pixels, batch.shape)
        interpreter.resizeSession(session)
        pixels.copyFrom(MNN.Tensor(batch.shape, MNN.Halide_Type_Uint8, batch, MNN.Tensor_DimensionType_Caffe))
        interpreter.runSession(session)
        return interpreter.getSessionOutput(session).getNumpyData().copy()

    streams, threads = _streams_and_threads(latency)
    interpreters = [MNN.Interpreter(str(converted.mnn())) for _ in range(streams)]
    settings = {"backend": "CPU", "numThread": threads}
    return _in_streams([partial(forward, one, one.createSession(settings)) for one in interpreters])


def ncnn(converted: Converted, bf16: bool, latency: bool = False) -> Peer:
    """The streams share one net's weights. A batch would be no quicker than its views one by one."""
    import ncnn

    net, (streams, threads) = ncnn.Net(), _streams_and_threads(latency)
    net.opt.num_threads, net.opt.use_bf16_storage = threads, bf16
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    net.opt.use_winograd63_convolution = False  # F(4×4) is as quick or a little quicker
    layers, weights = converted.ncnn()
    if net.load_param(str(layers)) or net.load_model(str(weights)):
        raise RuntimeError(f"ncnn could not load {layers}")
    mean, scale, [last] = converted.net.mean.tolist(), (1 / converted.net.std).tolist(), net.output_names()

    def forward(blobs: Any, workspace: Any, view: np.ndarray) -> np.ndarray:
        x = ncnn.Mat.from_pixels(view[0], ncnn.Mat.PixelType.PIXEL_RGB, view.shape[2], view.shape[1])
        x.substract_mean_normalize(mean, scale)
        with net.create_extractor() as extractor:
            extractor.set_blob_allocator(blobs)
            extractor.set_workspace_allocator(workspace)
            extractor.input("0", x)
            return np.array(extractor.extract(last)[1])[None]

    pools = [(ncnn.UnlockedPoolAllocator(), ncnn.PoolAllocator()) for _ in range(streams)]
    return _in_streams([partial(forward, *pair) for pair in pools], single_views=True)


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
