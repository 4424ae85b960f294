"""`accelerate(model, train=True)`: the model itself, seen as a subclass whose layers run on the engine.

A view has the very `__dict__` of its module, and so the same parameters, buffers, hooks, children and mode. Nothing is
copied that could fall out of step. Which layers the engine takes is decided at each call, and torch runs the others.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, wraps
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
    if not (numbers := this_processor().formats.get(precision)):
        return model
    return _view(model, _MIXINS.get(type(model), _Model), Workspace(numbers))


class _View(nn.Module):
    __slots__ = "_features_view", "_workspace"
    _workspace: Workspace

    @property
    def __wrapped__(self) -> Any:
        return _as_class(self, type(self).__bases__[1])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.__wrapped__ if isinstance(value, _View) else value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return trainable, (self.__wrapped__, self._workspace.numbers.name)

    def _replicate_for_data_parallel(self) -> nn.Module:
        return self.__wrapped__._replicate_for_data_parallel()

    def _viewed(self, part: Any) -> Any:
        """A hook is given its module, which must be the one that it was put on."""
        if type(part) not in _MIXINS or is_watched(part) or is_transformed():
            return part
        return _view(part, _MIXINS[type(part)], self._workspace)


class _Model(_View):
    """What the user holds. People compare parts by identity and change their classes, so only `features` is a view."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._shown(super().__getattr__(name))

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return ((name, self._shown(part)) for name, part in super().named_children())

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return ((name, self._shown(part)) for name, part in super().named_modules(*args, **kwargs))

    def _shown(self, part: Any) -> Any:
        if part is not self._modules.get("features") or (view := self._viewed(part)) is part:
            return part
        if not (hasattr(self, "_features_view") and vars(self._features_view) is vars(part)):
            object.__setattr__(self, "_features_view", view)
        return self._features_view


class _Running(_View):
    """What a module's own `forward` has as `self`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._viewed(super().__getattr__(name))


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
            if isinstance(x, Tensor) and x.ndim == 4:
                x, layers = self._blocks(x, layers)
            if layers:
                x = self._viewed(layers.pop(0))(x)
        return x

    def _blocks(self, x: Tensor, layers: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        """Run the first layers for as long as the engine can. Also gives those that are left."""
        done, channels, channels_last, mosaic = 0, x.shape[1], False, not x.requires_grad
        while (block := Block.first_of(layers[done:], x.shape, mosaic, not done)) and _can_run(x, *block.layers):
            if block.convolution.weight.shape[1] != channels:
                break
            channels_last |= is_channels_last(block.convolution.weight) or (not done and is_channels_last(x))
            x, channels = block(x.float(), self._workspace), len(block.convolution.weight)
            done += len(block.layers)
        if done:  # a copy, in the layout that torch would give. The caller may keep it for long, or call its `view`
            x = x[:, :channels].clone(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        return x, list(layers[done:])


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
        if not _can_run(x, layer):
            return layer.forward(x)
        return fully_connected(self._workspace, x, layer.weight, layer.bias)


_MIXINS: dict[type, type[_View]] = {
    nn.Sequential: _Sequential,
    nn.Conv2d: _Convolution,
    nn.Linear: _Linear,
    ConvMlp: _Running,
    ClassifierHead: _Running,
}


def _can_run(x: Tensor, *layers: nn.Module) -> bool:
    """Under autocast the engine keeps to its own numbers, which are quicker and closer than bf16."""
    takes_x = x.dtype == torch.float32 or (x.is_floating_point() and torch.is_autocast_enabled("cpu"))
    weights = [weight for layer in layers for weight in layer.parameters()]
    return takes_x and all(map(is_ordinary, [x, *weights])) and all(one.dtype == torch.float32 for one in weights)


@torch.compiler.disable
def _view(module: Any, mixin: type, workspace: Workspace) -> Any:
    view = _as_class(module, _subclass(mixin, module.__class__))
    view._workspace = workspace
    return view


@cache
def _subclass(mixin: type, kind: type) -> type[nn.Module]:
    names = ("forward", "forward_head") if mixin is _Model else ()
    methods = {name: _running(getattr(kind, name)) for name in names if hasattr(kind, name)}
    return type(kind.__name__, (mixin, kind), {"__slots__": (), **methods})


def _running(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def run(self: _Model, *args: Any, **kwargs: Any) -> Any:
        return method(_view(self.__wrapped__, _Running, self._workspace), *args, **kwargs)

    return run


def _as_class(module: nn.Module, kind: type[nn.Module]) -> Any:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin
