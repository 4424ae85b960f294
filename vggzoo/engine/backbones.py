"""Runs any other timm model whole, so that a ResNet or a ViT can be compared with VGG under one protocol."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from vggzoo.devices import full_fp32
from vggzoo.engine.streams import batches


class BackboneBackend:
    """Its output is the model's own pooled features, or its logits: a map of one position."""

    def __init__(
        self, model: Any, logits: bool, gain: np.ndarray, shift: np.ndarray, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.logits = model.to(device, memory_format=torch.channels_last), logits
        self.device, self.dtype = device, dtype
        self.gain, self.shift = torch.from_numpy(gain).to(device), torch.from_numpy(shift).to(device)
        self.batch_pixels = 2**18 if device.type == "cpu" else 2**22

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[np.ndarray]:
        for batch in batches(views, lambda view: view.shape[0] * view.shape[1], self.batch_pixels):
            alike = defaultdict(list)
            for view in batch:
                alike[view.shape].append(view)
            outputs = {shape: iter(self._forward(group, flip)) for shape, group in alike.items()}
            for view in batch:
                output = next(outputs[view.shape])
                yield output if pooled else output[:, None, None]

    @torch.inference_mode()
    @full_fp32()
    def _forward(self, views: Sequence[np.ndarray], flip: bool) -> np.ndarray:
        """(views, 1 or 2, channels)"""
        x = torch.addcmul(self.shift, torch.from_numpy(np.stack(views)).to(self.device), self.gain)
        x = torch.stack([x, x.flip(2)], dim=1).flatten(0, 1) if flip else x
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            features = self.model.forward_features(x.permute(0, 3, 1, 2))
            output = self.model.forward_head(features, pre_logits=not self.logits)
        return output.float().reshape(len(views), 1 + flip, -1).cpu().numpy()
