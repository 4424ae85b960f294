"""A plain net as the files that the peers load. Each is written once, also for the processes that a row starts."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

# The `mnnconvert` command would install a logger and report home. The module behind it does neither.
_MNN_CONVERTER = (sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)")


class _NativeLRN(nn.LocalResponseNorm):
    """Exports as ONNX's own operator, for which the peers have kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(x)
        settings = {"size": self.size, "alpha": self.alpha, "beta": self.beta, "bias": self.k}
        return torch.onnx.ops.symbolic("::LRN", (x,), settings, dtype=x.dtype, shape=x.shape)


class Dense(nn.Module):
    """A timm VGG from uint8 pixels to relu7, the logits or the last convolution's ReLU, averaged over positions."""

    def __init__(self, model: nn.Module, logits: bool = False, fc: bool = True) -> None:
        super().__init__()
        hidden = model.pre_logits
        trunk = (_NativeLRN(5, 5 * one.alpha, 0.75, one.k) if hasattr(one, "alpha") else one for one in model.features)
        *convolutions, pool5 = trunk
        self.body = nn.Sequential(*convolutions, *([pool5, hidden.fc1, nn.ReLU(), hidden.fc2, nn.ReLU()] if fc else []))
        self.head = model.head.fc if logits else nn.Identity()
        self.register_buffer("mean", 255 * torch.tensor(model.pretrained_cfg["mean"]))
        self.register_buffer("std", 255 * torch.tensor(model.pretrained_cfg["std"]))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor, layout: torch.memory_format = torch.channels_last) -> Tensor:
        x = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2).to(self.body[0].weight.dtype)
        x = self.body(x if layout == torch.channels_last else x.contiguous())
        return self.head(x.mean((2, 3))).float()


@dataclass(frozen=True)
class Converted:
    net: Dense
    folder: Path
    """For this net alone."""

    def _file(self, name: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def onnx(self) -> Path:
        if not (path := self._file("net.onnx")).exists():
            example = torch.zeros(2, 288, 320, 3, dtype=torch.uint8)
            free = {"pixels": dict.fromkeys((0, 1, 2), torch.export.Dim.DYNAMIC)}
            torch.onnx.export(self.net, (example,), path, dynamic_shapes=free, verbose=False)
        return path

    def mnn(self) -> Path:
        if not (path := self._file("net.mnn")).exists():
            command = [*_MNN_CONVERTER, "-f", "ONNX", "--modelFile", self.onnx(), "--MNNModel", path]
            printed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
            if not path.exists():
                raise RuntimeError(f"MNN could not convert the net:\n{printed}")
        return path

    def ncnn(self) -> tuple[Path, Path]:
        """The layers and the weights. This net starts after the normalisation, at the blob named 0."""
        layers, weights = self._file("net.param"), self._file("net.bin")
        if not layers.exists():
            with weights.open("wb") as file:
                for layer in self.net.modules():
                    if isinstance(layer, nn.Conv2d | nn.Linear):
                        file.write(bytes(4))  # the tag for fp32
                        file.writelines(values.contiguous().numpy().data for values in (layer.weight, layer.bias))
            lines = ["Input input 0 1 0"]
            for blob, (kind, settings) in enumerate(_ncnn_layers(self.net)):
                lines.append(f"{kind} layer{blob} 1 1 {blob} {blob + 1} {settings}")
            layers.write_text("\n".join(["7767517", f"{len(lines)} {len(lines)}", *lines, ""]))
        return layers, weights


def _ncnn_layers(net: Dense) -> Iterator[tuple[str, str]]:
    """Each layer's kind, and its settings by ncnn's numbers for them."""
    for layer in net.body:
        match layer:
            case nn.Conv2d(out_channels=width, kernel_size=(size, _), padding=(padding, _)):
                yield "Convolution", f"0={width} 1={size} 4={padding} 5=1 6={layer.weight.numel()} 9=1"
            case nn.ReLU():
                pass  # every convolution has one, which is its 9=1
            case nn.MaxPool2d():
                yield "Pooling", f"0=0 1=2 2=2 5={int(not layer.ceil_mode)}"
            case nn.LocalResponseNorm():
                yield "LRN", f"0=0 1={layer.size} 2={layer.alpha:e} 3={layer.beta:e} 4={layer.k:e}"
            case _:
                raise NotImplementedError(f"no ncnn layer is written for {layer}")
    yield "Pooling", "0=1 4=1"  # the mean over positions
    if isinstance(net.head, nn.Linear):
        yield "InnerProduct", f"0={net.head.out_features} 1=1 2={net.head.weight.numel()}"
