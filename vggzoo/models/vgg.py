"""The plain network: the reference for the engine, and the module that timm hands out."""

from itertools import pairwise
from typing import Final

import timm.models
import torch
from timm.layers import ClassifierHead
from timm.models import checkpoint
from timm.models.vgg import ConvMlp
from torch import Tensor, nn

from vggzoo.errors import SettingError
from vggzoo.models.spec import Spec
from vggzoo.paper import WINDOW

LRN_GAIN = 2.0**-0.75  # what local response normalisation multiplies small activations by


class LocalResponseNorm(nn.Module):
    """AlexNet's normalisation, always in fp32."""

    k: Final[float] = 2.0
    alpha: Final[float] = 1e-4

    def forward(self, x: Tensor) -> Tensor:
        # PyTorch divides alpha by the window.
        return nn.functional.local_response_norm(x.float(), 5, alpha=5 * self.alpha, beta=0.75, k=self.k).to(x.dtype)


class VGG(timm.models.VGG):
    """timm's VGG, with its parameter names and methods, built from a `Spec` and with the paper's dropout.

    `ceil_pooling` rounds pooled sizes up, as Caffe does.
    """

    def __init__(
        self,
        cfg: Spec,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.5,
        output_stride: int = 32,
        ceil_pooling: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if output_stride != 32:
            raise SettingError(f"{cfg.name} has no dilated form: output_stride must be 32, not {output_stride}.")
        nn.Module.__init__(self)
        self.num_classes, self.in_chans, self.drop_rate = num_classes, in_chans, drop_rate
        self.use_norm, self.grad_checkpointing = cfg.batch_norm, False

        with torch.device("meta"):  # so that torch does not draw 138 million numbers for us to overwrite
            self.features = _trunk(cfg, in_chans, ceil_pooling)
            self.pre_logits = ConvMlp(cfg.widths[-1], cfg.hidden, WINDOW, drop_rate=drop_rate)
            self.head = ClassifierHead(cfg.hidden, num_classes, pool_type=global_pool, drop_rate=drop_rate)
        self.num_features, self.head_hidden_size = cfg.widths[-1], self.head.num_features
        self.to(dtype=dtype)
        initialise(self, device or torch.get_default_device())

        # timm's taps: the end of each block before its pooling, and then the last pooling.
        pools = [index for index, layer in enumerate(self.features) if isinstance(layer, nn.MaxPool2d)]
        self.feature_ends = [*(index - 1 for index in pools), pools[-1]]
        self.feature_info = [
            {"num_chs": width, "reduction": 2**depth, "module": f"features.{end}"}
            for depth, (width, end) in enumerate(zip([*cfg.widths, cfg.widths[-1]], self.feature_ends, strict=True))
        ]

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def forward_features(self, x: Tensor) -> Tensor:
        if self.grad_checkpointing and not torch.jit.is_scripting():
            return self._checkpointed(x)
        return self.features(x)

    @torch.jit.unused
    def _checkpointed(self, x: Tensor) -> Tensor:
        """Keep only each block's input for the backward pass. No block starts with an in-place ReLU to spoil it."""
        starts = [0, *(end + 2 for end in self.feature_ends[:-1])]
        for start, stop in pairwise(starts):
            x = checkpoint(self.features[start:stop], x)
        return x


def _trunk(spec: Spec, channels: int, ceil_pooling: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for block, width in zip(spec.blocks, spec.widths, strict=True):
        for size in block:
            first = not layers
            layers.append(nn.Conv2d(channels, width, size, padding=size // 2))
            if spec.batch_norm:
                layers.append(nn.BatchNorm2d(width))
            layers.append(nn.ReLU(inplace=True))
            if spec.lrn and first:
                layers.append(LocalResponseNorm())
            channels = width
        layers.append(nn.MaxPool2d(2, ceil_mode=ceil_pooling))
    return nn.Sequential(*layers)


def initialise(part: nn.Module, device: torch.device | str) -> None:
    """Give layers on the meta device memory and Glorot's weights, which need no pre-training (section 3.1)."""
    if torch.device(device).type == "meta":
        return
    for layer in part.to_empty(device=device).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
