"""Turns a caller's arrays and types into those that the extension module takes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]

_FORMATS: list[type[np.generic]] = [
    np.float64,
    np.float32,
    np.float16,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2fnuz,
    ml_dtypes.float6_e2m3fn,
    ml_dtypes.float6_e3m2fn,
    ml_dtypes.float4_e2m1fn,
    ml_dtypes.float8_e8m0fnu,
]
# Looking a name up here is many times faster than asking a dtype for it.
_TARGETS = {each: each.name for each in map(np.dtype, _FORMATS)}
_SOURCES: dict[np.dtype[Any], str] = {
    np.dtype(np.longdouble): "longdouble",  # first, because it may equal float64
    np.dtype(np.int64): "int64",
    np.dtype(np.uint64): "uint64",
    **_TARGETS,
}


def as_target(dtype: DTypeLike) -> tuple[np.dtype[Any], str]:
    """Returns the type of an array that holds this format, and the format's name."""
    if isinstance(dtype, str) and dtype == "tfloat32":
        return np.dtype(np.float32), dtype
    stored = np.dtype(dtype)
    if stored not in _TARGETS:
        names = ", ".join([*_TARGETS.values(), "tfloat32"])
        raise TypeError(f"lowprec cannot cast to {stored}, only to {names}")
    return stored, _TARGETS[stored]


def as_source(x: ArrayLike) -> tuple[Array, str]:
    """Returns exactly these values in an aligned array of a known type, and that type's name."""
    array = np.asarray(x)
    name = _SOURCES.get(array.dtype)
    if name is not None:
        return (array if array.flags.aligned else array.copy()), name
    if not array.dtype.isnative:
        return as_source(array.byteswap().view(array.dtype.newbyteorder()))
    for wider in np.float32, np.float64:
        if np.can_cast(array.dtype, wider):
            return as_source(array.astype(wider))
    raise TypeError(f"lowprec takes arrays of real numbers, not of {array.dtype}")
