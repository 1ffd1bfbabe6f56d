"""Checks the machine code of lowprec's kernels in CUDA programs or object files.

A product's main loop is the widest loop that holds its arithmetic. In 16 bits it must use the
tensor cores, in fp32 it must not, and it may not touch local memory. Kernels that are bound by
memory must move it in wide accesses. Attention's kernels may not touch local memory anywhere.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

# An address and the instruction there.
Code = list[tuple[int, str]]

SMALL_TILE_REGISTERS = 168  # so that three blocks of 128 threads share a multiprocessor


def kernels_of(program: Path) -> Iterator[tuple[str, Code]]:
    listing = subprocess.run(
        ["cuobjdump", "--dump-sass", str(program)], capture_output=True, text=True, check=True
    ).stdout
    for function in listing.split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", function)
        yield function.split(maxsplit=1)[0], [(int(address, 16), text) for address, text in lines]


def count(code: Code, opcodes: str) -> int:
    return sum(1 for _, text in code if re.search(rf"\b({opcodes})\b", text))


def main_loop(code: Code, arithmetic: str) -> Code:
    loops = (
        [line for line in code if int(target[1], 16) <= line[0] <= address]
        for address, text in code
        if (target := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))
    )
    with_barrier = [loop for loop in loops if count(loop, "BAR") and count(loop, arithmetic)]
    return max(with_barrier, key=len, default=[])


def product_fault(name: str, code: Code) -> str | None:
    is_fp32 = re.search(r"product_kernelILi\d+Ef", name)
    loop = main_loop(code, "FFMA" if is_fp32 else "HG?MMA")
    if not loop:
        return "has no main loop" if is_fp32 else "has no tensor-core instruction in a loop"
    if is_fp32 and count(code, "HMMA"):
        return "multiplies floats on the tensor cores"
    if spills := count(loop, "LDL|STL"):
        return f"touches local memory {spills} times in its main loop"
    return None


def attention_fault(_: str, code: Code) -> str | None:
    loop = main_loop(code, "HMMA")
    wanted = ("HMMA", "LDSM", "LDGSTS", "MUFU.EX2")
    if missing := [each for each in wanted if not count(loop, each)]:
        return f"lacks {', '.join(missing)} in its main loop"
    if count(loop, "STG?"):
        return "writes to the device's memory in its main loop"
    if count(code, "ATOMG?|REDG?"):
        return "has an atomic operation"
    if spills := count(code, "LDL|STL"):
        return f"touches local memory {spills} times"
    return None


def register_fault(_: str, code: Code) -> str | None:
    used = 1 + max(int(each) for _, text in code for each in re.findall(r"\bR(\d+)", text))
    return f"uses {used} registers" if used > SMALL_TILE_REGISTERS else None


def width_fault(load_bits: int) -> Callable[[str, Code], str | None]:
    def fault(_: str, code: Code) -> str | None:
        if not (count(code, rf"LDG?\.E\.{load_bits}") and count(code, r"STG?\.E\.128")):
            return f"lacks a load of {load_bits} bits or a store of 128"
        if count(code, "LDL|STL"):
            return "touches local memory"
        if count(code, r"STG?\.E\.U8") or (load_bits == 128 and count(code, r"LDG?\.E\.U8")):
            return "moves single bytes"
        return None

    return fault


def launched_without_code(program: Path, kernels: list[str]) -> list[str]:
    """Each file has a stub for each kernel that it launches, and must have that kernel too."""
    symbols = subprocess.run(["nm", str(program)], capture_output=True, text=True, check=True)
    stubs = re.findall(r" (_ZN7lowprec6detail4cuda6device)L(5entryI\w+)$", symbols.stdout, re.M)
    # The two compilers spell unnamed namespaces differently.
    names = Counter("".join(each) for each in stubs if "_GLOBAL__N_" not in each[1])
    return list(names - Counter(kernels))


# By a pattern in the mangled name. Each must find a kernel.
CHECKS = {
    "product_kernel": product_fault,
    r"attention\d+(forward|query_gradient|key_gradient)_kernel": attention_fault,
    "product_kernelILi64E": register_fault,
    r"transform_body.*no_saturateEPN\w+?8bfloat16EEEJ\w+?numbered_inputILm0EPKf": width_fault(128),
    "row_norm_kernel": width_fault(128),
    "slab_sums_kernel": width_fault(128),
    "line_up_kernel": width_fault(64),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, nargs="+")
    args = parser.parse_args()

    kernels: list[tuple[str, Code]] = []
    faults = []
    for path in args.programs:
        own = list(kernels_of(path))
        missing = launched_without_code(path, [name for name, _ in own])
        faults += [f"{name} is launched from a file that lacks it" for name in missing]
        kernels += own
    for pattern, check in CHECKS.items():
        chosen = [(name, code) for name, code in kernels if re.search(pattern, name)]
        print(f"{len(chosen)} kernels match {pattern}")
        faults += [f"{name} {fault}" for name, code in chosen if (fault := check(name, code))]
        faults += [] if chosen else [f"No kernel matches {pattern}"]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
