"""Conversions between number formats."""

import operator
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
Specials = Literal["ieee", "nan_only", "nan_for_negative_zero", "none"]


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
    if name == "float64" and source.itemsize >= 8 and source_name != name:
        if (rounding, overflow) != ("nearest_even", "no_saturate"):
            raise ValueError(
                f"a cast from {source.dtype} to float64 takes only the default policies"
            )
        source, source_name = source.astype(stored), name

    result = _result_for(source, stored, out)
    _arrays.convert(
        np.ascontiguousarray(source),
        source_name,
        result,
        name,
        rounding,
        overflow,
        seed_of_call(rounding, seed),
    )
    return _delivered(result, out)


def round_to(
    x: ArrayLike,
    *,
    exponent_bits: int,
    mantissa_bits: int,
    subnormals: bool = True,
    specials: Specials = "ieee",
    bias: int | None = None,
    rounding: Rounding = "nearest_even",
    overflow: Overflow = "no_saturate",
    seed: Seed = None,
    out: Array | None = None,
) -> Array:
    """Rounds real numbers to the values of any binary format, and keeps them in a wide type.

    The result is float32 if `x` is, and otherwise float64. `rounding`, `overflow`, `seed` and `out`
    are as for `cast`.

    Args:
        x: An array of any real type that float64 holds, a number or a list.
        exponent_bits: From 2 to 11, or to 8 for float32.
        mantissa_bits: From 1 to 52, or to 23 for float32. The leading one is not counted, so
            float16 has 10.
        subnormals: Without them, a value below the smallest normal one becomes that or zero.
        specials: Which codes are not finite. "ieee" has infinity and NaN. "nan_only" is like
            float8_e4m3fn, "nan_for_negative_zero" like float8_e4m3fnuz, and "none" like fp4.
        bias: The exponent's bias. The default is IEEE 754's, 2 ** (exponent_bits - 1) - 1.
            The fnuz formats have one more.
    """
    source, name = as_source(x)
    if name not in ("float32", "float64"):
        source, name = _as_doubles(source), "float64"
    result = _result_for(source, source.dtype, out, may_be_source=True)
    _arrays.round_to(
        np.ascontiguousarray(source),
        name,
        result,
        _format_of(exponent_bits, mantissa_bits, subnormals, specials, bias),
        rounding,
        overflow,
        seed_of_call(rounding, seed),
    )
    return _delivered(result, out)


def _format_of(
    exponent_bits: int, mantissa_bits: int, subnormals: bool, specials: Specials, bias: int | None
) -> "_arrays.Format":
    def small(name: str, number: int) -> int:
        if abs(operator.index(number)) >= 2**31:
            raise ValueError(f"round_to: no format has a {name} of {number}")
        return int(number)

    return (
        small("exponent_bits", exponent_bits),
        small("mantissa_bits", mantissa_bits),
        bool(subnormals),
        specials,
        None if bias is None else small("bias", bias),
    )


def _as_doubles(x: Array) -> Array:
    """Returns exactly these values. Rounding them first would round them twice."""
    doubles = cast(x, np.float64)
    if x.dtype.kind in "iu":
        is_held = bool(np.all((x >= -(2**53)) & (x <= 2**53)))
    else:
        is_held = x.itemsize < 8 or np.array_equal(doubles, x, equal_nan=True)
    if not is_held:
        raise ValueError(f"round_to: float64 cannot hold every value of this {x.dtype} array")
    return doubles


def _result_for(
    source: Array, dtype: np.dtype[np.generic], out: Array | None, may_be_source: bool = False
) -> Array:
    """Returns `out` if a kernel can write it, and otherwise a new array."""
    if out is None:
        return np.empty(source.shape, dtype)
    _check_output(out, source.shape, dtype)
    is_apart = (may_be_source and out is source) or not np.may_share_memory(out, source)
    return out if out.flags.carray and is_apart else np.empty(source.shape, dtype)


def _delivered(result: Array, out: Array | None) -> Array:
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
