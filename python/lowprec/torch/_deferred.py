"""A tensor that is computed only if something reads it.

Autograd treats it as any other tensor, because the deferring happens below autograd, in
`__torch_dispatch__`. Views, copies and casts of it are deferred too. Any other operation gives it
real memory first, and from then on it is an ordinary tensor.
"""

from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from ._operands import KERNEL_TYPES

aten = torch.ops.aten

RESHAPES = {aten.view.default, aten._unsafe_view.default}
AXIS_VIEWS = {
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
}
ALIASES = {aten.alias.default, aten.detach.default}
COPIES = {aten.clone.default, aten._to_copy.default}
_VIEWS = RESHAPES | AXIS_VIEWS | ALIASES

_CPU = torch.device("cpu")
_ENDLESS = torch.UntypedStorage(1 << 60, device="meta")  # over which any layout can be tried

# These reach a tensor's memory without passing the dispatcher.
_READERS = {
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__dlpack__,
    Tensor.__format__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.apply_,
    Tensor.data_ptr,
    Tensor.is_shared,
    Tensor.numpy,
    Tensor.share_memory_,
    Tensor.storage,
    Tensor.tolist,
    Tensor.untyped_storage,
}
# These replace a tensor's memory, or are the usual first step to handing it on.
_SHARERS = {Tensor.data.__get__, Tensor.data.__set__, Tensor.detach, torch.detach}  # type: ignore[attr-defined]
_NO_MEMORY = "lowprec has not computed these logits; pass `logits.detach()`, which computes them"


def _forbid(storage: torch.UntypedStorage) -> None:
    """What takes a tensor's memory unseen, as `to_dlpack` does, must not read a null pointer."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)


class Memory:
    """What a deferred tensor shares with its views."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.contents: Callable[[], Tensor] | Tensor = compute

    def read(self) -> Tensor:
        if not isinstance(self.contents, Tensor):
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                self.contents = self.contents()
        return self.contents


class Deferred(Tensor):
    deferrable: ClassVar[Collection[object]] = _VIEWS | COPIES
    is_computed_for_python: ClassVar[bool] = False  # so that only autograd defers its views
    placeholder: torch.UntypedStorage  # which has no memory
    memory: Memory
    origin: Any  # what a reader that knows this class may use in place of the values

    @staticmethod
    def __new__(cls: Any, like: Tensor, memory: Memory, origin: object) -> Any:
        made = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=_CPU
        )
        with torch._C.DisableTorchFunction():
            made.placeholder = made.untyped_storage()
        _forbid(made.placeholder)
        made.memory, made.origin = memory, origin
        return made

    def is_unread(self) -> bool:
        """Once it has been read, it may also have been changed."""
        return not isinstance(self.memory.contents, Tensor)

    def origin_after(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> object:
        """None if the result of this operation cannot be deferred."""
        return self.origin

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _READERS:
                args = (args[0].materialise().view_as(args[0]), *args[1:])
            elif func in _SHARERS or cls.is_computed_for_python:
                tree_map_only(Deferred, Deferred.materialise, (args, kwargs))
            return func(*args, **kwargs or {})

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if func in cls.deferrable and args[0].is_unread():
                with torch.inference_mode(False):  # where a view could not share our version
                    result = args[0].defer(func, args[1:], kwargs)
                if result is not None:
                    return result
            tree_map_only(Deferred, Deferred.materialise, (args, kwargs))
            with no_dispatch():
                return func(*args, **kwargs)

    def materialise(self) -> Self:
        if self.origin is not None:
            values = self.memory.read()
            torch._C._clear_storage_data_ptr_access_error_msg(self.placeholder._cdata)
            torch._functionalize_unsafe_set(self, values)  # It shares the storage.
            _forbid(self.placeholder)
            self.origin = None
        return self

    def defer(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result as a deferred tensor, or None."""
        if kwargs.get("device", self.device) != self.device or kwargs.get("pin_memory"):
            return None
        layout = self.shape, self.stride(), self.storage_offset()
        sketch = torch.empty(0, dtype=self.dtype, device="meta")
        sketch.set_(_ENDLESS, self.storage_offset(), self.shape, self.stride())
        result = func(sketch, *args, **{k: v for k, v in kwargs.items() if k != "device"})
        origin = self.origin_after(func, args, kwargs, result)
        if origin is None or result.dtype not in KERNEL_TYPES:
            return None
        if func in _VIEWS:
            return type(self)(result, self.memory, origin)
        # A copy starts from values of its own, because by then ours may have been changed.
        compute: Any = self.memory.contents
        memory = Memory(lambda: func(compute().as_strided(*layout), *args, **kwargs))
        return type(self)(result, memory, origin)
