"""The linear layer, over rows that are contiguous and weights that lie either way round."""

from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._kernels import Pass
from ._operands import Gradients, needs_formula, run
from ._site import Product, current_pass


def forward(product: Product, kind: Pass, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    run(_kernels.linear, *product, kind, x, weight, bias, y)
    return y


def backward(ctx: Any, dy: Tensor) -> Gradients:
    x, weight = ctx.saved_tensors
    needs_dx, needs_dw, needs_db, *_ = ctx.needs_input_grad
    if needs_formula(dy):
        rows = dy.reshape(-1, dy.shape[-1])
        return (
            dy @ weight.to(dy.dtype) if needs_dx else None,
            rows.T @ x.reshape(len(rows), -1) if needs_dw else None,
            rows.sum(0) if needs_db else None,
            None,
        )
    weight = laid_out(weight)  # A hook on the saved tensors may have changed its strides.
    dx = dy.new_empty((*dy.shape[:-1], weight.shape[1])) if needs_dx else None
    dw = torch.empty_like(weight) if needs_dw else None
    db = weight.new_empty(weight.shape[0]) if needs_db else None
    x = x.contiguous() if needs_dw else None
    run(_kernels.linear_backward, *ctx.product, x, weight, dy.contiguous(), dx, dw, db)
    return dx, dw, db, None


def save(ctx: Any, product: Product, x: Tensor, weight: Tensor) -> None:
    ctx.product = product
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)


def laid_out(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any) -> Tensor:
        product, kind = how
        save(ctx, product, x, weight)
        return forward(product, kind, x, weight, bias)

    backward = staticmethod(backward)


def apply(product: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return Linear.apply(x, weight, bias, (product, current_pass()))
