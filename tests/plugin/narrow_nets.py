"""The paper's nets at a fraction of their width. The dist-info folder beside this file makes it a plugin."""

from vggzoo import Spec

A = ((3,), (3,), (3, 3), (3, 3), (3, 3))
B = ((3, 3),) * 5
C = ((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1))
D = ((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3))


def narrow(letter, blocks, **options):
    return Spec(f"vgg_narrow_{letter}", blocks, "Narrow, for tests", widths=(8, 16, 16, 32, 32), hidden=64, **options)


ZOO = (
    narrow("a", A),
    narrow("a_lrn", A, lrn=True),
    narrow("b", B),
    narrow("b_5x5", ((5,),) * 5),
    narrow("c", C),
    narrow("d", D),
    narrow("d_bn", D, batch_norm=True),
    # The models in tests/released are of this net, so it cannot change.
    Spec("vgg_tiny", ((3,),) * 5, "Tiny, for stored files", widths=(4, 4, 4, 4, 2), hidden=16, batch_norm=True),
)


def seeded(name, seed=0, **options):
    """A net in eval mode with Kaiming's weights, which keep its signal alive, and no bias or statistic left at zero."""
    import timm
    import torch

    model = timm.create_model(name, **options).eval()
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            torch.nn.init.kaiming_normal_(tensor, generator=generator)
        elif key.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.05, generator=generator)
        elif tensor.ndim == 1:
            tensor.uniform_(0.8, 1.2, generator=generator)
    return model
