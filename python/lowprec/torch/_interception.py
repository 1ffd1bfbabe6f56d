"""Sends the operations of a module's call to their handlers.

A handler takes the `Site` and then PyTorch's arguments. It returns the result, or the reason for
leaving the call to PyTorch, or None for a call that is of no interest. Invalid arguments are always
left to PyTorch, which raises its own exception.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    _pop_mode_temporarily,
    redispatch_function,
)

from . import _attention, _convolution, _norms, _pointwise, _products
from ._operands import obstacle_in
from ._site import Site

Handler = Callable[..., Tensor | str | None]

_HANDLERS: dict[object, tuple[str, Handler]] = {
    F.linear: ("linear", _products.linear),
    torch.addmm: ("linear", _products.addmm),
    Tensor.addmm: ("linear", _products.addmm),
    torch.matmul: ("linear", _products.matmul),
    Tensor.matmul: ("linear", _products.matmul),
    torch.mm: ("linear", _products.mm),
    Tensor.mm: ("linear", _products.mm),
    F.conv2d: ("conv2d", _convolution.conv2d),
    F.scaled_dot_product_attention: ("attention", _attention.scaled_dot_product_attention),
    F.dropout: ("dropout", _pointwise.dropout),
    F.gelu: ("gelu", _pointwise.gelu),
    F.silu: ("silu", _pointwise.silu),
    F.layer_norm: ("layer_norm", _norms.layer_norm),
    F.rms_norm: ("rms_norm", _norms.rms_norm),
}


class _Current(threading.local):
    site: Site | None = None
    is_idle = False  # inside a call that has nothing for the kernels


current = _Current()


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing this call, or would trace the next."""
    return torch.compiler.is_compiling() or bool(_get_eval_frame_callback())


_get_eval_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def attempt(site: Site, operation: str, handler: Handler, /, *args: Any, **kwargs: Any) -> Any:
    """The handler's result, or None if the call is for PyTorch."""
    result = _obstacle(site, (*args, *kwargs.values())) or handler(site, *args, **kwargs)
    if isinstance(result, str):
        site.declined(operation, result)
        return None
    return result


def _obstacle(site: Site, arguments: tuple[object, ...]) -> str | None:
    if site.settings.matmul is None:
        return "this module was restored"
    if (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return "a trace, a transform or a dispatch mode must see it"
    for each in arguments:
        if isinstance(each, Tensor):
            if reason := obstacle_in(each):
                return reason
        elif hasattr(each, "__torch_function__"):
            return "an argument only stands for a tensor"
    return site.obstacle_on_stack()


class _Interceptor(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED or is_compiling() or (site := current.site) is None:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:  # because it calls the functions that we handle
                return redispatch_function(func, types, args, kwargs)
        if func is F.embedding:
            rows = func(*args, **kwargs)
            if type(table := args[1]) is torch.nn.Parameter:
                site.settings.vocabularies.add(len(table))
            return rows
        result = attempt(site, *_HANDLERS[func], *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


_WATCHED = {*_HANDLERS, F.multi_head_attention_forward, F.embedding}
_interceptor = _Interceptor()


def intercepting(site: Site, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer, current.site = current.site, site
    try:
        if _get_current_function_mode() is _interceptor:
            return call(site.module, *args, **kwargs)
        with _interceptor:
            return call(site.module, *args, **kwargs)
    finally:
        current.site = outer


def not_intercepting(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    outer, current.is_idle = current.is_idle, True
    try:
        if _get_current_function_mode() is not _interceptor:
            return type(module)._call_impl(module, *args, **kwargs)
        with _pop_mode_temporarily():
            return type(module)._call_impl(module, *args, **kwargs)
    finally:
        current.is_idle = outer
