"""Arrays in block formats, in which neighbouring values share a scale."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowprec import _arrays
from lowprec._cast import cast
from lowprec._formats import Array, as_source
from lowprec._noise import Seed, seed_of_call

BlockFormat = Literal[
    "mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "nvfp4", "int8_blocks", "fp8_blocks"
]
Direction = Literal["along_rows", "down_columns", "squares"]

_T = TypeVar("_T")
_DIRECTIONS = dict(_arrays.Direction.__members__)
_SCALINGS = dict(_arrays.Scaling.__members__)


def _look_up(argument: str, given: str, choices: Mapping[str, _T]) -> _T:
    if given not in choices:
        raise ValueError(f"{argument} must be one of {str([*choices])[1:-1]}, not {given!r}")
    return choices[given]


class _Layout(NamedTuple):
    bits: int  # of a value
    value_type: type[np.generic]  # uint8, where values are packed
    length: int  # of a block
    scale_type: type[np.generic]

    def shapes(self, shape: tuple[int, ...], direction: Direction) -> tuple[tuple[int, ...], ...]:
        """Returns those of the values and of the scales."""
        _look_up("direction", direction, _DIRECTIONS)
        if not shape:
            raise ValueError("an array in a block format needs at least one axis")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if columns * self.bits % 8 != 0:
            raise ValueError(
                f"a row of {self.bits}-bit values must fill whole bytes, so the last axis of "
                f"{shape} must be a multiple of {8 // math.gcd(self.bits, 8)}"
            )
        height = 1 if direction == "along_rows" else self.length
        width = 1 if direction == "down_columns" else self.length
        return (*shape[:-1], columns * self.bits // 8), (-(-rows // height), -(-columns // width))


_LAYOUTS = {
    "mxfp8": _Layout(8, ml_dtypes.float8_e4m3fn, 32, ml_dtypes.float8_e8m0fnu),
    "mxfp8_e5m2": _Layout(8, ml_dtypes.float8_e5m2, 32, ml_dtypes.float8_e8m0fnu),
    "mxfp6_e2m3": _Layout(6, np.uint8, 32, ml_dtypes.float8_e8m0fnu),
    "mxfp6_e3m2": _Layout(6, np.uint8, 32, ml_dtypes.float8_e8m0fnu),
    "mxfp4": _Layout(4, np.uint8, 32, ml_dtypes.float8_e8m0fnu),
    "nvfp4": _Layout(4, np.uint8, 16, ml_dtypes.float8_e4m3fn),
    "int8_blocks": _Layout(8, np.int8, 32, ml_dtypes.bfloat16),
    "fp8_blocks": _Layout(8, ml_dtypes.float8_e4m3fn, 128, np.float32),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockArray:
    """An array in a block format. `quantize` makes one, and so can you from its parts.

    Attributes:
        format: The format's name.
        values: The elements before scaling. fp6 and fp4 are packed along the last axis into uint8,
            with the first element in the lowest bits.
        scales: A matrix with one scale for each block. All axes but the last count as rows.
        tensor_scale: A factor for the whole array, which only NVFP4 has.
        direction: Which neighbours in `values` form a block.
        is_transposed: Whether this array is the transpose of what its parts describe.
    """

    format: BlockFormat
    values: Array
    scales: Array
    tensor_scale: float = 1.0
    direction: Direction = "along_rows"
    is_transposed: bool = False

    def __post_init__(self) -> None:
        layout = _look_up("format", self.format, _LAYOUTS)
        if self.format != "nvfp4" and self.tensor_scale != 1:
            raise ValueError(f"{self.format} has no scale for the whole tensor")
        parts = {"values": layout.value_type, "scales": layout.scale_type}
        for name, dtype in parts.items():
            part = np.asarray(getattr(self, name), order="C")
            if part.dtype != dtype:
                raise TypeError(
                    f"the {name} of {self.format} must be {np.dtype(dtype)}, not {part.dtype}"
                )
            object.__setattr__(self, name, part if part.flags.aligned else part.copy())
        shapes = layout.shapes(self._stored_shape, self.direction)
        if (self.values.shape, self.scales.shape) != shapes:
            raise ValueError(
                f"values and scales of the shapes {self.values.shape} and {self.scales.shape} "
                f"do not make {self.format} {self.direction}, as {shapes[0]} and {shapes[1]} would"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._stored_shape[::-1] if self.is_transposed else self._stored_shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def nbytes(self) -> int:
        """The memory of the values and the scales."""
        return self.values.nbytes + self.scales.nbytes

    @property
    def T(self) -> Self:
        """The transpose, which shares this array's memory."""
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a BlockArray cannot become a NumPy array without a copy")
        return np.asarray(dequantize(self), dtype)

    def __repr__(self) -> str:
        return f"<BlockArray of {self.format}, shape {self.shape}>"

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        shape = self.values.shape
        return shape and (*shape[:-1], shape[-1] * 8 // _LAYOUTS[self.format].bits)


def parts_of(x: BlockArray) -> "_arrays.BlockParts":
    *leading, columns = x._stored_shape
    return x.format, _DIRECTIONS[x.direction], math.prod(leading), columns, x.values, x.scales


def quantize(
    x: ArrayLike,
    format: BlockFormat,
    *,
    direction: Direction = "along_rows",
    scaling: Literal["ocp", "fitted"] = "ocp",
    rounding: Literal["nearest_even", "stochastic"] = "nearest_even",
    seed: Seed = None,
) -> BlockArray:
    """Chooses a scale for each block, and rounds the values.

    Finite values that are out of range are clamped. A block that holds infinity or NaN becomes NaN.

    Args:
        x: An array of any real type. All of its axes but the last count as rows.
        format: The name of a block format.
        direction: Whether a block is neighbours in a row, neighbours in a column, or a square.
        scaling: "ocp" chooses scales as the formats' makers do, and may clamp the largest value of
            a block. "fitted" takes the smallest scale under which nothing is clamped.
        rounding: How the values are rounded, once they are scaled.
        seed: As for `cast`.
    """
    layout = _look_up("format", format, _LAYOUTS)
    chosen_scaling = _look_up("scaling", scaling, _SCALINGS)
    source, name = as_source(x)
    value_shape, scale_shape = layout.shapes(source.shape, direction)
    if name != "float32":
        source = cast(source, np.float32, rounding="to_odd")  # which is safe to round again
    values = np.empty(value_shape, layout.value_type)
    scales = np.empty(scale_shape, layout.scale_type)
    result = BlockArray(format, values, scales, direction=direction)
    tensor_scale = _arrays.quantize(
        np.ascontiguousarray(source),
        parts_of(result),
        chosen_scaling,
        rounding,
        seed_of_call(rounding, seed),
    )
    # Nobody else has the array yet, and a new one would check its parts again.
    object.__setattr__(result, "tensor_scale", tensor_scale)
    return result


def dequantize(x: BlockArray) -> Array:
    """Returns the values times their scales, as float32."""
    if not isinstance(x, BlockArray):
        raise TypeError(f"dequantize takes a BlockArray, not {type(x).__name__}")
    result = np.empty(x._stored_shape, np.float32)
    _arrays.dequantize(parts_of(x), x.tensor_scale, result)
    return result.T if x.is_transposed else result
