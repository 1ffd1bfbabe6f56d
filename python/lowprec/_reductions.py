"""Sums, dot products and norms of arrays in any format."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowprec import _arrays
from lowprec._cast import cast
from lowprec._formats import Array
from lowprec._operands import REAL_OPERANDS, in_one_of

_ACCUMULATORS: dict[np.dtype[Any], type[np.floating[Any]]] = {
    np.dtype(each): each for each in (np.float64, np.float32)
}


def sum(x: ArrayLike, *, dtype: DTypeLike = np.float64) -> np.floating[Any]:
    """Returns the sum of all elements, accumulated in `dtype`, which is float32 or float64."""
    result = _accumulator("sum", dtype)
    array, name = in_one_of(REAL_OPERANDS, x)
    return result(_arrays.sum(_elements(array), name, result is np.float64))


def dot(x: ArrayLike, y: ArrayLike, *, dtype: DTypeLike = np.float64) -> np.floating[Any]:
    """Returns the sum of the products of the elements of two arrays of one shape.

    It accumulates in `dtype`, which is float32 or float64.
    """
    result = _accumulator("dot", dtype)
    (x, name), (y, y_name) = in_one_of(REAL_OPERANDS, x), in_one_of(REAL_OPERANDS, y)
    if x.shape != y.shape:
        raise ValueError(f"dot takes two arrays of one shape, not {x.shape} and {y.shape}")
    if name != y_name:
        name = "float64" if "float64" in (name, y_name) else "float32"
        x, y = (each if each.dtype == name else cast(each, name) for each in (x, y))
    return result(_arrays.dot(x.ravel(), y.ravel(), name, result is np.float64))


def norm(x: ArrayLike, *, dtype: DTypeLike = np.float64) -> np.floating[Any]:
    """Returns the 2-norm of all elements, accumulated in `dtype`, which is float32 or float64.

    It neither overflows nor vanishes if `dtype` can hold the result.
    """
    result = _accumulator("norm", dtype)
    array, name = in_one_of(REAL_OPERANDS, x)
    return result(_arrays.norm(_elements(array), name, result is np.float64))


def _accumulator(function: str, dtype: DTypeLike) -> type[np.floating[Any]]:
    given = np.dtype(dtype)
    if given not in _ACCUMULATORS:
        raise TypeError(f"{function} accumulates in float32 or float64, not in {given}")
    return _ACCUMULATORS[given]


def _elements(x: Array) -> Array:
    """In the order of memory, which spares a transposed array its copy."""
    return x.ravel("K")
