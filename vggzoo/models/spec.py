"""A net as data: one column of the paper's table 1."""

from dataclasses import dataclass

WINDOW = 7  # fc6 sees the 7×7 map that five poolings leave of a 224×224 crop


@dataclass(frozen=True)
class Spec:
    """Blocks of convolutions, each ending in 2×2 max pooling, then fc6, fc7 and the classifier fc8."""

    name: str
    blocks: tuple[tuple[int, ...], ...]
    """The kernel size of each convolution, block by block."""
    description: str = ""
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)
    """The channels of each block."""
    hidden: int = 4096
    """The width of fc6 and fc7."""
    lrn: bool = False
    """Local response normalisation after the first convolution."""
    batch_norm: bool = False

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise ValueError(f'A net\'s name holds letters, digits and underscores only, unlike "{self.name}".')
        if len(self.blocks) != len(self.widths):
            raise ValueError(f"{self.name} has {len(self.blocks)} blocks and {len(self.widths)} widths.")
        if not all(block and all(size % 2 for size in block) for block in self.blocks):
            raise ValueError(f"Each block of {self.name} needs a convolution, and each kernel an odd size.")
