"""The handlers of dropout and of the activation functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _kernels
from ._operands import (
    HAS_BFLOAT16,
    KERNEL_TYPES,
    OTHER_TYPE,
    TOO_SMALL,
    Gradients,
    draw_seed,
    formula_gradients,
    needs_formula,
    run,
)
from ._site import Site

# In elements. PyTorch draws dropout's mask on one thread, so ours gains early.
_MIN_DROPPED = 1 << 12
_MIN_ACTIVATED = 1 << 20
_MIN_SPELT_OUT = 1 << 14  # for an activation that a module makes of many operations


class Activation(NamedTuple):
    name: str
    formula: Callable[[Tensor], Tensor]
    forward: Callable[..., None]
    backward: Callable[..., None]


GELU = Activation("gelu", F.gelu, _kernels.gelu, _kernels.gelu_backward)
GELU_TANH = Activation(
    "gelu", partial(F.gelu, approximate="tanh"), _kernels.gelu_tanh, _kernels.gelu_tanh_backward
)
SILU = Activation("silu", F.silu, _kernels.silu, _kernels.silu_backward)


def obstacle_to_rows(x: Tensor, min_elements: int) -> str | None:
    if x.numel() < min_elements:
        return TOO_SMALL
    if x.dtype not in KERNEL_TYPES:
        return OTHER_TYPE
    return None if x.is_contiguous() else "its input is not contiguous"


def dropout(
    site: Site, input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor | str | None:
    if training is not True or not 0 < p < 1 - 2**-20:
        return None
    if reason := obstacle_to_rows(input, _MIN_DROPPED):
        return reason
    site.ran("dropout")
    y = _Dropout.apply(input, float(p), draw_seed())
    return input.copy_(y) if inplace else y


def gelu(
    site: Site, input: Tensor, *, approximate: str = "none", **others: Any
) -> Tensor | str | None:
    if others or approximate not in ("none", "tanh"):
        return None
    return _activate(site, input, GELU_TANH if approximate == "tanh" else GELU, _MIN_ACTIVATED)


def silu(site: Site, input: Tensor, inplace: bool) -> Tensor | str | None:
    return None if inplace else _activate(site, input, SILU, _MIN_ACTIVATED)


def spelt_out_gelu(site: Site, x: Tensor, weight: None) -> Tensor | str:
    return _activate(site, x, GELU_TANH, _MIN_SPELT_OUT)


def _activate(site: Site, x: Tensor, activation: Activation, least: int) -> Tensor | str:
    if reason := obstacle_to_rows(x, least):
        return reason
    site.ran(activation.name)
    return _Activate.apply(x, activation)


def _drop(x: Tensor, rate: float, seed: int) -> Tensor:
    y = x.new_empty(x.shape)
    run(_kernels.dropout, x.contiguous(), y, rate, seed)
    return y


class _Dropout(torch.autograd.Function):
    """It saves no mask, because the seed gives the same one again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = rate, seed
        return _drop(x, rate, seed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        if needs_formula(dy):
            ones = torch.ones(dy.shape, dtype=torch.float32, device="cpu")
            return (dy * _drop(ones, *ctx.mask)).to(dy.dtype), None, None
        return _drop(dy, *ctx.mask), None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x)
        if activation is GELU and x.dtype is torch.bfloat16 and HAS_BFLOAT16:
            return F.gelu(x)  # Here only our backward is faster.
        y = torch.empty_like(x)
        run(activation.forward, x, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (x,) = ctx.saved_tensors
        if needs_formula(dy):
            return formula_gradients(ctx.activation.formula, (x,), ctx.needs_input_grad, dy)
        dx = x.new_empty(x.shape)
        run(ctx.activation.backward, x.contiguous(), dy.contiguous(), dx)
        return dx, None
