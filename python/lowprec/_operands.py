"""Brings an array into one of the types that the kernels of a product or a reduction read."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from lowprec._cast import cast
from lowprec._formats import Array, as_source

OPERANDS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
REAL_OPERANDS = (*OPERANDS, "float64")


def in_one_of(names: tuple[str, ...], x: ArrayLike) -> tuple[Array, str]:
    """Returns the array, converted only if it must be, and the name of its type."""
    array, name = as_source(x)
    if name in names:
        return array, name
    if array.itemsize == 1:  # bfloat16 holds every value of these formats
        return as_source(cast(array, ml_dtypes.bfloat16))
    return as_source(cast(array, np.float64 if "float64" in names else np.float32))
