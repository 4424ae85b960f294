"""What `timm.create_model` runs for one of our nets."""

from typing import Any

from timm.models import build_model_with_cfg, resolve_pretrained_cfg
from torch import Tensor, nn

from vggzoo.errors import WeightsError
from vggzoo.models.spec import Spec
from vggzoo.models.vgg import VGG
from vggzoo.weights.hub import fetch


def build(spec: Spec, pretrained: bool, **options: Any) -> nn.Module:
    if pretrained:
        overlay = options.get("pretrained_cfg_overlay") or {}
        config = resolve_pretrained_cfg(spec.name, options.get("pretrained_cfg"), overlay)
        if not (config.has_weights or config.state_dict):
            raise WeightsError(f"{spec.name} has no weights. `vggzoo models` lists the nets that have.")
        if config.hf_hub_id and not (config.file or config.state_dict):
            file = fetch(config.hf_hub_id, cache_dir=options.get("cache_dir"))
            options["pretrained_cfg_overlay"] = {**overlay, "file": str(file)}
    taps = options.pop("out_indices", tuple(range(len(spec.blocks) + 1)))
    return build_model_with_cfg(
        VGG,
        spec.name,
        pretrained,
        model_cfg=spec,
        feature_cfg={"flatten_sequential": True, "out_indices": taps},
        pretrained_filter_fn=_complete,
        awaiting_weights=pretrained,
        **options,
    )


def _complete(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Refuse weights with gaps, which timm lets through whenever the number of classes changes."""
    needed = (key for key, _ in model.named_parameters() if not key.startswith("head."))
    if missing := [key for key in needed if key not in state]:
        raise WeightsError(f"These weights are for another net: they lack {missing[0]} and {len(missing) - 1} more.")
    return state
