"""What is known about one set of weights."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Weights:
    """Weights for the net called `net`, known to timm as `net.tag`. The first given for a net are its default."""

    net: str
    tag: str
    hub: str
    """The Hub repository that holds `model.safetensors`, as `owner/repo` or `owner/repo@revision`."""
    origin: str
    """Who trained them, and on what."""
    licence: str
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """With `std`, what the net's input is: (RGB in 0–1 minus mean) / std."""
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"

    @property
    def name(self) -> str:
        return f"{self.net}.{self.tag}"

    def timm_config(self) -> dict[str, Any]:
        """This record in the words of timm's `PretrainedCfg`."""
        return {
            "hf_hub_id": self.hub,
            "description": self.origin,
            "license": self.licence,
            "mean": self.mean,
            "std": self.std,
            "interpolation": self.interpolation,
        }
