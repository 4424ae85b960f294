"""The paper's table 1, and the public weights that fit it."""

from pathlib import Path

import vggzoo_recipes

from vggzoo import RecipeFile, Spec, Weights

A = Spec("vgg_a_repro", ((3,), (3,), (3, 3), (3, 3), (3, 3)), "A: 11 layers")
A_LRN = Spec("vgg_a_lrn_repro", A.blocks, "A with local response normalisation", lrn=True)
B = Spec("vgg_b_repro", ((3, 3), (3, 3), (3, 3), (3, 3), (3, 3)), "B: 13 layers")
C = Spec("vgg_c_repro", ((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1)), "C: 16 layers, three of them 1×1")
D = Spec("vgg_d_repro", ((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)), "D: 16 layers (VGG-16)")
E = Spec("vgg_e_repro", ((3, 3), (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3)), "E: 19 layers (VGG-19)")


def torchvision(net: Spec, hub: str) -> Weights:
    origin = "Trained on ImageNet-1k by the torchvision project; not the paper's weights"
    return Weights(net.name, "tv_in1k", hub, origin, licence="bsd-3-clause")


ZOO = (
    *(A, A_LRN, B, C, D, E),
    torchvision(A, "timm/vgg11.tv_in1k"),
    torchvision(B, "timm/vgg13.tv_in1k"),
    torchvision(D, "timm/vgg16.tv_in1k@b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
    torchvision(E, "timm/vgg19.tv_in1k"),
    *(RecipeFile(path.stem, path) for path in sorted(Path(vggzoo_recipes.__file__).parent.glob("*.toml"))),
)
