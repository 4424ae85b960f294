"""The ways to compute a perceptual distance, each with its best settings. All take RGB in 0–1 and give (n,) values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

import vggzoo
from benchmarks.race import OURS
from tests.perceptual.references import authors_dists, authors_lpips, torchvision_weights_from_the_hub
from vggzoo.models.layers import Normalise, layers_through
from vggzoo.models.load import load_trunk

Distance = Callable[[Tensor, Tensor], Tensor]
Makers = dict[str, Callable[[str], Distance]]
"""Each is given the device. The first is the reference for the others' errors."""

# Uncached, since a setting changes its module in place.
_lpips, _dists = authors_lpips.__wrapped__, authors_dists.__wrapped__
_MODEL = "vgg_d_repro"
_CONTENT = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_3": 1.0, "conv4_3": 1.0, "conv5_3": 1.0}
_STYLE = {"relu1_1": 1.0, "relu2_1": 1.0, "relu3_1": 1.0}


@dataclass(frozen=True)
class Setting:
    channels_last: bool = False
    autocast: torch.dtype | None = None
    compiled: bool = False

    def __call__(self, make: Callable[[], nn.Module], device: str, **options: bool) -> Distance:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        module = make().requires_grad_(False).to(device, memory_format=layout)
        forward = torch.compile(module, dynamic=False) if self.compiled else module

        def distance(x: Tensor, y: Tensor) -> Tensor:
            x, y = (one.contiguous(memory_format=layout) for one in (x, y))
            freezing = torch._inductor.config.patch(freezing=not x.requires_grad)
            with freezing, torch.autocast(device, self.autocast, enabled=bool(self.autocast)):
                return forward(x, y, **options).flatten()

        return distance


_FP32 = {"": Setting(), ", channels-last": Setting(channels_last=True)}
_BF16 = {", bf16": Setting(autocast=torch.bfloat16), ", channels-last, bf16": Setting(True, torch.bfloat16)}
_FP16 = {", fp16": Setting(autocast=torch.float16), ", channels-last, fp16": Setting(True, torch.float16)}
_COMPILED = {", compiled": Setting(True, compiled=True), ", compiled, bf16": Setting(True, torch.bfloat16, True)}


def _forms(name: str, make: Callable[[], nn.Module], settings: dict[str, Setting], **options: bool) -> Makers:
    return {name + suffix: partial(setting, make, **options) for suffix, setting in settings.items()}


def _torchmetrics() -> nn.Module:
    """The metric's net, without its range checks and its list of scores, and with the authors' trunk.

    Its own has the same layers, but defines a class in every call, for which torch would compile anew each time.
    """
    with torchvision_weights_from_the_hub():
        model = LearnedPerceptualImagePatchSimilarity("vgg").net
    model.net = _lpips().net
    return model


def _lpips_with_fp32_weighting() -> nn.Module:
    """Autocast takes the learnt 1×1 convolutions to bf16 too, and so rounds the value itself to three digits."""
    model = _lpips()
    for layer in model.lins:
        layer.forward = partial(_in_fp32, layer.model)
    return model


def _in_fp32(layer: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float())


def lpips(device: str) -> Makers:
    if device == "cuda":
        peers = _forms("lpips", _lpips, _FP32 | _FP16 | _BF16, normalize=True)
    else:
        settings, mixed = _FP32 | _BF16 | _COMPILED, {", compiled, bf16 trunk": _COMPILED[", compiled, bf16"]}
        peers = _forms("lpips", _lpips, settings, normalize=True)
        peers |= _forms("lpips", _lpips_with_fp32_weighting, mixed, normalize=True)
        peers |= _forms("torchmetrics", _torchmetrics, settings, normalize=True)
    return peers | {OURS: lambda _: vggzoo.LPIPS(input_range=(0, 1))}


class _PlainLayers(nn.Module):
    """What `vggzoo.Layers` gives, in eager torch."""

    def __init__(self) -> None:
        super().__init__()
        model = load_trunk(_MODEL)
        self.normalise, self.layers = Normalise(model), nn.ModuleDict(layers_through(model, "conv5_3"))
        for name, layer in self.layers.items():
            if isinstance(layer, nn.ReLU):
                layer.inplace = name.replace("relu", "conv") not in _CONTENT

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x, maps = self.normalise(x), {}
        for name, layer in self.layers.items():
            x = layer(x)
            if name in _CONTENT | _STYLE:
                maps[name] = x
        return maps


class _Loss(nn.Module):
    """Content and style terms as a user writes them over a net's layers."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        a, b = self.layers(x), self.layers(y)
        terms = [(weight, a[name] - b[name]) for name, weight in _CONTENT.items()]
        terms += [(weight, _gram(a[name]) - _gram(b[name])) for name, weight in _STYLE.items()]
        return sum(weight * term.abs().mean(tuple(range(1, term.ndim))) for weight, term in terms)


def _gram(maps: Tensor) -> Tensor:
    rows = maps.flatten(2)
    return rows @ rows.mT / maps[0].numel()


_PLAIN_LOSS = {"torch, channels-last": partial(Setting(channels_last=True), lambda: _Loss(_PlainLayers()))}

DISTS = _forms("DISTS_pytorch", _dists, _FP32, require_grad=True) | {OURS: lambda _: vggzoo.DISTS(input_range=(0, 1))}
LOSS = _PLAIN_LOSS | {
    OURS: lambda _: vggzoo.PerceptualLoss(_MODEL, content=_CONTENT, style=_STYLE, distance="l1", input_range=(0, 1))
}
LAYERS = _PLAIN_LOSS | {
    OURS: lambda _: _Loss(vggzoo.Layers(_MODEL, [*_CONTENT, *_STYLE], normalise=True, precision="fp32"))
}
