"""The paper's table 1, the public weights that fit it, and the training recipes."""

from dataclasses import replace
from pathlib import Path

import vggzoo_recipes

from vggzoo import RecipeFile, Spec, Weights

A = Spec("vgg_a_repro", ((3,), (3,), (3, 3), (3, 3), (3, 3)), "A: 11 layers")
A_LRN = Spec("vgg_a_lrn_repro", A.blocks, "A with local response normalisation", lrn=True)
B = Spec("vgg_b_repro", ((3, 3), (3, 3), (3, 3), (3, 3), (3, 3)), "B: 13 layers")
C = Spec("vgg_c_repro", ((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1)), "C: 16 layers, three of them 1×1")
D = Spec("vgg_d_repro", ((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)), "D: 16 layers (VGG-16)")
E = Spec("vgg_e_repro", ((3, 3), (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3)), "E: 19 layers (VGG-19)")
B_5X5 = Spec("vgg_b_5x5_repro", ((5,), (5,), (5,), (5,), (5,)), "B with one 5×5 layer for each pair of 3×3")

A_BN = Spec("vgg_a_bn_repro", A.blocks, "A with batch norm (not in the paper)", batch_norm=True)
B_BN = Spec("vgg_b_bn_repro", B.blocks, "B with batch norm (not in the paper)", batch_norm=True)
D_BN = Spec("vgg_d_bn_repro", D.blocks, "D with batch norm (not in the paper)", batch_norm=True)
E_BN = Spec("vgg_e_bn_repro", E.blocks, "E with batch norm (not in the paper)", batch_norm=True)


def torchvision(net: Spec, hub: str) -> Weights:
    origin = "Trained on ImageNet-1k by the torchvision project; not the paper's weights"
    return Weights(net.name, "tv_in1k", hub, origin, licence="bsd-3-clause")


def derived(net: Spec, parent: Weights, how: str) -> Weights:
    origin = f"Derived from torchvision's {parent.name}, {how}; a start for fine-tuning, not the paper's weights"
    return replace(parent, net=net.name, tag=f"derived_{parent.tag}", origin=origin, derived=True)


TV_A = torchvision(A, "timm/vgg11.tv_in1k")
TV_B = torchvision(B, "timm/vgg13.tv_in1k")

ZOO = (
    *(A, A_LRN, B, C, D, E, B_5X5, A_BN, B_BN, D_BN, E_BN),
    TV_A,
    TV_B,
    torchvision(D, "timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
    torchvision(E, "timm/vgg19.tv_in1k"),
    torchvision(A_BN, "timm/vgg11_bn.tv_in1k"),
    torchvision(B_BN, "timm/vgg13_bn.tv_in1k"),
    torchvision(D_BN, "timm/vgg16_bn.tv_in1k"),
    torchvision(E_BN, "timm/vgg19_bn.tv_in1k"),
    derived(A_LRN, TV_A, "with conv2_1 rescaled for LRN's gain"),
    derived(C, TV_B, "with identity 1×1 layers"),
    *(RecipeFile(path.stem, path) for path in sorted(Path(vggzoo_recipes.__file__).parent.glob("*.toml"))),
)
