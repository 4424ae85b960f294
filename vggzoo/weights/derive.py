"""Weights for a net that has none, from those of the same net without its 1×1 layers or its LRN."""

import torch
from torch import nn

from vggzoo.models.vgg import LRN_GAIN, VGG, LocalResponseNorm
from vggzoo.weights.state import State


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
