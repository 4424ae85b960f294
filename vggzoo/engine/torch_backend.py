"""Runs a net's steps through torch, on strips of pictures: for GPUs, and for processors with a matrix unit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.devices import full_fp32
from vggzoo.engine.plan import Convolution, Plan, Stretch, length_after, pools
from vggzoo.engine.streams import batches, run_ahead, workers
from vggzoo.engine.strips import Packer, Strip, reach

_CHANNEL_MULTIPLE = 8  # what matrix units want
_STRIPS_A_BATCH = 4

_Output = tuple[Tensor, list[int], list[int]]
"""A strip's maps on the host, as (height, width, channels), with each one's start and length."""


class TorchBackend:
    def __init__(self, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.on_cuda = device, dtype, device.type == "cuda"
        self.gain, self.shift = (torch.from_numpy(values).to(device) for values in (plan.gain, plan.shift))
        first, *rest = plan.steps
        assert isinstance(first, Convolution)
        steps = [first.padded(len(plan.gain) + -len(plan.gain) % _CHANNEL_MULTIPLE, len(first.bias)), *rest]
        self.steps = [step.to(device, dtype) if isinstance(step, Convolution) else step for step in steps]
        memory = torch.cuda.get_device_properties(device).total_memory if self.on_cuda else 2**31
        self.strip_pixels = min(2**22, memory // 4096)

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[np.ndarray]:
        budget = _STRIPS_A_BATCH * self.strip_pixels // (1 + flip)
        gathered = batches(views, lambda view: view.shape[0] * view.shape[1], budget)
        pack = Packer(self.steps, self.strip_pixels, flip, pinned=self.on_cuda)
        with workers(1) as packer:
            earlier: Iterator[np.ndarray] = iter(())
            for strips in run_ahead(packer, pack, gathered, ahead=1):
                # The device computes this batch while the caller takes the one before.
                outputs = [self._start(strip, pooled) for strip in strips]
                done = torch.cuda.current_stream(self.device).record_event() if self.on_cuda else None
                yield from earlier
                earlier = _unpack(strips, outputs, done, pooled)
            yield from earlier

    @torch.no_grad()
    @full_fp32()
    def forward(self, x: Tensor) -> Tensor:
        """The steps on a batch of one size, which is normalised already: (batch, channels, height, width)."""
        x = self._widened(x.permute(0, 2, 3, 1).to(self.device))
        for step in self.steps:
            x = step(x)
        return x

    def _widened(self, x: Tensor) -> Tensor:
        """From (batch, height, width, channels) to the first step's input."""
        x = nn.functional.pad(x.to(self.dtype), (0, -x.shape[3] % _CHANNEL_MULTIPLE))
        return x.contiguous().permute(0, 3, 1, 2)

    @torch.inference_mode()
    @full_fp32()
    def _start(self, strip: Strip, pooled: bool) -> _Output:
        x = torch.addcmul(self.shift, strip.assemble(self.device), self.gain)
        x = self._widened(x[None])
        along, starts, lengths = 2 + strip.axis, strip.starts, strip.lengths
        for step in self.steps:
            if reach(step):
                edges = np.add.outer([np.subtract(starts, reach(step)), np.add(starts, lengths)], range(reach(step)))
                x.index_fill_(along, torch.from_numpy(edges.ravel()).to(self.device, non_blocking=self.on_cuda), 0)
            after = [length_after(step, length) for length in lengths]
            if not isinstance(step, Stretch):
                x, starts = step(x), [start >> pools(step) for start in starts]
            elif min(x.shape[2:]) < step.side or after != lengths:
                x = torch.cat([step(x.narrow(along, *extent)) for extent in zip(starts, lengths, strict=True)], along)
                starts = [0, *accumulate(after[:-1])]
            lengths = after
        x = x[0].permute(1, 2, 0)
        x = x.mean(1 - strip.axis, keepdim=True, dtype=torch.float32) if pooled else x.float()
        return x.contiguous().to("cpu", non_blocking=self.on_cuda), starts, lengths


def _unpack(
    strips: Sequence[Strip], outputs: Sequence[_Output], done: torch.cuda.Event | None, pooled: bool
) -> Iterator[np.ndarray]:
    """Each picture's maps, in the order that the pictures came."""
    if done:
        done.synchronize()
    results: dict[int, np.ndarray] = {}
    for strip, (output, starts, lengths) in zip(strips, outputs, strict=True):
        whole, lead = output.numpy(), (slice(None),) * strip.axis
        maps = [whole[*lead, start : start + length] for start, length in zip(starts, lengths, strict=True)]
        maps = [one.mean(axis=(0, 1)) for one in maps] if pooled else maps
        copies = len(maps) // len(strip.members)
        results |= {member: np.stack(maps[i * copies : (i + 1) * copies]) for i, member in enumerate(strip.members)}
    yield from (results[member] for member in sorted(results))
