"""Times lowprec.cast beside lp::convert and ml_dtypes' astype, in turns and on the same arrays.

It needs the installed package, and a C++ compiler with OpenMP for lp::convert.
"""

import argparse
import ctypes
import functools
import os
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from report import print_cells

import lowprec

ROOT = Path(__file__).resolve().parent.parent
CASES = [
    ("float32", "bfloat16", "nearest_even"),
    ("float32", "float8_e4m3fn", "nearest_even"),
    ("float32", "float8_e4m3fn", "stochastic"),
    ("float8_e4m3fn", "float32", "nearest_even"),
    ("bfloat16", "float8_e4m3fn", "nearest_even"),
    ("float64", "float8_e4m3fn", "nearest_even"),
]
HEADER = """
#include <lowprec/ops.hpp>
using namespace lowprec;
using float32 = float;
using float64 = double;
"""
FUNCTION = """
extern "C" void {0}_{1}_{2}(const {0}* x, {1}* y, int size, int threads) {{
  convert(parallel{{threads}}, view(x, size), view(y, size), {2}{{}});
}}
"""


def compile_conversions() -> ctypes.CDLL:
    source = HEADER + "".join(FUNCTION.format(*case) for case in CASES)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/convert.so"
        flags = ["-std=c++20", "-O2", "-fopenmp", "-shared", "-fPIC", f"-I{ROOT}/include"]
        command = [os.environ.get("CXX", "c++"), *flags, "-o", library, "-x", "c++", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library)


def best_times(calls: list[Callable[[], object]], size: int) -> list[str]:
    """Returns two cells of microseconds, for one or two calls."""
    repeats = min(max(2**22 // size, 1), 1000)

    def turn(call: Callable[[], object]) -> float:
        time.sleep(0.005)  # until OpenMP's threads have stopped spinning
        call()
        return timeit.timeit(call, number=repeats) / repeats * 1e6

    rounds = [[turn(call) for call in calls] for _ in range(9)]
    return [f"{min(times):,.1f}" for times in zip(*rounds, strict=True)] + [""] * (2 - len(calls))


def time_case(case: tuple[str, str, str], size: int, library: ctypes.CDLL) -> list[str]:
    source, target, rounding = case
    x = np.random.default_rng(0).standard_normal(size, np.float32).astype(source)
    y = np.empty(size, target)
    cast = functools.partial(lowprec.cast, x, target, rounding=rounding, seed=0)
    # These take turns apart, because freeing a long result slows the calls that follow it.
    filling: list[Callable[[], object]] = [functools.partial(cast, out=y)]
    allocating: list[Callable[[], object]] = [cast]
    if size > 1000:  # ctypes would take longer than a short conversion
        pointers = (ctypes.c_void_p(each.ctypes.data) for each in (x, y))
        convert = library["_".join(case)]
        filling.append(functools.partial(convert, *pointers, size, lowprec.get_num_threads()))
    if rounding == "nearest_even":
        allocating.append(functools.partial(x.astype, target))
    return best_times(filling, size) + best_times(allocating, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=lowprec.get_num_threads())
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 2**20, 2**24])
    flags = parser.parse_args()
    lowprec.set_num_threads(flags.threads)
    library = compile_conversions()
    print(f"Microseconds a call, on {flags.threads} threads with {lowprec.instruction_set()}\n")
    print_cells("Size", "From", "To", "Rounding", "cast with out", "lp::convert", "cast", "astype")
    print_cells(*["---"] * 8)
    for size in flags.sizes:
        for case in CASES:
            print_cells(f"{size:,}", *case, *time_case(case, size, library))


if __name__ == "__main__":
    main()
