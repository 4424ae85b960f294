"""Runs any other timm model whole, so that a ResNet or a ViT can be compared with VGG under one protocol."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vggzoo.devices import full_fp32
from vggzoo.errors import SettingError
from vggzoo.parallel import batches

_MULTIPLES = 1, 32, 64, 128, 256
"""Nets that add maps of different depths, as DLA does, or attend within blocks take only some sides."""


class GenericBackend:
    """Its output is the model's own pooled features, or its logits: a map of one position.

    The model's input is RGB pixels @ `mixing` + `shift`.
    """

    def __init__(
        self, model: Any, logits: bool, mixing: np.ndarray, shift: np.ndarray, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.logits = model.to(device), logits
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):  # a Conv3d, as LambdaNets have, would refuse
                layer.to(memory_format=torch.channels_last)
        self.device, self.dtype = device, dtype
        self.mixing, self.shift = torch.from_numpy(mixing).to(device), torch.from_numpy(shift).to(device)
        self.batch_pixels = 2**18 if device.type == "cpu" else 2**22
        self._refused: dict[tuple[int, ...], str] = {}

    def channels(self) -> int:
        """Found by running it, since not every model's attributes tell."""
        return self._forward([np.zeros((*self.model.pretrained_cfg["input_size"][1:], 3), np.uint8)], False).shape[-1]

    def takes_one_size(self) -> bool:
        """timm's config says so of most such models, but not of all."""
        _, height, width = self.model.pretrained_cfg["input_size"]
        with suppress(SettingError):
            self._forward([np.zeros((height, 2 * width + 32, 3), np.uint8)], False)
            return False
        return True

    def run(self, views: Iterable[np.ndarray], flip: bool, pooled: bool) -> Iterator[list[np.ndarray]]:
        for batch in batches(views, lambda view: view.shape[0] * view.shape[1], self.batch_pixels):
            alike = defaultdict(list)
            for view in batch:
                alike[view.shape].append(view)
            outputs = {shape: iter(self._forward(group, flip)) for shape, group in alike.items()}
            for view in batch:
                output = next(outputs[view.shape])
                yield [output if pooled else output[:, None, None]]

    @torch.inference_mode()
    @full_fp32()
    def _forward(self, views: Sequence[np.ndarray], flip: bool) -> np.ndarray:
        """(views, 1 or 2, channels). Where the model fails on their size, they are resized to a round one."""
        x = torch.from_numpy(np.stack(views)).to(self.device).float() @ self.mixing + self.shift
        x = torch.stack([x, x.flip(2)], dim=1).flatten(0, 1) if flip else x
        height, width = x.shape[1:3]
        for multiple in _MULTIPLES:
            size = tuple(max(1, round(side / multiple)) * multiple for side in (height, width))
            if size in self._refused:
                continue
            try:
                return self._output(x.permute(0, 3, 1, 2), size).reshape(len(views), 1 + flip, -1).cpu().numpy()
            except (RuntimeError, AssertionError, ValueError, IndexError) as error:
                if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                    raise
                self._refused[size] = str(error).partition("\n")[0]
        raise SettingError(
            f"{self.model.pretrained_cfg['architecture']} fails on a picture of {width}×{height} pixels "
            f"({self._refused[height, width]}). Choose another scale."
        )

    def _output(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        if size != x.shape[2:]:
            x = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            if self.logits:
                return self.model(x).float()
            return self.model.forward_head(self.model.forward_features(x), pre_logits=True).float()
