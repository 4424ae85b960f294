"""Runs a net's steps through torch, on strips of pictures: for GPUs, and for processors with a matrix unit.

A GPU wants tensors of few shapes, so pictures with the same short side go end to end in a strip, with gaps between
them. Clearing the edges of the gaps before each step gives every picture the zero padding that it would have had alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.devices import full_fp32
from vggzoo.engine.plan import Convolution, Plan, Step, Stretch, length_after, pools, stride
from vggzoo.parallel import batches, run_ahead, workers

_CHANNEL_MULTIPLE = 8  # what matrix units want
_STRIPS_A_BATCH = 4

_Output = tuple[Tensor, list[int], list[int]]
"""A strip's maps on the host, as (height, width, channels), with each one's start and length."""

_LENGTHS = 4  # a strip has one of this many lengths, since each new shape costs the device a search for kernels


@dataclass(frozen=True)
class Strip:
    members: list[int]
    """Which of the given pictures it holds."""
    axis: int
    """Its direction: 0 down, 1 across."""
    breadth: int
    pixels: Tensor
    """(pixels, channels): the pictures in reading order, one after another."""
    sources: Tensor
    """(2, length): for each position along the strip, the index of its first pixel and the stride to its next."""
    starts: list[int]
    lengths: list[int]
    """With `starts`, where each picture lies. Its mirror image, if wanted, comes next."""

    def assemble(self, device: torch.device) -> Tensor:
        """(height, width, channels) on the device, with arbitrary pixels in the gaps."""
        first, pitch = self.sources.to(device, non_blocking=True)
        index = first + pitch * torch.arange(self.breadth, device=device)[:, None]
        return self.pixels.to(device, non_blocking=True)[index if self.axis else index.T.contiguous()]


class TorchBackend:
    def __init__(self, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.on_cuda = device, dtype, device.type == "cuda"
        self.gain, self.shift = (torch.from_numpy(values).to(device) for values in (plan.gain, plan.shift))
        first, *rest = plan.steps
        assert isinstance(first, Convolution)
        steps = [first.padded(len(plan.gain) + -len(plan.gain) % _CHANNEL_MULTIPLE, len(first.bias)), *rest]
        self.steps = [step.to(device, dtype) if isinstance(step, Convolution) else step for step in steps]
        self.outputs = plan.outputs
        memory = torch.cuda.get_device_properties(device).total_memory if self.on_cuda else 2**31
        self.strip_pixels = min(2**22, memory // 4096)

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[list[np.ndarray]]:
        budget = _STRIPS_A_BATCH * self.strip_pixels // (1 + flip)
        gathered = batches(views, lambda view: view.shape[0] * view.shape[1], budget)
        pack = Packer(self.steps, self.strip_pixels, flip, pinned=self.on_cuda)
        with workers(1) as packer:
            earlier: Iterator[list[np.ndarray]] = iter(())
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
        x = self.widened(x.permute(0, 2, 3, 1).to(self.device))
        for step in self.steps:
            x = step(x)
        return x

    def widened(self, x: Tensor) -> Tensor:
        """From (batch, height, width, channels) to the first step's input."""
        x = nn.functional.pad(x.to(self.dtype), (0, -x.shape[3] % _CHANNEL_MULTIPLE))
        return x.contiguous().permute(0, 3, 1, 2)

    @torch.inference_mode()
    @full_fp32()
    def _start(self, strip: Strip, pooled: bool) -> list[_Output]:
        outputs = []
        x = torch.addcmul(self.shift, strip.assemble(self.device), self.gain)
        x = self.widened(x[None])
        along, starts, lengths = 2 + strip.axis, strip.starts, strip.lengths
        for index, step in enumerate(self.steps):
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
            if index in self.outputs:
                y = x[0].permute(1, 2, 0)
                y = y.mean(1 - strip.axis, keepdim=True, dtype=torch.float32) if pooled else y.float()
                outputs.append((y.contiguous().to("cpu", non_blocking=self.on_cuda, copy=True), starts, lengths))
        return outputs


def _unpack(
    strips: Sequence[Strip], outputs: Sequence[list[_Output]], done: torch.cuda.Event | None, pooled: bool
) -> Iterator[list[np.ndarray]]:
    """Each picture's maps, in the order that the pictures came."""
    if done:
        done.synchronize()
    results = defaultdict(list)
    for strip, own in zip(strips, outputs, strict=True):
        for output, starts, lengths in own:
            whole, lead = output.numpy(), (slice(None),) * strip.axis
            maps = [whole[*lead, start : start + length] for start, length in zip(starts, lengths, strict=True)]
            maps = [one.mean(axis=(0, 1)) for one in maps] if pooled else maps
            flips = len(maps) // len(strip.members)
            for at, member in enumerate(strip.members):
                results[member].append(np.stack(maps[at * flips : (at + 1) * flips]))
    yield from (results[member] for member in sorted(results))


def reach(step: Step) -> int:
    """How far past a map's edge a step reads."""
    if isinstance(step, nn.MaxPool2d):
        return int(step.ceil_mode)  # zeros do no harm there, since ReLU came before
    return step.padding if isinstance(step, Convolution) else 0


class Packer:
    def __init__(self, steps: Sequence[Step], strip_pixels: int, flip: bool, pinned: bool) -> None:
        self.steps, self.strip_pixels, self.flip, self.pinned = steps, strip_pixels, flip, pinned
        self.grid = stride(steps)
        self.slot = cache(self._slot)

    def __call__(self, views: Sequence[np.ndarray]) -> list[Strip]:
        alike = defaultdict(list)
        for member, view in enumerate(views):
            axis = int(view.shape[1] >= view.shape[0])
            alike[axis, view.shape[1 - axis]].append(member)

        def room(member: int) -> int:
            return self.slot(max(views[member].shape[:2])) * (1 + self.flip)

        return [
            self._strip(views, members, axis, breadth)
            for (axis, breadth), group in alike.items()
            for members in batches(group, room, _LENGTHS * self._unit(breadth))
        ]

    def _unit(self, breadth: int) -> int:
        return _round_up(self.strip_pixels // _LENGTHS // breadth + 1, self.grid)

    def _slot(self, length: int) -> int:
        """Room for a picture and a gap that outlasts every pooling, up to where the next picture may start."""
        needed, cell = length, 1
        for step in self.steps:
            if reach(step):
                needed = max(needed, (length + reach(step)) * cell)
            length, cell = length_after(step, length), cell << pools(step)
        return _round_up(needed, self.grid)

    def _strip(self, views: Sequence[np.ndarray], members: list[int], axis: int, breadth: int) -> Strip:
        pictures = [views[member] for member in members]
        shape = (sum(picture.shape[axis] for picture in pictures) * breadth, pictures[0].shape[2])
        pixels = torch.empty(shape, dtype=getattr(torch, pictures[0].dtype.name), pin_memory=self.pinned)
        np.concatenate([picture.reshape(-1, shape[1]) for picture in pictures], out=pixels.numpy())

        lengths = [picture.shape[axis] for picture in pictures for _ in range(1 + self.flip)]
        *starts, end = np.cumsum([0, *map(self.slot, lengths)]).tolist()
        sources = np.zeros((2, _round_up(end, self._unit(breadth))), np.int64)
        places, origin = iter(starts), 0
        for height, width, _ in (picture.shape for picture in pictures):
            for corner, rightwards in [(origin, 1), (origin + width - 1, -1)][: 1 + self.flip]:
                start, strides, length = next(places), (width, rightwards), (height, width)[axis]
                sources[0, start : start + length] = corner + strides[axis] * np.arange(length)
                sources[1, start : start + length] = strides[1 - axis]
            origin += height * width
        return Strip(members, axis, breadth, pixels, torch.from_numpy(sources), starts, lengths)


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
