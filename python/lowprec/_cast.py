"""Conversions between number formats."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowprec import _arrays
from lowprec._formats import Array, as_source, as_target
from lowprec._noise import Seed, seed_of_call

Rounding = Literal[
    "nearest_even", "nearest_away", "toward_zero", "upward", "downward", "to_odd", "stochastic"
]
Overflow = Literal["no_saturate", "saturate", "saturate_keep_inf"]


def cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "no_saturate",
    seed: Seed = None,
    out: Array | None = None,
) -> Array:
    """Converts real numbers to another format, and rounds each once from its exact value.

    Args:
        x: An array of any real type, a number or a list.
        dtype: A float type of NumPy or ml_dtypes, or its name. "tfloat32" gives float32 values
            that have 10 bits of mantissa.
        rounding: Which of a value's two neighbours in the format it becomes.
        overflow: What a value that is too large becomes. "no_saturate" follows IEEE 754, with NaN
            in a format that has no infinity. "saturate" gives the largest finite value, and so
            does "saturate_keep_inf" unless the value is infinite.
        seed: For stochastic rounding. An integer gives the same noise in every call. A
            `numpy.random.Generator` gives new noise that can be repeated, and None gives new noise.
        out: An array of the result's shape and type, which receives it.
    """
    source, source_name = as_source(x)
    stored, name = as_target(dtype)
    if out is not None:
        _check_output(out, source.shape, stored)

    if name == "float64":
        if (rounding, overflow) != ("nearest_even", "no_saturate"):
            raise ValueError("a cast to float64 takes only the default rounding and overflow")
        # ml_dtypes widens its own types several times more slowly.
        result = (cast(source, np.float32) if source.itemsize < 4 else source).astype(stored, "C")
    else:
        result = (
            out if out is not None and _can_fill(out, source) else np.empty(source.shape, stored)
        )
        _arrays.convert(
            np.ascontiguousarray(source),
            source_name,
            result,
            name,
            rounding,
            overflow,
            seed_of_call(rounding, seed),
        )

    if out is None or out is result:
        return result
    out[...] = result
    return out


def _check_output(out: Array, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out must have the type {dtype}, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out must have the shape {shape}, not {out.shape}")


def _can_fill(out: Array, source: Array) -> bool:
    return out.flags.carray and not np.may_share_memory(out, source)
