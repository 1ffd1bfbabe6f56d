"""The handler of `scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._kernels import AttentionSettings, MaskPattern, Matmul
from ._operands import (
    HAS_AMX,
    NO_FASTER,
    OTHER_SHAPE,
    OTHER_TYPE,
    TOO_SMALL,
    Gradients,
    cast,
    draw_seed,
    formula_gradients,
    needs_formula,
    product_type,
    run,
)
from ._site import Site

_MIN_WORK = 1 << 20  # in multiply-adds of the scores
_MIN_QUERIES = 8
# A float32 score of any plausible size vanishes beside this, so it hides a key as -inf does.
_HIDING_BIAS = -1e9


def scaled_dot_product_attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | str:
    if not _have_kernel_shapes(query, key, value, enable_gqa):
        return OTHER_SHAPE
    if query.numel() * key.shape[2] < _MIN_WORK or query.shape[2] < _MIN_QUERIES:
        return TOO_SMALL
    if (dtype := product_type(query, key, value)) is None:
        return OTHER_TYPE
    if HAS_AMX and dtype is torch.bfloat16 and dropout_p == 0:
        return NO_FASTER
    if not torch.backends.cuda.flash_sdp_enabled():  # which also governs the CPU
        return "sdpa_kernel has chosen another kernel"
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else float(scale)
    if not 0 <= dropout_p < 1 - 2**-20 or not 0 < scale < 2**64:
        return "its dropout or its scale is out of range"
    pattern = MaskPattern(is_causal)
    if attn_mask is not None:
        found = "it has two masks" if is_causal else _recognise(attn_mask, query, key)
        if isinstance(found, str):
            return found
        pattern = found

    site.ran("attention")
    seed = draw_seed() if dropout_p > 0 else 0
    # Where the other products take int8, bfloat16 costs no accuracy that matters.
    may_take_bfloat16 = site.matmul is Matmul.block_int8
    settings = AttentionSettings(pattern, scale, float(dropout_p), seed, may_take_bfloat16)
    return _Attention.apply(*[_heads(each, dtype) for each in (query, key, value)], settings)


def _have_kernel_shapes(q: Tensor, k: Tensor, v: Tensor, is_grouped: bool) -> bool:
    if q.ndim != 4 or k.ndim != 4 or k.shape[:3] != v.shape[:-1] or v.numel() == 0:
        return False
    heads_fit = q.shape[1] % k.shape[1] == 0 if is_grouped else q.shape[1] == k.shape[1]
    return heads_fit and len(q) == len(k) and q.shape[3] == k.shape[3]


def _recognise(mask: Tensor, query: Tensor, key: Tensor) -> MaskPattern | str:
    shape = (*query.shape[:3], key.shape[2])
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if not 2 <= mask.ndim <= 4 or any(size not in (1, whole) for size, whole in sizes):
        return OTHER_SHAPE
    mask = mask[(None,) * (4 - mask.ndim)]
    has_heads = mask.shape[1] > 1 and mask.stride(1) != 0
    if mask.requires_grad or (has_heads and not torch.equal(mask, mask[:, :1].expand_as(mask))):
        return "its mask is learnt, or differs between heads"
    mask = seen = mask[:, 0]
    if mask.dtype is not torch.bool:
        if mask.dtype not in (torch.float32, query.dtype):
            return OTHER_TYPE
        seen = mask == 0
        if not (seen | (mask <= _HIDING_BIAS)).all():
            return "its mask is a bias"
    seen = seen.expand(-1, -1, shape[3]).contiguous().expand(shape[0], *shape[2:])
    pattern: MaskPattern | None = run(_kernels.recognise_mask, seen.view(torch.uint8))
    if pattern is None:
        return "its mask is not causal, padding, a window or packed documents"
    # A query that sees no key gives zeros, but one whose keys all have a finite bias sees them all.
    if pattern.has_blind_query and mask.dtype is not torch.bool and not (seen | mask.isinf()).all():
        return "its mask hides all keys of a query with a finite bias"
    return pattern


def _heads(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(tensor if tensor.stride(3) == 1 else tensor.contiguous(), dtype)


def _forward(settings: AttentionSettings, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    sequences, heads, queries, width = q.shape
    # PyTorch's kernel too lays its result out like the queries.
    y = _like(q) if v.shape[3] == width else q.new_empty((*q.shape[:3], v.shape[3]))
    statistics = q.new_empty((sequences, queries, heads, 2), dtype=torch.float32)
    run(_kernels.attention, settings, q, k, v, y, statistics)
    return y, statistics


def _like(heads: Tensor) -> Tensor:
    made = torch.empty_like(heads)
    return made if made.stride(3) == 1 else heads.new_empty(heads.shape)


def _formula(settings: AttentionSettings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # With scores of zero and the unit matrix for values, the kernel shows which keys count.
    sequences, key_heads, keys, _ = k.shape
    zeros = (torch.zeros(each.shape, dtype=torch.float32, device="cpu") for each in (q, k))
    blank = (
        *zeros,
        torch.eye(keys, dtype=torch.float32, device="cpu").expand(sequences, key_heads, -1, -1),
    )
    seen, _ = _forward(settings.without_dropout(), *blank)
    kept, _ = _forward(settings, *blank)

    k, v = (each.float().repeat_interleave(q.shape[1] // key_heads, 1) for each in (k, v))
    scores = (q.float() @ k.mT * settings.scale).masked_fill(seen == 0, torch.finfo(k.dtype).min)
    return scores.softmax(-1) * torch.where(seen == 0, 0, kept / seen) @ v


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
        y, statistics = _forward(settings, q, k, v)
        ctx.settings = settings
        ctx.save_for_backward(q, k, v, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        *x, statistics = ctx.saved_tensors
        if needs_formula(dy):
            return formula_gradients(
                lambda *x: _formula(ctx.settings, *x), x, ctx.needs_input_grad, dy
            )
        dx = [_like(each) for each in x]
        run(_kernels.attention_backward, ctx.settings, *x, statistics, _heads(dy, dy.dtype), *dx)
        return *dx, None
