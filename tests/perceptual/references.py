"""The authors' own packages, given the Hub's copy of the weights that they would download from torchvision."""

import warnings
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
import torchvision

from vggzoo.models.load import load_trunk


@contextmanager
def torchvision_weights_from_the_hub():
    """In the block, `torchvision.models.vgg16` gives torchvision's own convolutions, and no fc layers."""

    def vgg16(*_, **__):
        model = torch.nn.Module()
        model.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        model.features.load_state_dict(load_trunk("vgg_d_repro.tv_in1k").features.state_dict())
        return model

    with patch.object(torchvision.models, "vgg16", vgg16), warnings.catch_warnings(action="ignore"):
        yield


@cache
def authors_lpips():
    """Takes −1 to 1, or 0–1 with `normalize=True`, and gives (n, 1, 1, 1). Callers share it."""
    import lpips

    with torchvision_weights_from_the_hub():
        return lpips.LPIPS(net="vgg", verbose=False).requires_grad_(False)


@cache
def authors_dists():
    """Takes 0–1, and has a gradient only with `require_grad=True`. Callers share it."""
    from DISTS_pytorch import DISTS

    with torchvision_weights_from_the_hub():
        return DISTS().requires_grad_(False)
