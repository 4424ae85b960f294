"""Lays pictures of many sizes into tensors of few shapes, which is what a GPU wants.

Pictures with the same short side go end to end in a strip, with gaps between them. Clearing the edges of the gaps
before each step gives every picture the zero padding that it would have had alone, and so the same result.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from vggzoo.engine.plan import Convolution, Step, length_after, pools, stride
from vggzoo.engine.streams import batches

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
