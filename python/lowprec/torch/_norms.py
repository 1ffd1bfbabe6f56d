"""The handlers of the layer norm and the RMS norm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _kernels
from ._operands import (
    OTHER_SHAPE,
    OTHER_TYPE,
    Gradients,
    formula_gradients,
    needs_formula,
    run,
)
from ._pointwise import obstacle_to_rows
from ._site import Site

# In elements. PyTorch has one kernel for a layer norm, and makes an RMS norm of several.
_MIN_CENTRED = 1 << 19
_MIN_UNCENTRED = 1 << 15


def layer_norm(
    site: Site,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor | str:
    if reason := _obstacle(input, normalized_shape, weight, bias, eps, _MIN_CENTRED):
        return reason
    site.ran("layer_norm")
    shift = _as_floats(bias, input, 0)
    return _Norm.apply(input, _as_floats(weight, input, 1), shift, float(eps))


def rms_norm(
    site: Site,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
) -> Tensor | str:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    if reason := _obstacle(input, normalized_shape, weight, None, eps, _MIN_UNCENTRED):
        return reason
    site.ran("rms_norm")
    # PyTorch saves a widened copy, so its callers may go on to change their input in place.
    x = input.clone() if input.dtype is torch.bfloat16 and torch.is_grad_enabled() else input
    return _Norm.apply(x, _as_floats(weight, input, 1), None, float(eps))


def _obstacle(
    x: Tensor, shape: object, weight: Tensor | None, bias: Tensor | None, eps: float, least: int
) -> str | None:
    if reason := obstacle_to_rows(x, least):
        return reason
    parameters = [each for each in (weight, bias) if each is not None]
    if not isinstance(shape, Sequence) or tuple(shape) != x.shape[-1:]:
        return OTHER_SHAPE
    if any(each.shape != x.shape[-1:] for each in parameters):
        return OTHER_SHAPE
    types = {each.dtype for each in parameters}
    if len(types) > 1 or not types <= {x.dtype, torch.float32}:
        return OTHER_TYPE
    is_valid = isinstance(eps, int | float) and 2**-126 <= eps < 2**127
    return None if is_valid else "its eps is out of range"


def _as_floats(parameter: Tensor | None, x: Tensor, default: float) -> Tensor:
    if parameter is None:
        return x.new_full(x.shape[-1:], default, dtype=torch.float32)
    return parameter.float().contiguous()


class _Norm(torch.autograd.Function):
    """Without a bias it is an RMS norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        y = x.new_empty(x.shape)
        statistics = weight.new_empty(x.shape[:-1].numel() * _kernels.STATISTICS_FLOATS)
        run(_kernels.norm, x, weight, bias, eps, y, statistics)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        *inputs, statistics = ctx.saved_tensors
        x, weight, bias = inputs

        def formula(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if bias is None:
                return F.rms_norm(x.float(), weight.shape, weight, ctx.eps)
            return F.layer_norm(x.float(), weight.shape, weight, bias, ctx.eps)

        if needs_formula(dy):
            return formula_gradients(formula, inputs, ctx.needs_input_grad, dy)
        found = [
            each.new_empty(each.shape) if is_needed else None
            for each, is_needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        run(
            _kernels.norm_backward, bias is not None, x, weight, statistics, dy.contiguous(), *found
        )
        return *found, None
