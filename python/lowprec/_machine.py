"""The threads and the instruction set that the functions for NumPy use."""

import operator
import os

from lowprec import _arrays

_MOST_THREADS = 4096


def instruction_set() -> str:
    """Returns the best that the CPU has, or at most the one that LOWPREC_ISA names."""
    return _arrays.instruction_set()


def get_num_threads() -> int:
    """Returns how many threads share a long computation."""
    return _arrays.get_num_threads()


def set_num_threads(count: int) -> None:
    """Sets that number, which changes no result. `lowprec.torch` follows PyTorch's instead."""
    if not 1 <= operator.index(count) <= _MOST_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {_MOST_THREADS}, not {count}")
    _arrays.set_num_threads(count)


def _default_threads() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


set_num_threads(min(_default_threads(), _MOST_THREADS))
