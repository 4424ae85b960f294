"""The VGG paper in full. Importing this package makes its nets known to timm.

`vggzoo.pth` imports it at every start of Python, so the public names load on first use.
"""

from vggzoo.autoload import register_with_timm

TYPE_CHECKING = False  # type checkers know this name; importing `typing` for it would cost milliseconds
if TYPE_CHECKING:
    from vggzoo.engine.accelerate import accelerate as accelerate
    from vggzoo.engine.layers import Layers as Layers
    from vggzoo.errors import VggzooError as VggzooError
    from vggzoo.features.estimator import LinearSVM as LinearSVM
    from vggzoo.features.estimator import load_classifier as load_classifier
    from vggzoo.features.extractor import Extractor as Extractor
    from vggzoo.models.spec import RecipeFile as RecipeFile
    from vggzoo.models.spec import Spec as Spec
    from vggzoo.models.spec import Weights as Weights
    from vggzoo.perceptual.losses import DISTS as DISTS
    from vggzoo.perceptual.losses import LPIPS as LPIPS
    from vggzoo.perceptual.losses import PerceptualLoss as PerceptualLoss
    from vggzoo.runs.results import open_run as open_run

_HOMES = {
    "Extractor": "vggzoo.features.extractor",
    "LinearSVM": "vggzoo.features.estimator",
    "accelerate": "vggzoo.engine.accelerate",
    "load_classifier": "vggzoo.features.estimator",
    "open_run": "vggzoo.runs.results",
    "Layers": "vggzoo.engine.layers",
    "LPIPS": "vggzoo.perceptual.losses",
    "DISTS": "vggzoo.perceptual.losses",
    "PerceptualLoss": "vggzoo.perceptual.losses",
    "RecipeFile": "vggzoo.models.spec",
    "Spec": "vggzoo.models.spec",
    "VggzooError": "vggzoo.errors",
    "Weights": "vggzoo.models.spec",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'vggzoo' has no attribute {name!r}")
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__


register_with_timm()
