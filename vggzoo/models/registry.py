"""Finds the plugins, and tells timm about their nets."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, get_args

from vggzoo.models.spec import RecipeFile, Spec, Weights

if TYPE_CHECKING:
    from torch import nn

GROUP = "vggzoo.models"
DEFAULT_MODEL = "vgg_d_repro"  # the paper finds D and E equal as descriptors, and D costs a fifth less

# Named here as well as in pyproject.toml, so that it comes first and is found in a checkout that is not installed.
BUILT_IN = EntryPoint("built-in", "vggzoo_plugins.vgg:ZOO", GROUP)
_TIMM_CONFIG = {"pool_size": (7, 7), "interpolation": "bilinear", "first_conv": "features.0", "classifier": "head.fc"}

Offer = Spec | Weights | RecipeFile


@dataclass
class Zoo:
    """Everything that the plugins offer, by name."""

    nets: dict[str, Spec] = field(default_factory=dict)
    weights: dict[str, Weights] = field(default_factory=dict)
    recipes: dict[str, RecipeFile] = field(default_factory=dict)
    _plugins: dict[int, str] = field(default_factory=dict)

    def weights_of(self, net: str) -> list[Weights]:
        return [weights for weights in self.weights.values() if weights.net == net]

    def plugin_of(self, offer: Offer) -> str:
        return self._plugins[id(offer)]

    def add(self, offer: Offer, plugin: str) -> None:
        """The first to offer a name keeps it, so that a new plugin never changes what a built-in name means."""
        shelves: dict[type, dict[str, Any]] = {Spec: self.nets, Weights: self.weights, RecipeFile: self.recipes}
        shelf = shelves[type(offer)]
        holder = shelf.setdefault(offer.name, offer)
        if holder == offer:
            self._plugins.setdefault(id(holder), plugin)
        else:
            _warn(plugin, f'offers {offer.name}, a name that "{self.plugin_of(holder)}" has taken. The first stays.')


@cache
def zoo() -> Zoo:
    """Load every plugin once: the built-in one, then the others by name. A broken one costs a warning, no more."""
    found = Zoo()
    others = sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value))
    for point in [BUILT_IN, *(point for point in others if point.value != BUILT_IN.value)]:
        try:
            offers = _offers(point)
        except (Exception, SystemExit) as error:
            _warn(point.name, f"({point.value}) is left out: {error!r}. Repair or uninstall it.")
            continue
        for offer in offers:
            found.add(offer, point.name)
    for stray in [weights for weights in found.weights.values() if weights.net not in found.nets]:
        _warn(found.plugin_of(stray), f"offers weights for {stray.net}, a net that no plugin defines.")
        del found.weights[stray.name]
    return found


def _offers(point: EntryPoint) -> list[Offer]:
    spec = getattr(sys.modules.get(point.module), "__spec__", None)
    if spec and getattr(spec, "_initializing", False):
        # The plugin's own imports led here, before it had defined anything. It is only data, so run a second copy.
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        loaded = reduce(getattr, point.attr.split("."), module)
    else:
        loaded = point.load()
    offers = list(loaded)
    if strangers := [offer for offer in offers if type(offer) not in get_args(Offer)]:
        raise TypeError(f"{strangers[0]!r} is not a Spec, Weights or RecipeFile")
    return offers


@cache  # a plugin that imports timm has us load the plugins twice
def _warn(plugin: str, fault: str) -> None:
    warnings.warn(f'The vggzoo plugin "{plugin}" {fault}', stacklevel=1)


def register() -> None:
    """Give timm every net with all its weights at once: registering a name again would erase its tags."""
    from timm.models import generate_default_cfgs, is_model, register_model

    found = zoo()
    # timm reads the configs from the factory's module, and takes that module's last name for the family.
    family = ModuleType(f"{__name__}.vgg")
    if sys.modules.setdefault(family.__name__, family) is not family:
        return
    for taken in [spec for spec in found.nets.values() if is_model(spec.name)]:
        _warn(found.plugin_of(taken), f"offers {taken.name}, a name that timm has taken. timm's stays.")
        del found.nets[taken.name]
    configs = {name: _TIMM_CONFIG for name in found.nets if not found.weights_of(name)}
    configs |= {name: _TIMM_CONFIG | weights.timm_config() for name, weights in found.weights.items()}
    vars(family)["default_cfgs"] = generate_default_cfgs(dict(configs))
    for spec in found.nets.values():
        factory = _factory(spec, found.weights_of(spec.name))
        factory.__name__, factory.__module__, factory.__doc__ = spec.name, family.__name__, spec.description
        register_model(factory)


def _factory(spec: Spec, offered: list[Weights]) -> Callable[..., "nn.Module"]:
    def create(pretrained: bool = False, **options: Any) -> "nn.Module":
        from vggzoo.models.factory import build  # imports timm, which may be half-way through importing us

        return build(spec, offered, pretrained, **options)

    return create
