"""What a plugin offers, as data: a net, a set of weights, or a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vggzoo.paper import crop_share


@dataclass(frozen=True)
class Spec:
    """A net, for a plugin: blocks of convolutions, each ending in 2×2 max pooling, then fc6, fc7 and fc8.

    Args:
        name, description: What timm calls it, and a line for `vggzoo models`.
        blocks: The kernel size of each convolution, block by block.
        widths, hidden: The channels of each block, and of fc6 and fc7.
        lrn, batch_norm: Local response normalisation after the first convolution; batch norm after each.

    Example:
        >>> net_a = Spec("my_a", ((3,), (3,), (3, 3), (3, 3), (3, 3)))
    """

    name: str
    blocks: tuple[tuple[int, ...], ...]
    description: str = ""
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)
    hidden: int = 4096
    lrn: bool = False
    batch_norm: bool = False

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f'A net\'s name holds letters, digits and underscores only, unlike "{self.name}".')
        if len(self.blocks) != len(self.widths):
            raise ValueError(f"{self.name} has {len(self.blocks)} blocks and {len(self.widths)} widths.")
        if not all(block and all(size % 2 for size in block) for block in self.blocks):
            raise ValueError(f"Each block of {self.name} needs a convolution, and each kernel an odd size.")


@dataclass(frozen=True)
class Weights:
    """Weights for a plugin to offer. The first given for a net are its default.

    Args:
        net, tag: timm knows them as `net.tag`.
        source: A Hub repository with a `model.safetensors`, as "owner/repo[@revision]", or the `Path` of such a file.
        origin, licence: Who trained them, on what, and on which terms.
        mean, std: The net takes (RGB in 0–1 minus mean) / std.
        interpolation, short_side: How a test image is resized.
        ceil_pooling: Whether pooled sizes round up, as in Caffe.
        class_names: In the order of fc8's outputs. None means ImageNet's thousand.
        derived: Whether `source` is for this net without its 1×1 layers and LRN, and is fitted to it on loading.

    Example:
        >>> birds = Weights("vgg_d_repro", "birds", "you/birds", "Tuned on birds", "mit", class_names=["tit", "wren"])
    """

    net: str
    tag: str
    source: str | Path
    origin: str
    licence: str
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    short_side: int = 256
    ceil_pooling: bool = False
    class_names: Sequence[str] | None = None
    derived: bool = False

    def __post_init__(self) -> None:
        if not self.tag.replace("-", "").replace("_", "").isalnum():
            raise ValueError(f'A tag holds letters, digits, hyphens and underscores only, unlike "{self.tag}".')
        if not (self.source and self.origin and self.licence):
            raise ValueError(f"{self.name} needs a source, an origin and a licence.")

    @property
    def name(self) -> str:
        return f"{self.net}.{self.tag}"

    def timm_config(self) -> dict[str, Any]:
        """This record in the words of timm's `PretrainedCfg`."""
        classes = {"label_names": self.class_names, "num_classes": len(self.class_names)} if self.class_names else {}
        return classes | {
            "file" if isinstance(self.source, Path) else "hf_hub_id": str(self.source),
            "description": self.origin,
            "license": self.licence,
            "mean": self.mean,
            "std": self.std,
            "interpolation": self.interpolation,
            "crop_pct": crop_share(self.short_side),
        }


@dataclass(frozen=True)
class RecipeFile:
    """A training recipe for a plugin to offer: `vggzoo train NAME` reads the TOML file at `path`.

    Example:
        >>> slim = RecipeFile("slim", Path("slim.toml"))
    """

    name: str
    path: Path
