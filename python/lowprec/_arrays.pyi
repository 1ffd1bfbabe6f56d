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
def quantize(
    source: Array, target: BlockParts, scaling: Scaling, rounding: str, seed: int, /
) -> float: ...
def dequantize(source: BlockParts, tensor_scale: float, target: Array, /) -> None: ...
def gemm(a: Array, a_type: str, b: Array, b_type: str, c: Array, arithmetic: str, /) -> None: ...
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
