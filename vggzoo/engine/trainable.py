"""`accelerate(model, train=True)`: the model itself, seen as a subclass whose layers run on the engine.

A view has the very `__dict__` of its module, and so the same parameters, buffers, hooks, children and mode. Nothing is
copied that could fall out of step. Which layers the engine takes is decided at each call, and torch runs the others.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from timm.layers import ClassifierHead
from timm.models.vgg import ConvMlp
from torch import Tensor, nn

from vggzoo.engine.autograd import is_channels_last, is_ordinary, is_transformed
from vggzoo.engine.backward import Block, Workspace, fully_connected
from vggzoo.engine.cpu.isa import this_processor
from vggzoo.engine.lower import is_convolution, is_watched
from vggzoo.engine.plan import as_product

M = TypeVar("M", bound=nn.Module)


def trainable(model: M, precision: str) -> M:
    """For a precision that the engine lacks on this processor, the model as it is."""
    numbers = this_processor().formats.get(precision)
    return _view(model, Workspace(numbers), precision) if numbers else model


class _View(nn.Module):
    __slots__ = "_precision", "_workspace"
    _precision: str
    _workspace: Workspace

    def __getattr__(self, name: str) -> Any:
        return self._viewed(super().__getattr__(name))

    def _viewed(self, part: Any) -> Any:
        """A hook is given its module, which must be the one that it was put on."""
        if type(part) not in _MIXINS or is_watched(part) or is_transformed():
            return part
        return _view(part, self._workspace, self._precision)

    @property
    def __wrapped__(self) -> Any:
        return _as_class(self, type(self).__bases__[1])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return trainable, (self.__wrapped__, self._precision)

    def _replicate_for_data_parallel(self) -> nn.Module:
        return self.__wrapped__._replicate_for_data_parallel()


class _Sequential(_View):
    __slots__ = ()

    def __getitem__(self, index: int | slice) -> nn.Module:
        part = self.__wrapped__[index]
        return self._viewed(part) if isinstance(index, slice) else part

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        layers = list(self._modules.values())
        self._workspace.begin()
        while layers:
            x, done = self._blocks(layers, x) if isinstance(x, Tensor) and x.ndim == 4 else (x, 0)
            x, layers = x if done else self._viewed(layers[0])(x), layers[done or 1 :]
        return x

    def _blocks(self, layers: Sequence[Any], x: Tensor) -> tuple[Tensor, int]:
        """Run the first layers for as long as the engine can. Also gives how many those were."""
        done, channels, channels_last, mosaic = 0, x.shape[1], False, not x.requires_grad
        while (block := Block.first_of(layers[done:], x.shape, mosaic)) and _can_run(x, *block.layers):
            if block.convolution.weight.shape[1] != channels:
                break
            channels_last |= is_channels_last(block.convolution.weight) or (not done and is_channels_last(x))
            x, channels = block(x.float(), self._workspace), len(block.convolution.weight)
            done += len(block.layers)
        if done:  # a copy, in the layout that torch would give. The caller may keep it for long, or call its `view`
            x = x[:, :channels].clone(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        return x, done


class _Convolution(_View):
    __slots__ = ()

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        layer = self.__wrapped__
        fits = x.ndim == 4 and x.shape[1] == layer.weight.shape[1] and min(x.shape[2:]) >= layer.kernel_size[0]
        if not (fits and is_convolution(layer, padded=False) and _can_run(x, layer)):
            return layer.forward(x)
        return as_product(x, layer.weight, layer.bias, partial(fully_connected, self._workspace)).contiguous()


class _Linear(_View):
    __slots__ = ()

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        layer = self.__wrapped__
        return fully_connected(self._workspace, x, layer.weight, layer.bias) if _can_run(x, layer) else layer.forward(x)


_MIXINS = {
    nn.Sequential: _Sequential,
    nn.Conv2d: _Convolution,
    nn.Linear: _Linear,
    ConvMlp: _View,
    ClassifierHead: _View,
}


def _can_run(x: Tensor, *layers: nn.Module) -> bool:
    """Under autocast the engine keeps to its own numbers, which are quicker and closer than bf16."""
    takes_x = x.dtype == torch.float32 or (x.is_floating_point() and torch.is_autocast_enabled("cpu"))
    weights = [weight for layer in layers for weight in layer.parameters()]
    return takes_x and all(map(is_ordinary, [x, *weights])) and all(one.dtype == torch.float32 for one in weights)


@torch.compiler.disable
def _view(module: Any, workspace: Workspace, precision: str) -> Any:
    view = _as_class(module, _subclass(module.__class__))
    view._workspace, view._precision = workspace, precision
    return view


@cache
def _subclass(kind: type) -> type[nn.Module]:
    return type(kind.__name__, (_MIXINS.get(kind, _View), kind), {"__slots__": ()})


def _as_class(module: nn.Module, kind: type[nn.Module]) -> Any:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin
