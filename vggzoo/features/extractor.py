"""Descriptors as a scikit-learn transformer."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from vggzoo.data.images import AS_SEEN, PixelRange, Reading, Source, UnreadableImage
from vggzoo.errors import DataError
from vggzoo.features.descriptor import Describer, Settings
from vggzoo.models.registry import DEFAULT_MODEL
from vggzoo.parallel import closed


class Extractor(TransformerMixin, BaseEstimator):
    """Turns pictures into the paper's descriptors: float32 rows of unit length.

    Args:
        model: A timm name, `hf-hub:owner/repo` or a model's folder; or a list of them, to stack their descriptors.
        layer: A layer by the paper's name. relu7 by default; for a model that is no VGG, its pooled features.
        scales: The short sides to resize to. (256,) by default.
        combine: Whether the scales' descriptors are stacked ("stack") or averaged ("mean").
        flip: Whether to average with the mirror image's descriptor.
        pixel_range: The values that are black and white in pictures of more than 8 bits a sample, such as (0, 4095).
            By default `fit` finds them, or else each `transform` does in the pictures that it is given.
        device: "cpu", "cuda", "cuda:1", "mps", or "auto" for the best present.
        precision: "fp32", "bf16", "int16", or "auto" for the quickest. On most x86 processors, "bf16" gives int16.

    Example:
        >>> descriptors = vggzoo.Extractor().transform(["photo.jpg"])  # (1, 4096)
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Sequence[str] = DEFAULT_MODEL,
        *,
        layer: str | None = None,
        scales: Sequence[int] | None = None,
        combine: str = "stack",
        flip: bool = True,
        pixel_range: PixelRange | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.model = model
        self.layer = layer
        self.scales = scales
        self.combine = combine
        self.flip = flip
        self.pixel_range = pixel_range
        self.device = device
        self.precision = precision

    def fit(self, X: Iterable[Source] | None = None, y: object = None) -> "Extractor":
        """Find the range of any deep pictures, and load the weights, which `transform` otherwise does."""
        self.reading_ = Reading.of([] if X is None else _as_list(X), pixel_range=self.pixel_range)
        self._describer()
        return self

    def transform(self, X: Iterable[Source]) -> np.ndarray:
        """A row for each path, PIL image or uint8 RGB array. A picture that cannot be read is an error."""
        images = _as_list(X)
        describer = self._describer()
        reading = getattr(self, "reading_", AS_SEEN).applied_to(images, self.pixel_range)
        rows = np.empty((len(images), describer.width), np.float32)
        with closed(describer([(image, None) for image in images], reading)) as results:
            for index, row in enumerate(results):
                if isinstance(row, UnreadableImage):
                    raise row
                rows[index] = row
        return rows

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        return np.array([f"descriptor{index}" for index in range(self._describer().width)], dtype=object)

    def _describer(self) -> Describer:
        """Kept until a parameter changes."""
        names = [self.model] if isinstance(self.model, str | os.PathLike) else self.model
        settings = Settings(tuple(map(str, names)), self.layer, self.scales, self.combine, self.flip)
        wanted = settings, self.device, self.precision
        loaded = vars(self).get("_loaded")
        if not loaded or loaded[0] != wanted:
            self._loaded = loaded = wanted, Describer(*wanted)
        return loaded[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loaded"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


def _as_list(images: Any) -> list[Source]:
    if isinstance(images, str | os.PathLike | Image.Image):
        raise DataError(
            "Give a list of pictures, as in transform([picture]) or transform(sorted(folder.glob('*.jpg')))."
        )
    shape: Sequence[int] = getattr(images, "shape", ())
    if len(shape) == 3 and shape[2] <= 4:
        raise DataError(f"An array of shape {tuple(shape)} looks like one picture. Give a list: transform([array]).")
    if len(shape) == 2 and shape[1] != 1:
        raise DataError(f"Give a list of pictures or one column of paths, not a table of shape {tuple(shape)}.")
    if len(shape) == 2:
        return np.asarray(images)[:, 0].tolist()  # a table's column of paths, as a ColumnTransformer hands it over
    return list(images)
