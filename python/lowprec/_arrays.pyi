import enum
from typing import TypeAlias

from lowprec._formats import Array

version: str

class Direction(enum.Enum):
    along_rows = ...
    down_columns = ...
    squares = ...

class Scaling(enum.Enum):
    ocp = ...
    fitted = ...

# The format, the direction, the rows, the columns, the values and the scales.
BlockParts: TypeAlias = tuple[str, Direction, int, int, Array, Array]

# The exponent bits, the mantissa bits, subnormals, the special values and the bias.
Format: TypeAlias = tuple[int, int, bool, str, int | None]

def instruction_set() -> str: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int, /) -> None: ...
def convert(
    source: Array,
    source_type: str,
    target: Array,
    target_type: str,
    rounding: str,
    overflow: str,
    seed: int,
    /,
) -> None: ...
def round_to(
    source: Array,
    type: str,
    target: Array,
    format: Format,
    rounding: str,
    overflow: str,
    seed: int,
    /,
) -> None: ...
def sum(x: Array, type: str, in_double: bool, /) -> float: ...
def dot(x: Array, y: Array, type: str, in_double: bool, /) -> float: ...
def norm(x: Array, type: str, in_double: bool, /) -> float: ...
def quantize(
    source: Array, target: BlockParts, scaling: Scaling, rounding: str, seed: int, /
) -> float: ...
def dequantize(source: BlockParts, tensor_scale: float, target: Array, /) -> None: ...
def gemm(a: Array, a_type: str, b: Array, b_type: str, c: Array, arithmetic: str, /) -> None: ...
def gemm_in_double(
    a: Array, a_type: str, b: Array, b_type: str, c: Array, arithmetic: str, /
) -> None: ...
def gemm_by_blocks(
    a: Array,
    a_type: str,
    b: BlockParts,
    tensor_scale: float,
    transposes_b: bool,
    c: Array,
    arithmetic: str,
    /,
) -> None: ...
