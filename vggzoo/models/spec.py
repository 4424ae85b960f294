"""What a plugin offers, as data: a net, a set of weights, or a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vggzoo.paper import crop_share

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Spec:
    """Blocks of convolutions, each ending in 2×2 max pooling, then fc6, fc7 and the classifier fc8."""

    name: str
    blocks: tuple[tuple[int, ...], ...]
    """The kernel size of each convolution, block by block."""
    description: str = ""
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)
    """The channels of each block."""
    hidden: int = 4096
    """The width of fc6 and fc7."""
    lrn: bool = False
    """Local response normalisation after the first convolution."""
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
    """Weights for the net called `net`, known to timm as `net.tag`. The first given for a net are its default."""

    net: str
    tag: str
    source: str | Path
    """A Hub repository that holds `model.safetensors`, as "owner/repo[@revision]", or the `Path` of such a file."""
    origin: str
    """Who trained them, and on what."""
    licence: str
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """With `std`, what the net's input is: (RGB in 0–1 minus mean) / std."""
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    short_side: int = 256
    """The short side Q of a test image that suits them."""
    ceil_pooling: bool = False
    """Pooled sizes round up, as in Caffe."""
    class_names: Sequence[str] | None = None
    """In the order of fc8's outputs. None means ImageNet's thousand."""
    derived: bool = False
    """`source` holds weights for this net without its 1×1 layers and its LRN, and they are fitted to it on loading."""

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
    """A training recipe that a plugin offers: `vggzoo train NAME` reads the TOML file at `path`."""

    name: str
    path: Path
