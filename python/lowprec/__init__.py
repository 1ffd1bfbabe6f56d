"""Conversions, sums and matrix products in 16, 8 and 4 bits, for NumPy's and ml_dtypes' arrays.

`lowprec.torch` is the part for PyTorch. It is imported only if you ask for it.
"""

from lowprec import _arrays
from lowprec._blocks import BlockArray, dequantize, quantize
from lowprec._cast import cast, round_to
from lowprec._machine import get_num_threads, instruction_set, set_num_threads
from lowprec._matmul import matmul
from lowprec._reductions import dot, norm, sum

__all__ = [
    "BlockArray",
    "cast",
    "dequantize",
    "dot",
    "get_num_threads",
    "instruction_set",
    "matmul",
    "norm",
    "quantize",
    "round_to",
    "set_num_threads",
    "sum",
]
__version__ = _arrays.version
