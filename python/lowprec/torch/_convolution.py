"""The handler of `conv2d`. The kernel takes images and filters whose channels come last."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _kernels
from ._kernels import Matmul
from ._operands import (
    HAS_AMX,
    HAS_BFLOAT16,
    NO_FASTER,
    OTHER_SHAPE,
    OTHER_TYPE,
    TOO_SMALL,
    Gradients,
    formula_gradients,
    needs_formula,
    product_type,
    run,
)
from ._site import Product, Site, current_pass

_MIN_WORK = 1 << 26  # in multiply-adds
# Multiply-adds for each element that must be quantised, and perhaps transposed. Against a unit for
# bfloat16, the products gain less and must be longer.
_MIN_INTENSITY = 160
_MIN_BFLOAT16_INTENSITY = 256

Setting = int | Sequence[int]
Window = tuple[int, ...]  # the stride, the padding and the dilation, as heights and widths


def conv2d(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Setting = 1,
    padding: Setting | str = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor | str:
    if input.ndim != 4 or weight.ndim != 4 or weight.numel() == 0:
        return OTHER_SHAPE
    window = _window(weight, stride, padding, dilation)
    if window is None or (bias is not None and bias.shape != weight.shape[:1]):
        return OTHER_SHAPE
    pixels = len(input) * _output_size(input, weight, window).numel()
    work = pixels * weight.numel()
    if work <= _MIN_WORK:
        return TOO_SMALL
    if groups != 1 or input.shape[1] != weight.shape[1] or input.numel() == 0:
        return OTHER_SHAPE
    if (dtype := product_type(input, weight, bias)) is None:
        return OTHER_TYPE
    elements = input.numel() + weight.numel() + pixels * len(weight)
    is_bfloat16 = dtype is torch.bfloat16
    least = _MIN_BFLOAT16_INTENSITY if is_bfloat16 and HAS_BFLOAT16 else _MIN_INTENSITY
    if site.matmul is Matmul.as_stored or work < least * elements or (is_bfloat16 and HAS_AMX):
        return NO_FASTER
    if max(window[:2]) > 2 and input.requires_grad:  # Our input gradient suits only short strides.
        return NO_FASTER
    shapes = (each.new_empty((), dtype=dtype).expand(each.shape) for each in (input, weight))
    if not run(_kernels.conv2d_takes_integers, site.matmul, window, *map(_as_nhwc, shapes)):
        return NO_FASTER
    if (guard := site.guard_for(weight)) is None:
        return "its module has no parameters"

    product = Product(site.matmul, guard)
    site.ran("conv2d", product)
    x, filters = (
        each.to(dtype).contiguous(memory_format=torch.channels_last) for each in (input, weight)
    )
    bias = None if bias is None else bias.to(dtype).contiguous()
    # As in PyTorch, either operand can put the channels of the results last.
    is_last = _has_channels_last(input) or _has_channels_last(weight)
    layout = torch.channels_last if is_last else torch.contiguous_format
    return _Convolution.apply(x, filters, bias, (product, current_pass(), window, layout))


def _window(
    weight: Tensor, stride: Setting, padding: Setting | str, dilation: Setting
) -> Window | None:
    """None for settings that are invalid, or that pad one side more than the other."""

    def pair(setting: Any) -> list[Any]:
        each = list(setting) if isinstance(setting, Sequence) else [setting]
        return each * 2 if len(each) == 1 else each

    strides, dilations = pair(stride), pair(dilation)
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(dilations, weight.shape[2:], strict=False)]
        if strides != [1, 1] or any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    paddings = pair(0 if padding == "valid" else padding)
    window = (*strides, *paddings, *dilations)
    if not len(strides) == len(paddings) == len(dilations) == 2:
        return None
    if not all(type(each) is int and 0 <= each < 1 << 16 for each in window):
        return None
    return None if 0 in (*strides, *dilations) else window


def _output_size(x: Tensor, weight: Tensor, window: Window) -> torch.Size:
    axes = zip(x.shape[2:], weight.shape[2:], window[:2], window[2:4], window[4:], strict=True)
    return torch.Size(
        max((size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1, 0)
        for size, taps, stride, padding, dilation in axes
    )


def _has_channels_last(tensor: Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(tensor) is torch.channels_last


def _as_nhwc(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.permute(0, 2, 3, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any) -> Tensor:
        ctx.product, kind, ctx.window, ctx.layout = how
        ctx.save_for_backward(x, weight, bias)
        shape = (len(x), len(weight), *_output_size(x, weight, ctx.window))
        y = torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
        operands = _as_nhwc(x), _as_nhwc(weight), bias, _as_nhwc(y)
        run(_kernels.conv2d, *ctx.product, kind, ctx.window, *operands)
        return y.contiguous(memory_format=ctx.layout)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, weight, _ = inputs = ctx.saved_tensors
        needs_dx, needs_dw, needs_db, _ = are_needed = ctx.needs_input_grad
        if needs_formula(dy):
            stride, padding, dilation = ctx.window[:2], ctx.window[2:4], ctx.window[4:]
            formula = partial(F.conv2d, stride=stride, padding=padding, dilation=dilation)
            return formula_gradients(formula, inputs, are_needed, dy)
        dy = dy.contiguous(memory_format=torch.channels_last)
        dx = torch.empty_like(x) if needs_dx else None
        dw = torch.empty_like(weight) if needs_dw else None
        operands = map(_as_nhwc, (x, weight, dy, dx, dw))
        run(_kernels.conv2d_backward, *ctx.product, ctx.window, *operands)
        # Elementwise operations are several times slower over tensors of two layouts.
        dx = None if dx is None else dx.contiguous(memory_format=ctx.layout)
        return dx, dw, dy.sum((0, 2, 3)) if needs_db else None, None
