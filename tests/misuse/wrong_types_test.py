"""Compiles each case of wrong_types.cpp with the compiler that the argument names."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("wrong_types.cpp")
INCLUDE = SOURCE.parents[2] / "include"
COMPILER = [sys.argv[1], "-std=c++20", "-Wfatal-errors", f"-I{INCLUDE}"]
CASES = re.findall(r"CASE == (\d+) +// (.*)", SOURCE.read_text("utf-8"))

with tempfile.TemporaryDirectory() as folder:
    # Parsing the headers once takes most of the time out of each case.
    header = Path(folder, "all.hpp")
    header.write_text('#include "lowprec/lowprec.hpp"\n')
    subprocess.run([*COMPILER, "-x", "c++-header", header, "-o", f"{header}.gch"], check=True)

    def first_error(case):
        command = [*COMPILER, "-fsyntax-only", "-include", header, f"-DCASE={case}", SOURCE]
        said = subprocess.run(command, capture_output=True, text=True).stderr
        return next((line for line in said.splitlines() if "error: " in line), "")

    assert CASES and first_error(0) == ""
    errors = [(case, words, first_error(case)) for case, words in CASES]
    wrong = [
        f"case {n} should say '{words}': {said}" for n, words, said in errors if words not in said
    ]
    sys.exit("\n".join(wrong) or None)
