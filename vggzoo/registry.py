"""Finds the plugins, tells timm about their nets, and turns what a user calls a model into one."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vggzoo.errors import SettingError, did_you_mean
from vggzoo.models.spec import Spec
from vggzoo.weights.record import Weights

if TYPE_CHECKING:
    from torch import nn

GROUP = "vggzoo.models"
DEFAULT_MODEL = "vgg_d_repro"  # the paper finds D and E equal as descriptors, and D costs a fifth less

# Named here as well as in pyproject.toml, so that it comes first and is found in a checkout that is not installed.
_BUILT_IN = EntryPoint("built-in", "vggzoo_plugins.vgg:ZOO", GROUP)
_TIMM_CONFIG = {"pool_size": (7, 7), "interpolation": "bilinear", "first_conv": "features.0", "classifier": "head.fc"}


@dataclass(frozen=True)
class RecipeFile:
    """A training recipe that a plugin offers: `vggzoo train NAME` reads the TOML file at `path`."""

    name: str
    path: Path


@dataclass
class Zoo:
    """Everything that the plugins offer, by name."""

    nets: dict[str, Spec] = field(default_factory=dict)
    weights: dict[str, Weights] = field(default_factory=dict)
    recipes: dict[str, RecipeFile] = field(default_factory=dict)

    def weights_of(self, net: str) -> list[Weights]:
        return [weights for weights in self.weights.values() if weights.net == net]


@cache
def zoo() -> Zoo:
    """Load every plugin once. A broken one costs a warning and nothing else."""
    found = Zoo()
    shelves: dict[type, dict[str, Any]] = {Spec: found.nets, Weights: found.weights, RecipeFile: found.recipes}
    for point in [_BUILT_IN, *(point for point in entry_points(group=GROUP) if point.value != _BUILT_IN.value)]:
        try:
            offers = [(shelves[type(item)], item) for item in point.load()]
        except Exception as error:
            warnings.warn(f'The vggzoo plugin "{point.name}" ({point.value}) is left out: {error!r}', stacklevel=1)
            continue
        for shelf, item in offers:
            shelf.setdefault(item.name, item)
    return found


@cache
def register() -> None:
    """Give timm every net with all its weights at once: registering a name again would erase its tags."""
    from timm.models import generate_default_cfgs, register_model

    configs = {name: _TIMM_CONFIG for name in zoo().nets if not zoo().weights_of(name)}
    configs |= {name: _TIMM_CONFIG | weights.timm_config() for name, weights in zoo().weights.items()}
    # timm reads the configs from the factory's module, and takes that module's last name for the family.
    family = sys.modules[f"{__name__}.vgg"] = ModuleType(f"{__name__}.vgg")
    vars(family)["default_cfgs"] = generate_default_cfgs(dict(configs))
    for spec in zoo().nets.values():
        factory = _factory(spec)
        factory.__name__, factory.__module__, factory.__doc__ = spec.name, family.__name__, spec.description
        register_model(factory)


def _factory(spec: Spec) -> Callable[..., "nn.Module"]:
    def create(pretrained: bool = False, **options: Any) -> "nn.Module":
        from vggzoo.models.factory import build  # imports timm, which may be half-way through importing us

        return build(spec, pretrained, **options)

    return create


def load_model(name: str, *, pretrained: bool = True, **options: Any) -> "nn.Module":
    """The model that `--model` names, in eval mode: a timm name, `hf-hub:owner/repo`, or a folder."""
    import timm

    if (Path(name) / "config.json").is_file():
        name = f"local-dir:{name}"
    elif not name.startswith(("hf-hub:", "local-dir:")) and not timm.is_model(name):
        raise SettingError(
            f'"{name}" is neither a model nor a folder with a config.json.{did_you_mean(name, zoo().nets)} '
            "`vggzoo models` lists the nets."
        )
    return timm.create_model(name, pretrained=pretrained, **options).eval()
