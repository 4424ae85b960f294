"""Reads the HDF5 layout in which Keras distributes its VGGs, and in which `model.save("x.h5")` stores weights."""

from pathlib import Path

import h5py
import numpy as np

from vggzoo.errors import WeightsError
from vggzoo.models.vgg import WINDOW


def read_keras(file: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each weighted layer's kernel and bias, in order. Kernels are (out, in, h, w), and fc matrices (out, in)."""
    try:
        with h5py.File(file, "r") as opened:
            root = opened.get("model_weights", opened)
            groups = [root[name] for name in root.attrs["layer_names"]]
            arrays = [group[name][()] for group in groups for name in group.attrs["weight_names"]]
        kernels, biases = arrays[::2], arrays[1::2]
        # Keras flattens pool5 as (h, w, channel), so its first matrix is a kernel in its usual (h, w, in, out).
        if (fc6 := next((index for index, kernel in enumerate(kernels) if kernel.ndim == 2), None)) is not None:
            kernels[fc6] = kernels[fc6].reshape(WINDOW, WINDOW, -1, kernels[fc6].shape[1])
        turned = [kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T for kernel in kernels]
        return list(zip(turned, biases, strict=True))
    except OSError as error:
        raise WeightsError(f"{file} is cut short, or is not an HDF5 file ({error}). Download it again.") from error
    except (KeyError, ValueError) as error:
        raise WeightsError(
            f"{file} is not a VGG in Keras's .h5 layout. Take vgg16_weights_tf_dim_ordering_tf_kernels.h5 or its "
            'like, or save your model with model.save("model.h5").'
        ) from error
