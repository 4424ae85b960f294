"""What `timm.create_model` runs for one of our nets: it finds the weights, and fits them to the net."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.models import PretrainedCfg, adapt_input_conv, build_model_with_cfg, resolve_pretrained_cfg
from torch import Tensor, nn

from vggzoo.errors import WeightsError
from vggzoo.models.layers import named_layers
from vggzoo.models.spec import Spec, Weights
from vggzoo.models.vgg import LRN_GAIN, VGG, LocalResponseNorm, initialise
from vggzoo.paper import WINDOW
from vggzoo.weights.folder import weights_in
from vggzoo.weights.hub import fetch_weights
from vggzoo.weights.tensors import State, read_state, trunk_of
from vggzoo.weights.trunk import fetch_trunk

_TORCHVISION = {"classifier.0": "pre_logits.fc1", "classifier.3": "pre_logits.fc2", "classifier.6": "head.fc"}
_WHERE = "architecture", "source", "state_dict", "file", "hf_hub_id", "hf_hub_filename", "url"
_COUNTER = "num_batches_tracked"  # older batch-norm checkpoints lack it, and no output depends on it


def build(spec: Spec, offered: Sequence[Weights], pretrained: bool, **options: Any) -> nn.Module:
    """The net of `spec`. `offered` are the weights that plugins have for it; `options` are timm's."""
    config = resolve_pretrained_cfg(spec.name, options.get("pretrained_cfg"), options.get("pretrained_cfg_overlay"))
    # A folder or a repository can bear a plugin's tag too, but what it holds is complete as it stands.
    record = next((weights for weights in offered if weights.tag == config.tag and not config.source), None)
    implied = {"ceil_pooling": True} if record and record.ceil_pooling else {}
    options = implied | options
    if trunk := bool(options.get("features_only")):
        options["num_classes"] = 0
    construct: Any = VGG
    if pretrained:
        state, source = _read(config, options.get("cache_dir"), trunk)
        derived = bool(record and record.derived and source == record.source)
        construct = partial(_filled, state, source, config, derived, trunk)
    taps = options.pop("out_indices", tuple(range(len(spec.blocks) + 1)))
    features = {"flatten_sequential": True, "out_indices": taps}
    model = build_model_with_cfg(construct, spec.name, False, model_cfg=spec, feature_cfg=features, **options)
    model._model_args = implied  # timm adds the caller's arguments to these, and saves them all with the model
    return model


def fill_trunk(model: Any, derived: bool) -> None:
    """Give one of our VGGs or timm's, made on the meta device, the convolutions that its config names and no more."""
    settings = {key: model.pretrained_cfg.get(key) for key in _WHERE}
    config = PretrainedCfg(**settings)
    _fill(model, *_read(config, None, trunk=True), config, derived, trunk=True)
    model.to(torch.get_default_device(), torch.get_default_dtype())


def drop_fc_layers(model: Any) -> None:
    """The model then returns its last pooling's map. Raises SettingError for one that is no VGG."""
    if "fc6" in named_layers(model):
        model.pre_logits = nn.Identity()
        model.reset_classifier(0, "")


def _read(config: PretrainedCfg, cache_dir: str | Path | None, trunk: bool) -> tuple[State, str | Path]:
    """The weights that timm would choose among those that `config` names, and where they came from."""
    if config.state_dict:
        return {key: tensor.clone() for key, tensor in config.state_dict.items()}, "the state dict"
    if config.file:
        path = Path(config.file)
        return read_state(weights_in(path, trunk) if config.source == "local-dir" else path, trunk), path
    if config.hf_hub_id:
        fetch = fetch_trunk if trunk else fetch_weights
        return read_state(fetch(config.hf_hub_id, config.hf_hub_filename, cache_dir), trunk), config.hf_hub_id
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
    trunk: bool,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> nn.Module:
    model = VGG(device="meta", **options)
    _fill(model, state, source, config, derived, trunk)
    return model.to(device or torch.get_default_device(), dtype or torch.get_default_dtype())


def _fill(model: VGG, state: State, source: str | Path, config: PretrainedCfg, derived: bool, trunk: bool) -> None:
    """Make the tensors of `state` themselves the net's parameters, so that nothing is drawn or copied.

    timm's own loading would let any layer stay random whenever the number of classes changes. Here only fc8 is new,
    and only if `state` has another number of classes.
    """
    if trunk:
        drop_fc_layers(model)
        state = trunk_of(state)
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


def derive(state: State, model: VGG) -> State:
    """Fit `state` to `model` so that it computes what it did before: C from B, and A-LRN from A.

    A 1×1 layer follows a ReLU, so as the identity it changes nothing. LRN is all but a constant gain while
    activations stay small, and the next convolution undoes that.
    """
    trunk = {int(key.split(".")[1]) for key in state if key.startswith("features.")}
    unused = [(state[f"features.{index}.weight"], state[f"features.{index}.bias"]) for index in sorted(trunk)]
    derived = {key: tensor for key, tensor in state.items() if not key.startswith("features.")}
    gain = 1.0
    for index, layer in enumerate(model.features):
        if isinstance(layer, LocalResponseNorm):
            gain = LRN_GAIN
        elif isinstance(layer, nn.Conv2d):
            if layer.kernel_size == (1, 1):
                weight, bias = torch.eye(layer.out_channels)[:, :, None, None], torch.zeros(layer.out_channels)
            elif unused:
                weight, bias = unused.pop(0)
            else:
                break
            derived[f"features.{index}.weight"] = weight if gain == 1 else weight / gain
            derived[f"features.{index}.bias"] = bias
            gain = 1.0
    return state if unused else derived  # a deeper net's weights stay as they are, to be refused by the caller


def with_timm_names(state: State) -> State:
    """`state` as timm names and shapes it, if it is torchvision's, where fc6 and fc7 are matrices."""
    renamed = {}
    for key, tensor in state.items():
        layer, _, kind = key.rpartition(".")
        if layer in _TORCHVISION:
            key = f"{_TORCHVISION[layer]}.{kind}"
        side = {"pre_logits.fc1.weight": WINDOW, "pre_logits.fc2.weight": 1}.get(key)
        if side and tensor.ndim == 2 and tensor.shape[1] % side**2 == 0:
            tensor = tensor.unflatten(1, (-1, side, side))
        renamed[key] = tensor
        if kind == "running_mean":
            renamed.setdefault(f"{layer}.{_COUNTER}", torch.tensor(0))
    return renamed


def misfit(state: State, model: nn.Module) -> str | None:
    """The first way in which `state` fails to fill `model` exactly, if there is one."""
    needed = model.state_dict()
    for key, tensor in needed.items():
        if key not in state:
            return f"they lack {key}"
        if state[key].shape != tensor.shape:
            return f"their {key} has shape {tuple(state[key].shape)}, not {tuple(tensor.shape)}"
    return next((f"it has no place for their {key}" for key in state if key not in needed), None)
