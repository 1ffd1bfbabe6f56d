"""Configures with each optional package hidden, and asks the compiler what the build then includes.

The arguments are cmake and a configured build folder, whose compiler and sources it reuses.
"""

import functools
import json
import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CMAKE, BUILD = sys.argv[1], Path(sys.argv[2])

# FindMPI must run and fail, as it does for a user: disabling it would not define its target.
NO_MPI = ["MPI_SKIP_COMPILER_WRAPPER=ON", "MPI_SKIP_GUESSING=ON", "PKG_CONFIG_EXECUTABLE=false"]
NO_NVCC = ["CMAKE_CUDA_COMPILER=NOTFOUND"]
NO_DNNL = ["CMAKE_DISABLE_FIND_PACKAGE_dnnl=ON"]
# The settings that hide a package, and a pattern for its headers and libraries.
PACKAGES = {
    "MPI": (NO_MPI, r"(?<!lowprec)/(mpi\.h\b|libmpi)| mpi\.h\b"),
    "MPFR": (["MPFR_LIBRARY=", "MPFR_INCLUDE_DIR="], r"mpfr\.(h|so|a)\b"),
    "nvcc": (NO_NVCC, r"(?<!model/include)/cuda_runtime\.h| cuda_\w+\.h|libcublasLt|\.cu\.o"),
    "oneDNN": (NO_DNNL, r"dnnl\.(hpp|so)"),
    "OpenBLAS": (["OPENBLAS_LIBRARY=", "OPENBLAS_INCLUDE_DIR="], r"cblas\.h|libopenblas"),
    "CHOLMOD": (["CHOLMOD_LIBRARY=", "CHOLMOD_INCLUDE_DIR="], r"cholmod\.(h|so|a)\b"),
    "OpenMP": (["CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"], r"\bomp\.h|libg?omp|-fopenmp"),
}
CUDA_PACKAGES = {
    "NCCL": (["NCCL_LIBRARY="], r"libnccl|gpu_ranks"),
    "CuTe": (["LOWPREC_CUTE_DIR="], r"cute_test"),
}


def inherited_settings():
    cache = dict(re.findall(r"^(\w+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M))
    settings = [
        f"{key}={cache.get(key, '')}" for key in ("CMAKE_CXX_COMPILER", "CMAKE_PREFIX_PATH")
    ]
    for source in BUILD.glob("_deps/*-src"):
        settings.append(f"FETCHCONTENT_SOURCE_DIR_{source.name[:-4].upper()}={source}")
    return settings, cache.get("CMAKE_CUDA_COMPILER", "NOTFOUND")


@functools.cache
def includes(command, folder):
    """Headers that cannot be found are listed too."""
    words = shlex.split(command)
    del words[words.index("-o") : words.index("-o") + 2]
    return subprocess.check_output([*words, "-M", "-MG"], cwd=folder, text=True)


class OptionalPackagesTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        cls.settings, cls.nvcc = inherited_settings()

    def configure(self, settings):
        """Returns the build's rules."""
        flags = [f"-D{each}" for each in [*self.settings, *settings]]
        command = [CMAKE, "--fresh", "-S", ROOT, "-B", self.folder, "-G", "Ninja", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)
        return (self.folder / "build.ninja").read_text()

    def needs(self, settings):
        """The build's rules, and every header that its C++ files include."""
        rules = self.configure([*NO_NVCC, "LOWPREC_BUILD_BENCHMARKS=ON", *settings])
        entries = json.loads((self.folder / "compile_commands.json").read_text())
        self.assertGreater(len(entries), 20)
        return rules + "".join(includes(each["command"], each["directory"]) for each in entries)

    def test_nothing_needs_a_missing_package(self):
        for name, (settings, pattern) in PACKAGES.items():
            with self.subTest(name):
                self.assertEqual(re.findall(pattern, self.needs(settings)), [])

    def test_nothing_needs_a_missing_part_of_cuda(self):
        if self.nvcc.endswith("NOTFOUND"):
            self.skipTest("no nvcc")
        for name, (settings, pattern) in CUDA_PACKAGES.items():
            with self.subTest(name):
                rules = self.configure([f"CMAKE_CUDA_COMPILER={self.nvcc}", *settings])
                self.assertIn("gpu_op_tests", rules)
                self.assertEqual(re.findall(pattern, rules), [])

    def test_the_demo_offers_what_the_build_has(self):
        said = subprocess.run(
            [ROOT / "scripts/demo", "common"], capture_output=True, text=True, check=False
        )
        rules = self.configure([*NO_NVCC, *NO_MPI, f"LOWPREC_TORCH_DIR={self.folder}"])
        offered = set(said.stderr.partition("the examples are: ")[2].split())
        built = set(re.findall(r"^build examples/(?:\w+/)?(\w+): CXX_EXECUTABLE", rules, re.M))
        self.assertEqual(offered, built | {"own_cuda_loop", "thrust_and_cub"})


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
