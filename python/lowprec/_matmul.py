"""The matrix product, with NumPy's rules for shapes."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowprec import _arrays
from lowprec._blocks import BlockArray, dequantize, parts_of
from lowprec._cast import cast
from lowprec._formats import Array, as_source, as_target
from lowprec._operands import OPERANDS, REAL_OPERANDS, in_one_of

Arithmetic = Literal["as_stored", "block_int16", "block_int8"]

# The types that kernels read beside an array in a block format.
_BLOCK_INPUTS = ("float32", "bfloat16")


def matmul(
    a: ArrayLike | BlockArray,
    b: ArrayLike | BlockArray,
    *,
    arithmetic: Arithmetic = "as_stored",
    dtype: DTypeLike = np.float32,
) -> Array:
    """Returns `a @ b`, accumulated in float32 or float64. Shapes broadcast as in `numpy.matmul`.

    Args:
        a, b: Arrays of any real types, or in block formats. A type that is wider than the sums
            is rounded to theirs.
        arithmetic: "as_stored" multiplies the operands' exact values. "block_int16" and
            "block_int8" quantise them to integers where that is faster, with typical errors of
            0.04% and 1%.
        dtype: The result's type, to which each sum is rounded once. The sums are float64 if
            this is, and then no arithmetic quantises the operands.
    """
    _, result_name = as_target(dtype)
    left, right = _operand(a), _operand(b)
    if left.ndim == 0 or right.ndim == 0:
        raise ValueError("matmul takes arrays of at least one axis, not scalars")
    if left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"matmul cannot multiply the shapes {left.shape} and {right.shape}")

    if result_name == "float64":
        left, right = (dequantize(x) if isinstance(x, BlockArray) else x for x in (left, right))
        result = _times_array(left, right, arithmetic, np.float64)
    elif isinstance(right, BlockArray):
        plain = dequantize(left) if isinstance(left, BlockArray) else left
        result = _times_blocks(plain, right, arithmetic)
    elif isinstance(left, BlockArray):
        result = _transposed(_times_blocks(_transposed(right), left.T, arithmetic))
    else:
        result = _times_array(left, right, arithmetic, np.float32)

    if result_name not in ("float32", "float64"):
        result = cast(result, dtype)
    return result if result.ndim > 0 else result[()]


def _operand(x: ArrayLike | BlockArray) -> Array | BlockArray:
    """Kernels decode a matrix in blocks as they go. Another `BlockArray` is decoded beforehand."""
    return x if isinstance(x, BlockArray) and x.ndim == 2 else as_source(x)[0]


def _transposed(x: Array) -> Array:
    return x.mT if x.ndim > 1 else x


def _as_rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_batch(x: Array, batch: tuple[int, ...]) -> Array:
    matrix = x.shape[-2:]
    return np.broadcast_to(x, batch + matrix).reshape(math.prod(batch), *matrix)


def _times_blocks(a: Array, b: BlockArray, arithmetic: Arithmetic) -> Array:
    a, a_name = in_one_of(_BLOCK_INPUTS, a)
    c = np.empty((*a.shape[:-1], b.shape[1]), np.float32)
    _arrays.gemm_by_blocks(
        _as_rows(a), a_name, parts_of(b), b.tensor_scale, b.is_transposed, _as_rows(c), arithmetic
    )
    return c


def _times_array(a: Array, b: Array, arithmetic: Arithmetic, sums: type[np.generic]) -> Array:
    names = REAL_OPERANDS if sums is np.float64 else OPERANDS
    (a, a_name), (b, b_name) = in_one_of(names, a), in_one_of(names, b)
    gemm = _arrays.gemm_in_double if sums is np.float64 else _arrays.gemm
    if a.ndim == b.ndim == 2:  # The shapes below take longer to work out than a small product.
        c = np.empty((len(a), b.shape[1]), sums)
        gemm(a[None], a_name, b[None], b_name, c[None], arithmetic)
        return c
    if b.ndim <= 2:
        # All of a's matrices are then one, which makes a single large product.
        shape = a.shape[:-1] + b.shape[1:]
        a, b = _as_rows(a)[None], (b[None] if b.ndim == 2 else b[None, :, None])
    else:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = batch + a.shape[-2:-1] + b.shape[-1:]
        a, b = _as_batch(np.atleast_2d(a), batch), _as_batch(b, batch)
    c = np.empty((*a.shape[:2], b.shape[2]), sums)
    gemm(a, a_name, b, b_name, c, arithmetic)
    return c.reshape(shape)
