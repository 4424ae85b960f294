"""The pictures that `vggzoo extract` takes when it is given none: handwritten digits that scikit-learn ships."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from vggzoo.files import replacing

EACH = 20
ABOUT = f"{10 * EACH} handwritten digits (Alpaydin and Kaynak, 1998, by way of scikit-learn)"


def write_sample(folder: Path) -> None:
    """A folder for each digit, with 8×8 pictures of dark ink on white."""
    digits = load_digits()
    for digit in digits.target_names:
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        rows = np.flatnonzero(digits.target == digit)
        for row in rows[:: len(rows) // EACH][:EACH]:  # spread out, since the set is in the order of its writers
            with replacing(folder / str(digit) / f"{row:04}.png") as draft:
                Image.fromarray((255 - digits.images[row] * 255 / 16).round().astype(np.uint8)).save(draft)
