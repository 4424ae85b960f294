"""What `timm.create_model` runs for one of our nets."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.models import PretrainedCfg, adapt_input_conv, build_model_with_cfg, resolve_pretrained_cfg
from torch import Tensor, nn

from vggzoo.errors import WeightsError
from vggzoo.models.spec import Spec
from vggzoo.models.vgg import VGG, initialise
from vggzoo.weights.derive import derive
from vggzoo.weights.folder import weights_in
from vggzoo.weights.hub import fetch_weights
from vggzoo.weights.record import Weights
from vggzoo.weights.state import State, misfit, read_state, with_timm_names


def build(spec: Spec, offered: Sequence[Weights], pretrained: bool, **options: Any) -> nn.Module:
    """The net of `spec`. `offered` are the weights that plugins have for it; `options` are timm's."""
    config = resolve_pretrained_cfg(spec.name, options.get("pretrained_cfg"), options.get("pretrained_cfg_overlay"))
    # A folder or a repository can bear a plugin's tag too, but what it holds is complete as it stands.
    record = next((weights for weights in offered if weights.tag == config.tag and not config.source), None)
    implied = {"ceil_pooling": True} if record and record.ceil_pooling else {}
    options = implied | options
    if options.get("features_only"):
        options["num_classes"] = 0
    construct: Any = VGG
    if pretrained:
        state, source = _read(config, options.get("cache_dir"))
        construct = partial(_filled, state, source, config, bool(record and record.derived and source == record.source))
    taps = options.pop("out_indices", tuple(range(len(spec.blocks) + 1)))
    features = {"flatten_sequential": True, "out_indices": taps}
    model = build_model_with_cfg(construct, spec.name, False, model_cfg=spec, feature_cfg=features, **options)
    model._model_args = implied  # timm adds the caller's arguments to these, and saves them all with the model
    return model


def _read(config: PretrainedCfg, cache_dir: str | Path | None) -> tuple[State, str | Path]:
    """The weights that timm would choose among those that `config` names, and where they came from."""
    if config.state_dict:
        return {key: tensor.clone() for key, tensor in config.state_dict.items()}, "the state dict"
    if config.file:
        path = Path(config.file)
        return read_state(weights_in(path) if config.source == "local-dir" else path), path
    if config.hf_hub_id:
        return read_state(fetch_weights(config.hf_hub_id, config.hf_hub_filename, cache_dir)), config.hf_hub_id
    if isinstance(config.url, str):
        return torch.hub.load_state_dict_from_url(config.url, map_location="cpu", weights_only=True), config.url
    raise WeightsError(
        f"{config.architecture} has no weights. `vggzoo models` lists the nets that have; `vggzoo train` makes some."
    )


def _filled(
    state: State,
    source: str | Path,
    config: PretrainedCfg,
    derived: bool,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> nn.Module:
    """A net whose parameters are the tensors of `state` themselves, so that nothing is drawn or copied.

    timm's own loading would let any layer stay random whenever the number of classes changes. Here only fc8 is new,
    and only if `state` has another number of classes.
    """
    model = VGG(device="meta", **options)
    state = with_timm_names(state)
    if derived:
        state = derive(state, model)
    # `config` may be that of the net's usual weights, with a fine-tuned file in their place.
    if model.num_classes not in (config.num_classes, len(state.get("head.fc.weight", ()))):
        initialise(model.head, "cpu")
        state = {key: tensor for key, tensor in state.items() if not key.startswith("head.")}
        state |= model.head.state_dict(prefix="head.")
    first: Tensor | None = state.get("features.0.weight")
    if first is not None and first.shape[1] != model.in_chans:
        state["features.0.weight"] = adapt_input_conv(model.in_chans, first, base_chans=first.shape[1])
    if reason := misfit(state, model):
        raise WeightsError(
            f"The weights in {source} are not for {config.architecture}: {reason}. Name the net that they belong to."
        )
    model.load_state_dict(state, assign=True)
    return model.to(device or torch.get_default_device(), dtype or torch.get_default_dtype())
