"""Pillow's antialiased bilinear resizing, for a whole batch of unequal patches on the GPU.

On ILSVRC's JPEGs resizing is a third of a worker's time, and the workers are what an H100 waits for.
"""

import torch
from torch import Tensor

from vggzoo.training.cutting import MOST_SHRINKING
from vggzoo.weights.record import CROP

_TAPS = 2 * MOST_SHRINKING


def filters(patches: Tensor) -> tuple[Tensor, Tensor]:
    """For `cutting.Patch` rows (n, 6): the bytes that each column and row of a crop reads, and with which weights.

    Both are (n, 2, taps, 224), columns first. The bytes count from the patch's start.
    """
    size, corner, step = (patches[:, at : at + 2, None, None] for at in (0, 2, 4))
    reach = step.clamp(min=1)
    centres = corner + step * torch.arange(0.5, CROP, device=patches.device)
    taps = (centres - reach + 0.5).floor() + torch.arange(_TAPS, device=patches.device)[:, None]
    weights = (1 - (taps + 0.5 - centres).abs() / reach).clamp(min=0) * ((taps >= 0) & (taps < size))
    places = 3 * taps.clamp(min=0).minimum(size - 1)
    places[:, 1] *= size[:, 0]
    return places.int(), weights / weights.sum(2, keepdim=True)


def resample(packed: Tensor, starts: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """The crops, uint8 (n, 224, 224, 3), of RGB patches that begin at `starts` in `packed`."""
    channels = starts[:, None, None, None] + torch.arange(3, device=packed.device, dtype=starts.dtype)
    total = packed.new_zeros((), dtype=torch.float32)
    for row in range(_TAPS):
        lines = channels + places[:, 1, row, :, None, None]
        line = sum(
            packed[lines + places[:, 0, column, None, :, None]] * weights[:, 0, column, None, :, None]
            for column in range(_TAPS)
        )
        total = total + line * weights[:, 1, row, :, None, None]
    return (total + 0.5).to(torch.uint8)
