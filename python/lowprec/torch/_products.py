"""The handlers of the calls that amount to a linear layer."""

from typing import Any

import torch
from torch import Tensor

from . import _kernels, _linear, _output_layer
from ._kernels import Matmul
from ._operands import (
    HAS_AMX,
    HAS_BFLOAT16,
    NO_FASTER,
    OTHER_SHAPE,
    OTHER_TYPE,
    TOO_SMALL,
    cast,
    product_type,
)
from ._site import Product, Site

# In multiply-adds. Below this, a call from Python costs more than the kernel saves.
_MIN_WORK = 1 << 23
_MIN_BFLOAT16_WORK = 1 << 24
# PyTorch's bfloat16 products are tens of times slower than ours on a CPU that has no unit for them.
_MIN_EMULATED_WORK = 1 << 18


def linear(
    site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None, **others: Any
) -> Tensor | str:
    shape = input.shape
    if others or not shape or weight.ndim != 2:
        return OTHER_SHAPE
    outputs, inputs = weight.shape
    if shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        return OTHER_SHAPE
    dtype = product_type(input, weight, bias)
    is_bfloat16 = dtype is torch.bfloat16
    is_emulated = is_bfloat16 and not HAS_BFLOAT16
    least = _MIN_EMULATED_WORK if is_emulated else _MIN_BFLOAT16_WORK if is_bfloat16 else _MIN_WORK
    if shape.numel() * outputs <= least:
        return TOO_SMALL
    if dtype is None:
        return OTHER_TYPE
    if is_bfloat16 and HAS_AMX:
        return NO_FASTER
    if (guard := site.guard_for(weight)) is None:
        return "its module has no parameters"

    # Under autocast the kernel reads float32 weights as they are.
    x, weight = cast(input, dtype).contiguous(), _linear.laid_out(weight)
    bias = None if bias is None else cast(bias, dtype).contiguous()
    if _output_layer.is_one(site, outputs, inputs):
        return _output_layer.logits(site, guard, x, weight, bias)
    takes_integers = _kernels.linear_takes_integers(
        site.matmul, is_bfloat16, shape.numel() // inputs, inputs, outputs
    )
    if not takes_integers and not is_emulated:
        return NO_FASTER
    product = Product(site.matmul if takes_integers else Matmul.as_stored, guard)
    site.ran("linear", product)
    return _linear.apply(product, x, weight, bias)


def addmm(site: Site, *args: Any, **others: Any) -> Tensor | str | None:
    if others or len(args) != 3 or args[1].ndim != 2 or not _is_weight(args[2]):
        return None
    bias, x, weight = args
    return linear(site, x, weight.T, bias)


def matmul(site: Site, *args: Any, **others: Any) -> Tensor | str | None:
    if others or len(args) != 2 or not _is_weight(args[1]):
        return None
    return linear(site, args[0], args[1].T)


def mm(site: Site, *args: Any, **others: Any) -> Tensor | str | None:
    return matmul(site, *args, **others) if args and args[0].ndim == 2 else None


def _is_weight(matrix: object) -> bool:
    """A product of two activations, such as attention's scores, stays exact."""
    if not isinstance(matrix, Tensor) or matrix.ndim != 2:
        return False
    return isinstance(matrix if matrix._base is None else matrix._base, torch.nn.Parameter)
