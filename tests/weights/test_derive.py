"""C from B and A-LRN from A, at full size. The stand-in Hub serves D's real layers under B's and A's names."""

import pytest
import timm
import torch
from sklearn.datasets import load_sample_images
from torch.nn import functional
from torchvision.transforms.functional import normalize, resize, to_tensor

from vggzoo.models.layers import named_layers
from vggzoo.models.load import load_model


@pytest.fixture
def photos(net_d):
    pictures = torch.stack([resize(to_tensor(photo.copy()), [224, 256]) for photo in load_sample_images().images])
    return normalize(pictures, net_d.pretrained_cfg["mean"], net_d.pretrained_cfg["std"])


@torch.no_grad()
def test_derived_c_computes_what_b_does_and_is_not_derived_again_once_saved(net_d, photos, hub):
    hub.commit_timm_vgg("timm/vgg13.tv_in1k", net_d)
    b, c = load_model("vgg_b_repro"), load_model("vgg_c_repro")
    assert (c(photos) - b(photos)).abs().max() < 1e-5
    assert c.pretrained_cfg["tag"] == "derived_tv_in1k"
    assert c.pretrained_cfg["description"].startswith("Derived from")

    named_layers(c)["conv3_3"].bias += 1  # as fine-tuning would
    timm.models.save_for_hf(c, hub.store / "tuned", safe_serialization=True)  # which keeps the tag
    assert named_layers(load_model(hub.store / "tuned"))["conv3_3"].bias.eq(1).all()


@torch.no_grad()
def test_derived_a_lrn_describes_pictures_as_a_does(net_d, photos, hub):
    hub.commit_timm_vgg("timm/vgg11.tv_in1k", net_d)
    plain, derived = (load_model(name, num_classes=0)(photos) for name in ("vgg_a_repro", "vgg_a_lrn_repro"))
    assert functional.cosine_similarity(derived, plain).min() >= 0.999
    assert (derived.norm(dim=1) / plain.norm(dim=1) - 1).abs().max() < 0.02  # the cosine alone is blind to a gain
