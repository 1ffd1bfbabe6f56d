"""Lends PyTorch's threads to our extension modules."""

import ctypes
from collections.abc import Callable

import torch


def lend_to(use_torch_threads: Callable[[int, int], None]) -> None:
    # The search for a symbol goes on into the libraries that this one links.
    library = ctypes.CDLL(torch._C.__file__)
    parallel_for, count_threads = (
        ctypes.cast(each, ctypes.c_void_p).value or 0
        for each in (library.torch_parallel_for, library.torch_get_num_threads)
    )
    use_torch_threads(parallel_for, count_threads)
