"""Reads a `.caffemodel`: a protocol buffer, of whose definition (caffe.proto) only the fields below matter here."""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from vggzoo.errors import WeightsError

# Field numbers and types. Every field is declared as repeated, and packed floats as the bytes that they are.
_MESSAGES = {
    "Net": {"old_layers": (2, "OldLayer"), "layers": (100, "Layer")},
    "OldLayer": {"type": (5, "int64"), "blobs": (6, "Blob")},  # V1LayerParameter, which Oxford's files use
    "Layer": {"type": (2, "bytes"), "blobs": (7, "Blob")},
    "Blob": {
        "num": (1, "int64"),
        "channels": (2, "int64"),
        "height": (3, "int64"),
        "width": (4, "int64"),
        "data": (5, "bytes"),
        "shape": (7, "Shape"),
    },
    "Shape": {"dim": (1, "int64")},
}
_LRN = (15, b"LRN")  # its type in each kind of layer


def read_caffe(file: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each weighted layer's kernel and bias, in order. Kernels are (out, in, h, w), and fc matrices (out, in)."""
    try:
        net = _net_message().FromString(file.read_bytes())
        layers = [*net.old_layers, *net.layers]
        pairs = [tuple(map(_array, layer.blobs)) for layer in layers if layer.blobs]
        # Old files hold an fc matrix as (1, 1, out, in), and a bias as (1, 1, 1, out).
        weighted = [(kernel[0, 0] if kernel.shape[:2] == (1, 1) else kernel, bias.ravel()) for kernel, bias in pairs]
    except (DecodeError, ValueError) as error:
        raise WeightsError(f"{file} is cut short, or is not a Caffe VGG ({error}). Download it again.") from error
    if any(kind in _LRN for layer in layers for kind in layer.type):
        raise WeightsError(f"{file} has LRN layers, as VGG-F, -M and -S do. Take Oxford's 16- or 19-layer file.")
    return weighted


def _array(blob: Any) -> np.ndarray:
    shape = blob.shape[0].dim if blob.shape else [*blob.num, *blob.channels, *blob.height, *blob.width]
    return np.frombuffer(bytearray().join(blob.data), "<f4").reshape(tuple(shape))


def _net_message() -> Any:
    definition, field = descriptor_pb2.FileDescriptorProto(name="caffe.proto"), descriptor_pb2.FieldDescriptorProto
    scalars = {"int64": field.TYPE_INT64, "bytes": field.TYPE_BYTES}
    for message, fields in _MESSAGES.items():
        added = definition.message_type.add(name=message)
        for name, (number, kind) in fields.items():
            typed = {"type": scalars[kind]} if kind in scalars else {"type": field.TYPE_MESSAGE, "type_name": kind}
            added.field.add(name=name, number=number, label=field.LABEL_REPEATED, **typed)
    pool = DescriptorPool()
    pool.Add(definition)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))
