"""Writes a net's weights as Caffe and Keras store them, and runs stored weights as those frameworks define.

Caffe's layout follows caffe.proto, encoded by hand. Keras's follows its `save_weights_to_hdf5_group`.
"""

import h5py
import numpy as np
import torch
from torch.nn import functional

from vggzoo.models.layers import named_layers

BGR_MEAN = torch.tensor([103.939, 116.779, 123.68]).view(3, 1, 1)


def caffe_layers(model):
    """Names with their blobs. The first kernel is turned and scaled to make sense of BGR in 0–255."""
    layers = {}
    for name, layer in named_layers(model).items():
        blobs = [weight.detach().numpy() for weight in layer.parameters()]
        if name == "conv1_1":
            blobs[0] = blobs[0][:, ::-1] / 57.6
        if name.startswith("fc"):
            blobs[0] = blobs[0].reshape(len(blobs[0]), -1)
        layers[name] = blobs
    return layers


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _number(field, value):
    return [_varint(field << 3), _varint(value)]


def _nested(field, *parts):
    return [_varint(field << 3 | 2), _varint(sum(map(len, parts))), *parts]


def write_caffe(layers, file, old=True):
    """`old` is the V1 form of Oxford's files, in which every blob has four dimensions."""
    kinds = {"co": (4, b"Convolution"), "re": (18, b"ReLU"), "po": (17, b"Pooling"), "fc": (14, b"InnerProduct")}
    kinds["lr"] = (15, b"LRN")
    parts = _nested(1, b"a net")
    for name, blobs in layers.items():
        number, word = kinds[name[:2]]
        layer = _nested(4, name.encode()) + _number(5, number) if old else _nested(1, name.encode()) + _nested(2, word)
        for blob in blobs:
            padded = (1,) * (4 - blob.ndim) + blob.shape
            dimensions = [part for field, size in enumerate(padded, 1) for part in _number(field, size)]
            shape = dimensions if old else _nested(7, *_nested(1, *map(_varint, blob.shape)))
            layer += _nested(6 if old else 7, *shape, *_nested(5, np.ascontiguousarray(blob, "<f4").data.cast("B")))
        parts += _nested(2 if old else 100, *layer)
    with file.open("wb") as opened:
        opened.writelines(parts)


def run_caffe(layers, rgb):
    x = rgb.flip(1) * 255 - BGR_MEAN
    for name, blobs in layers.items():
        weights = map(torch.from_numpy, blobs)
        if name.startswith("conv"):
            x = functional.conv2d(x, *weights, padding=1)
        elif name.startswith("fc"):
            x = functional.linear(x.flatten(1), *weights)
        else:
            x = x.relu() if name.startswith("relu") else functional.max_pool2d(x, 2, ceil_mode=True)
    return x


def keras_layers(model):
    layers = {"input_1": []}
    for name, blobs in caffe_layers(model).items():
        if name.startswith("conv"):
            layers[f"block{name[4]}_conv{name[6]}"] = [blobs[0].transpose(2, 3, 1, 0), blobs[1]]
        elif name.startswith("pool"):
            layers[f"block{name[4]}_pool"] = []
        elif name == "fc6":
            layers["flatten"] = []
            by_place = blobs[0].reshape(len(blobs[0]), -1, 49).transpose(2, 1, 0)
            layers["fc1"] = [by_place.reshape(-1, len(blobs[0])), blobs[1]]
        elif name.startswith("fc"):
            layers[{"fc7": "fc2", "fc8": "predictions"}[name]] = [blobs[0].T, blobs[1]]
    return layers


def write_keras(layers, file, old=True):
    """`old` is the form of Keras's own downloads; the other is that of a whole model saved by Keras 2 or 3."""
    with h5py.File(file, "w") as opened:
        root = opened if old else opened.create_group("model_weights")
        root.attrs["layer_names"] = np.array(list(layers), "S") if old else list(layers)
        for name, arrays in layers.items():
            names = [f"{name}_W_1:0", f"{name}_b_1:0"] if old else [f"{name}/kernel:0", f"{name}/bias:0"]
            group = root.create_group(name)
            group.attrs["weight_names"] = np.array(names[: len(arrays)], "S") if old else names[: len(arrays)]
            for weight_name, array in zip(names, arrays, strict=False):
                group[weight_name] = array


def run_keras(layers, rgb):
    x = rgb.flip(1) * 255 - BGR_MEAN
    for name, arrays in layers.items():
        if arrays:
            kernel, bias = map(torch.from_numpy, arrays)
            x = x @ kernel + bias if x.ndim == 2 else functional.conv2d(x, kernel.permute(3, 2, 0, 1), bias, padding=1)
            x = x if name == "predictions" else x.relu()
        elif name.endswith("pool"):
            x = functional.max_pool2d(x, 2)
        elif name == "flatten":
            x = x.permute(0, 2, 3, 1).flatten(1)
    return x
