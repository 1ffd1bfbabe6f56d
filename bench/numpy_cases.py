"""The functions of `lowprec`, beside what a user of NumPy and ml_dtypes would call instead.

This must not import PyTorch, whose OpenMP would bind the threads of both sides to one core.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from python_turns import Call, Case, serve, text_of
from report import OURS

import lowprec

Array: TypeAlias = NDArray[Any]

TYPES: dict[str, Any] = {
    "fp64": np.float64,
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}
SHAPES = (4, 64), (2048, 2048)
PRODUCTS = (16, 16, 64), (1, 4096, 4096), (1024, 1024, 1024)
BLOCK = 32


def normal(name: str, *shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(TYPES[name])


def with_input(function: Callable[[Array], object], name: str, shape: tuple[int, ...]) -> Call:
    return partial(function, normal(name, *shape))


def stochastic_bfloat16(x: Array, draw: np.random.Generator) -> Array:
    noisy = x.view(np.uint32) + draw.integers(2**16, size=x.shape, dtype=np.uint16)
    return (noisy >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)


def mx_blocks(x: Array, name: str) -> tuple[Array, Array]:
    """The values and the scales of an MX format. It does not pack fp4."""
    blocks, limits = x.reshape(-1, BLOCK), ml_dtypes.finfo(TYPES[name])
    _, exponents = np.frexp(np.abs(blocks).max(1, keepdims=True))
    scales = np.ldexp(np.float32(1), exponents - limits.maxexp)
    return (blocks / scales).clip(-float(limits.max), float(limits.max)).astype(TYPES[name]), scales


def conversions(shape: tuple[int, ...]) -> Iterator[Case]:
    def pair(name: str, source: str, ours: Any, theirs: Any) -> Iterator[Case]:
        for contender, function in (OURS + source, ours), ("NumPy", theirs):
            prepare = partial(with_input, function, source, shape)
            yield f"numpy/{name} {text_of(shape)}", contender, prepare

    casts = "fp32 to bf16", "fp32 to fp16", "fp32 to e4m3", "bf16 to fp32", "e4m3 to fp32"
    for source, _, target in map(str.split, casts):
        sides = (partial(each, dtype=TYPES[target]) for each in (lowprec.cast, np.ndarray.astype))
        yield from pair(f"cast {source} to {target}", source, *sides)
    yield from pair(
        "cast fp32 to bf16 stochastically",
        "fp32",
        partial(lowprec.cast, dtype=ml_dtypes.bfloat16, rounding="stochastic"),
        partial(stochastic_bfloat16, draw=np.random.default_rng(0)),
    )
    yield from pair(
        "round_to e5m10",
        "fp32",
        partial(lowprec.round_to, exponent_bits=5, mantissa_bits=10),
        lambda x: x.astype(np.float16).astype(np.float32),
    )
    for name in "mxfp8", "mxfp4":
        ours = partial(lowprec.quantize, format=name)
        yield from pair(f"quantize {name}", "fp32", ours, partial(mx_blocks, name=name))


def dequantizing(name: Any, shape: tuple[int, ...], is_ours: bool) -> Call:
    x = normal("fp32", *shape)
    if is_ours:
        return partial(lowprec.dequantize, lowprec.quantize(x, name))
    values, scales = mx_blocks(x, name)
    return lambda: values.astype(np.float32) * scales


def reduction(function: str, name: str, shape: tuple[int, ...], is_ours: bool) -> Call:
    """Both sides accumulate doubles in float64, and all else in float32."""
    sums = np.float64 if name == "fp64" else np.float32
    x, y = (normal(name, *shape, seed=seed).ravel() for seed in range(2))
    if is_ours:
        return partial(getattr(lowprec, function), *[x, y][: 1 + (function == "dot")], dtype=sums)
    calls: dict[str, Call] = {
        "sum": partial(x.sum, dtype=sums),
        "dot": lambda: np.dot(np.asarray(x, sums), np.asarray(y, sums)),
        "norm": lambda: np.linalg.norm(np.asarray(x, sums)),
    }
    return calls[function]


def product(kind: Any, m: int, n: int, k: int, is_ours: bool) -> Call:
    """B is transposed, as a layer's weights are."""
    name, _, integers = kind.partition("-")
    is_in_blocks = name.startswith("mx")
    plain = "fp32" if is_in_blocks else name
    a, b = normal(plain, m, k), normal(plain, n, k, seed=1)
    if not is_ours:
        return partial(np.matmul, a, b.T)
    weights = lowprec.quantize(b, name) if is_in_blocks else b
    arithmetic: Any = f"block_{integers}" if integers else "as_stored"
    sums = np.float64 if name == "fp64" else np.float32
    return partial(lowprec.matmul, a, weights.T, arithmetic=arithmetic, dtype=sums)


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        yield from conversions(shape)
        for name in "mxfp8", "mxfp4":
            work = f"numpy/dequantize {name} {text_of(shape)}"
            yield work, OURS + name, partial(dequantizing, name, shape, True)
            yield work, "NumPy", partial(dequantizing, name, shape, False)
        for function, name in itertools.product(("sum", "dot", "norm"), ("fp64", "fp32", "bf16")):
            work = f"numpy/{function} {name} {text_of(shape)}"
            yield work, OURS + name, partial(reduction, function, name, shape, True)
            yield work, "NumPy", partial(reduction, function, name, shape, False)
    # NumPy has no fast product in a narrow type, so its operands are widened beforehand.
    rivals = {"fp64": ["fp64"], "fp32": ["fp32", "bf16", "bf16-int8", "mxfp4"]}
    for sizes, (sums, kinds) in itertools.product(PRODUCTS, rivals.items()):
        work = f"numpy/matmul {sums} {text_of(sizes)}"
        yield work, f"NumPy {sums}", partial(product, sums, *sizes, False)
        for kind in kinds:
            yield work, OURS + kind, partial(product, kind, *sizes, True)


if __name__ == "__main__":
    # OpenBLAS's threads spin for a while after their work, which would slow ours.
    serve(lowprec.instruction_set(), cases(), pause=0.05 if lowprec.get_num_threads() > 1 else 0)
