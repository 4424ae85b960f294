"""The forward pass of training: from a batch of bytes to the outputs of fc8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vggzoo.engine.building import on_tensors
from vggzoo.engine.lower import trunk_steps
from vggzoo.training.fused import compiled, fused_trunk

Trunk = Callable[[Tensor], Tensor]


def net_input(pixels: Tensor, flips: Tensor, offsets: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8 (n, h, w, 3) flipped, moved by `offsets` (n, 3) and scaled, as a channels-last (n, 3, h, w)."""
    pixels = torch.where(flips[:, None, None, None], pixels.flip(2), pixels)
    return ((pixels + offsets[:, None, None]) * scale).to(dtype).permute(0, 3, 1, 2)


def frozen_trunk(model: Any, dtype: torch.dtype) -> Trunk:
    """Convolutions that learn nothing need no gradients, so on a CPU they can run on the engine's quicker kernels."""
    maps, _ = on_tensors(trunk_steps(model), torch.device("cpu"), "bf16" if dtype == torch.bfloat16 else "fp32")
    return lambda x: maps(x).to(x.dtype)


class CropNet(nn.Module):
    """A VGG as it runs on 224×224 crops, sharing the model's parameters. `fuse` is the default on a GPU.

    fc6 and fc7 are stored as convolutions. On a crop they are plain matrix products, which are far quicker.
    """

    def __init__(self, model: Any, dropout: float, fuse: bool | None = None, frozen: Trunk | None = None) -> None:
        super().__init__()
        device = model.head.fc.weight.device
        self.model, self.dropout, self._frozen = model, dropout, frozen
        self._fuse = device.type == "cuda" if fuse is None else fuse
        # The trunk alone is compiled, so the fc layers' gradients, nine tenths of all, are exchanged while it runs.
        self._compiled_trunk = compiled(fused_trunk, device)

    def forward(self, x: Tensor) -> Tensor:
        """fp32 (n, outputs), computed in the type of `x`."""
        model, trunk = self.model, self._compiled_trunk if self.training else fused_trunk
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            x = trunk(list(model.features), x) if self._fuse else (self._frozen or model.features)(x)
            window = model.pre_logits.fc1.kernel_size
            if x.shape[2:] != window:  # a plugin's net with other than five blocks
                return model.forward_head(x).float()
            x = x.permute(0, 2, 3, 1).flatten(1)
            for fc in (model.pre_logits.fc1, model.pre_logits.fc2):
                x = functional.linear(x, fc.weight.permute(0, 2, 3, 1).flatten(1), fc.bias).relu()
                x = functional.dropout(x, self.dropout, self.training)
            if model.head.global_pool.feat_mult() == 2:  # catavgmax, of a single position
                x = x.repeat(1, 2)
            return model.head.fc(x).float()
