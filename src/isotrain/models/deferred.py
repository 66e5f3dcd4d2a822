"""Tensors whose values are made when they are first used.

A strategy copies one weight or one block at a time, and keeps only its own part. So a model of
deferred weights is never whole in memory, and no code that uses the model has to know of them.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cuda", "is_cpu")
_METHODS = ("size", "dim", "numel", "__len__", "element_size", "is_floating_point", "is_complex")
_WITHOUT_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad", "grad_fn")),
    *(getattr(Tensor, name) for name in (*_METHODS, "requires_grad_")),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
}
_REPLACES_VALUES = Tensor.data.__set__  # type: ignore[attr-defined]
_ALSO_DEFERRED = {Tensor.detach, Tensor.contiguous, torch.stack, torch.cat, torch.transpose}
"""What `state_dict` does to a weight, and what transformers does to join a layer's experts."""


class Deferred(Tensor):
    """It knows its shape and type. Any other use turns it into a plain tensor or parameter."""

    _make: Callable[[Callable[[Tensor], Tensor]], Tensor]
    """It is given the function with which to read the deferred tensors that it is made from."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WITHOUT_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _ALSO_DEFERRED and (func is Tensor.detach or not _needs_gradient(args)):
            like_args, like_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            like = func(*like_args, **like_kwargs)
            return _blank(like, lambda read: func(*tree_map_only(Deferred, read, args), **kwargs))
        if func == _REPLACES_VALUES and isinstance(args[0], Deferred):
            _become_plain(args[0])
        tree_map_only(Deferred, _filled, (args, kwargs))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_filled(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _filled(self).__reduce_ex__(protocol)


def defer(like: Tensor, make: Callable[[], Tensor]) -> Tensor:
    """A tensor on the CPU, with the shape and type of `like`, and the values that `make` gives."""
    return _blank(like, lambda _read: make())


def values_of(tensor: Tensor) -> Tensor:
    """The values of any tensor, for reading only. A deferred one doesn't keep them."""
    with torch.no_grad():
        return (tensor._make(values_of) if isinstance(tensor, Deferred) else tensor).detach()


@contextmanager
def holding(parameter: Any, values: Tensor) -> Iterator[None]:
    """Give `parameter` other values during the block. A deferred one is deferred again after it."""
    kind, attributes = type(parameter), dict(vars(parameter))
    with torch._C.DisableTorchFunctionSubclass():
        before = parameter.data
    parameter.data = values
    try:
        yield
    finally:
        parameter.data, parameter.__class__ = before, kind
        vars(parameter).update(attributes)


def _blank(like: Tensor, make: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> Tensor:
    # Code that gets round `__torch_function__` reads NaN, and not a plausible number.
    blank = torch.nan if like.is_floating_point() else 0
    tensor = torch.full((), blank, dtype=like.dtype, device="cpu").expand(like.shape)
    deferred = Tensor._make_subclass(Deferred, tensor)
    deferred._make = make
    return deferred


def _filled(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):  # It may have been among the arguments twice.
        # The values must outlast an evaluation that happens to be their first use.
        with torch.inference_mode(False), torch.no_grad():
            values = tensor._make(_filled)
            _become_plain(tensor)
            tensor.data = values.data
    return tensor


def _become_plain(tensor: Any) -> None:
    del tensor._make
    # nn.Parameter marks a tensor of another class like this, and leaves its class as it is.
    tensor.__class__ = nn.Parameter if vars(tensor).pop("_is_param", False) else Tensor


def _needs_gradient(args: Any) -> bool:
    return any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(args))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
