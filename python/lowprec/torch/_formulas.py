"""Recognises a module that spells out an RMS norm or a GELU, as most of transformers' do.

One forward is recorded as an expression in a normal form, and compared with the same recording of
the textbook's formula. So the module's operations decide, and its name only nominates it.
"""

import math
import re
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import TorchFunctionMode

from . import _norms, _pointwise
from ._interception import Handler, attempt, current
from ._operands import KERNEL_TYPES
from ._site import OWN_ATTRIBUTES, Site

Expression = Hashable  # a name, a number, or a tuple of an operation and its operands


class _OtherFormula(Exception):
    """Ends a recording before the unknown operation runs, since that might change something."""


def _combine(operation: str, *operands: Expression) -> Expression:
    """A sum or a product, in which neither the order nor the brackets matter."""
    flat: list[Expression] = []
    for each in operands:
        flat += each[1:] if isinstance(each, tuple) and each[0] == operation else [each]
    return operation, *sorted(flat, key=repr)


class _Recording(TorchFunctionMode):
    def __init__(self, formula: Callable[[], Any], x: Tensor, weight: Tensor | None) -> None:
        # Each entry holds its tensor, so that no other takes its id.
        self._known: dict[int, tuple[object, Expression]] = {
            id(x): (x, "x"),
            id(weight): (weight, "weight"),
        }
        self.numbers: list[float] = []
        with torch._C._EnableTorchFunction(), torch.no_grad(), _set_fwd_grad_enabled(True), self:
            self.result = formula()
        self.expression = self._expression_of(self.result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return func(*args)
        expression = self._interpret(func.__name__, args, kwargs or {})
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs or {})
            if (
                not isinstance(result, Tensor)
                or result.dtype not in KERNEL_TYPES
                or not result.is_cpu
            ):
                raise _OtherFormula
        self._known[id(result)] = result, expression
        return result

    def _expression_of(self, value: object) -> Expression:
        if isinstance(value, int | float):
            self.numbers.append(value)
            return f"{value:.7g}"
        if id(value) not in self._known:
            raise _OtherFormula
        return self._known[id(value)][1]

    def _interpret(self, name: str, args: Any, kwargs: dict[str, Any]) -> Expression:
        # A `Function` turns forward-mode differentiation off, and may have another backward.
        if not args or not torch._C._is_fwd_grad_enabled():
            raise _OtherFormula
        first = self._expression_of(args[0])
        match name, args[1:], kwargs:
            case "to" | "float" | "type_as" | "type", _, _:
                return first
            case "mean", ([-1] | []), _ if {"dim": (*args, None)[1], **kwargs} == _ALONG_ROWS:
                return "mean", first
            case _ if kwargs:
                pass
            case "add" | "mul", [other], _:
                return _combine(name, first, self._expression_of(other))
            case "square", [], _:
                return _combine("mul", first, first)
            case "pow" | "__pow__", [2 | 3 as exponent], _:
                return _combine("mul", *[first] * int(exponent))
            case ("pow" | "__pow__", [-0.5], _) | ("rsqrt", [], _):
                return "rsqrt", first
            case "tanh", [], _:
                return "tanh", first
        raise _OtherFormula


_ALONG_ROWS = {"dim": -1, "keepdim": True}


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _rms_norm(x: Tensor, weight: Tensor, eps: float, adds_one: bool) -> Tensor:
    gain = 1 + weight if adds_one else weight  # Gemma stores the gain less one.
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def _run_rms_norm(
    site: Site, x: Tensor, weight: Tensor, eps: float, adds_one: bool
) -> Tensor | str:
    return _norms.rms_norm(site, x, x.shape[-1:], weight.float() + 1 if adds_one else weight, eps)


class _Match(NamedTuple):
    operation: str
    handler: Handler
    dtype: torch.dtype  # of the result


def _recognise(module: Module, x: Tensor, weight: Tensor | None) -> _Match | None:
    before = dict(vars(module))
    try:
        own = _Recording(partial(module.forward, x), x, weight)
        if any(before.get(name) is not each for name, each in vars(module).items()):
            return None  # A forward that keeps something on its module must go on running.
    except _OtherFormula:
        return None
    finally:
        vars(module).update(before)

    def is_same(formula: Callable[..., Tensor], *more: object) -> bool:
        return own.expression == _Recording(partial(formula, x, *more), x, weight).expression

    if weight is None:
        found = _Match("gelu", _pointwise.spelt_out_gelu, own.result.dtype)
        return found if is_same(_tanh_gelu) else None
    for eps in own.numbers:
        for adds_one in (False, True):
            if weight.shape == x.shape[-1:] and is_same(_rms_norm, weight, eps, adds_one):
                handler = partial(_run_rms_norm, eps=eps, adds_one=adds_one)
                return _Match("rms_norm", handler, own.result.dtype)
    return None


class Recogniser:
    """Stands in for the `_call_impl` of one module."""

    @staticmethod
    def suits(module: Module) -> bool:
        kind = type(module)
        is_named_so = re.search("norm|gelu", kind.__name__, re.IGNORECASE) is not None
        return is_named_so and not kind.__module__.startswith("torch.")

    def __init__(self) -> None:
        self._circumstances: object = None
        self._match: _Match | None = None

    def __call__(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        takes_one_tensor = len(args) == 1 and not kwargs and type(args[0]) is Tensor
        if takes_one_tensor and not module._modules and not _has_hooks(module):
            with torch._C.DisableTorchFunction():
                y = self._run_fused(module, args[0])
            if y is not None:
                return y
        return type(module)._call_impl(module, *args, **kwargs)

    def _run_fused(self, module: Module, x: Tensor) -> Tensor | None:
        weight = next(iter(module._parameters.values()), None)
        settings = [each for name, each in vars(module).items() if name not in _MACHINERY]
        # We could not tell if an object that it holds, such as a configuration, had changed.
        if not all(isinstance(each, _SCALARS) for each in settings) or not x.is_cpu:
            return None
        types = x.dtype, getattr(weight, "dtype", None), torch.is_autocast_enabled("cpu")
        circumstances = type(module).forward, types, settings
        if circumstances != self._circumstances:
            self._circumstances, self._match = circumstances, _recognise(module, x, weight)
        if self._match is None or current.site is None:
            return None
        operation, handler, dtype = self._match
        y = attempt(
            current.site, operation, handler, x.to(torch.promote_types(x.dtype, dtype)), weight
        )
        return None if y is None else y.to(dtype)


_SCALARS = (int, float, str, tuple, type(None))
_MACHINERY = {*vars(Module()), *OWN_ATTRIBUTES} - {"training"}


def _has_hooks(module: Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(
        hooks or module._backward_hooks or module._backward_pre_hooks or _has_any_global_hook()
    )
