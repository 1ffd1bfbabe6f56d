"""Checks that the compiler vectorises plain loops over our scalars, with the same results."""

import platform
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMPILER, COMPILER_ID = sys.argv[1:3]
REPORT = "-fopt-info-vec-optimized" if COMPILER_ID == "GNU" else "-Rpass=loop-vectorize"
IN_FLOATS = [
    "lp::half",
    "lp::bfloat16",
    "lp::rounded<lp::half>",
    "lp::rounded<lp::bfloat16,lp::stochastic>",
]
# SSE2 cannot compare the bits of doubles.
IN_DOUBLES = ["lp::rounded<lp::half,lp::stochastic>", "lp::rounded<lp::bfloat16,lp::upward>"]


def output_of(*command):
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


class Loops(unittest.TestCase):
    def check(self, numbers, *flags):
        source = HERE / "loops.cpp"
        lines = source.read_text().splitlines()
        marked = next(i for i, line in enumerate(lines, 1) if line.endswith("// vectorised"))
        flags = ("-std=c++20", *flags, REPORT, f"-I{HERE.parent.parent / 'include'}")
        for number in numbers:
            with self.subTest(number), tempfile.TemporaryDirectory() as folder:
                program = f"{folder}/loops"
                report = output_of(COMPILER, *flags, f"-DNUMBER={number}", source, "-o", program)
                self.assertRegex(report, rf"loops.cpp:{marked}:.*vectorized")
                self.assertEqual(output_of(program), "0 differences\n")

    def test_under_o2(self):
        self.check(IN_FLOATS, "-O2")

    def test_for_this_machine(self):
        cpu = Path("/proc/cpuinfo")
        if platform.machine() != "x86_64" or not cpu.exists() or " avx2 " not in cpu.read_text():
            self.skipTest("this needs x86 Linux with AVX2")
        self.check(IN_FLOATS + IN_DOUBLES, "-O3", "-march=native")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
