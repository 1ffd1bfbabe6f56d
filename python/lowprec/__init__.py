"""Conversions and matrix products in 16, 8 and 4 bits, for NumPy's and ml_dtypes' arrays.

`lowprec.torch` is the part for PyTorch. It is imported only if you ask for it.
"""

from lowprec import _arrays
from lowprec._blocks import BlockArray, dequantize, quantize
from lowprec._cast import cast
from lowprec._machine import get_num_threads, instruction_set, set_num_threads
from lowprec._matmul import matmul

__all__ = [
    "BlockArray",
    "cast",
    "dequantize",
    "get_num_threads",
    "instruction_set",
    "matmul",
    "quantize",
    "set_num_threads",
]
__version__ = _arrays.version
