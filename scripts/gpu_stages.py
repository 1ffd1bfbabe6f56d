"""What each stage of scripts/gpu-check runs, and what a machine needs for it."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMOKE, OPS, TRAINING, EXHAUSTIVE = (
    f"tests/cuda/gpu_{each}_tests" for each in ("smoke", "op", "training", "exhaustive")
)
USUAL_CASES = "--test-suite-exclude=long,hardware"

TOOLS = ("nvcc", "c++", "cmake", "ninja")
# By CMake's names, each with one of its headers.
LIBRARIES = {
    "CLI11": "CLI/CLI.hpp",
    "doctest": "doctest/doctest.h",
    "Eigen3": "eigen3/Eigen/Core",
    "nlohmann_json": "nlohmann/json.hpp",
    "ZLIB": "zlib.h",
}
SYSTEM_PREFIXES = ["/usr/local", "/usr"]


@dataclass
class Job:
    name: str
    program: str  # within the build folder, where the command runs
    command: list[str]
    tool: str = ""  # without which it is skipped


@dataclass
class Stage:
    jobs: list[Job]  # which run side by side
    seconds: int  # so that one that hangs leaves time for the others
    prints_table: bool = False
    is_timed: bool = False  # and so needs the whole machine

    @property
    def programs(self) -> list[str]:
        return list(dict.fromkeys(job.program for job in self.jobs))


def run(name: str, program: str, *arguments: str) -> Job:
    return Job(name, program, [program, *arguments])


def script(name: str, path: str, program: str, tool: str = "") -> Job:
    return Job(name, program, [sys.executable, "-B", "-u", str(ROOT / path), program], tool)


def shares(program: str, rest: str, patterns: dict[str, str]) -> list[Job]:
    """A process for each pattern of files, since an error in a kernel fails all later cases."""
    jobs: list[Job] = []
    earlier: list[str] = []
    for name, pattern in {**patterns, rest: "*"}.items():
        left_out = [f"--source-file-exclude={','.join(earlier)}"] if earlier else []
        jobs.append(run(name, program, USUAL_CASES, f"--source-file={pattern}", *left_out))
        earlier.append(pattern)
    return jobs


def sanitized(tool: str, job: Job) -> Job:
    flags = ["--error-exitcode=1", "--report-api-errors=no", "--print-limit=20"]
    flags += ["--kernel-name", "kns=lowprec"]  # not cuBLASLt's and CUB's
    command = ["compute-sanitizer", *flags, f"--tool={tool}", *job.command]
    return Job(f"{tool} of {job.name}", job.program, command, "compute-sanitizer")


SMOKE_TEST = run("smoke test", SMOKE, "--duration")
ATTENTION, PRODUCT_KERNEL, *OTHER_OPS = shares(
    OPS,
    "other operations",
    {
        "attention": "*/attention*_test.cpp",
        "the product kernel": "*/product_test.cpp",
        "products": "*/gemm_test.cpp,*/conv_test.cpp,*/block*_test.cpp",
    },
)
CASES = [
    SMOKE_TEST,
    ATTENTION,
    PRODUCT_KERNEL,
    *OTHER_OPS,
    *shares(TRAINING, "graphs and files", {"layers": "*/../nn/*", "optimizers": "*/../train/*"}),
]

STAGES = {
    "smoke": Stage([SMOKE_TEST], 60),
    "tests": Stage(
        [
            *CASES,
            run("a reset", OPS, "--test-case=*cudaDeviceReset"),
            run("own_cuda_loop", "examples/own_cuda_loop"),
            run("thrust_and_cub", "examples/thrust_and_cub"),
            script("disassembly", "scripts/check_disassembly.py", OPS, "cuobjdump"),
        ],
        180,
    ),
    "bench": Stage(
        [script("comparison", "bench/compare_gpu.py", "bench/gpu/gpu_bench")],
        180,
        prints_table=True,
        is_timed=True,
    ),
    "mnist": Stage(
        [script("presets", "scripts/check_gpu_mnist.py", "examples/mnist")], 180, prints_table=True
    ),
    # Only products, attention and reductions share memory between threads.
    "sanitizer": Stage(
        [
            *(sanitized("memcheck", job) for job in CASES),
            *(sanitized("racecheck", job) for job in (SMOKE_TEST, ATTENTION, PRODUCT_KERNEL)),
            sanitized("synccheck", SMOKE_TEST),
        ],
        300,
    ),
    "exhaustive": Stage(
        [
            run("large operations", OPS, "--test-suite=hardware", "--duration"),
            *(run(f"floats, type {n}", EXHAUSTIVE, f"--first={n}", f"--last={n}") for n in "123"),
            run("floats, other types", EXHAUSTIVE, "--first=4"),
        ],
        180,
    ),
}


def what_is_missing() -> list[str]:
    """Each with its remedy."""
    faults = []
    if tools := [tool for tool in TOOLS if not shutil.which(tool)]:
        faults.append(
            f"The PATH lacks {', '.join(tools)}. "
            "Take a machine with NVIDIA's CUDA toolkit, g++, CMake and Ninja."
        )
    prefixes = [*os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep), *SYSTEM_PREFIXES]
    libraries = [
        name
        for name, header in LIBRARIES.items()
        if not any(Path(prefix, "include", header).exists() for prefix in prefixes if prefix)
    ]
    if libraries:
        faults.append(
            f"Neither .deps/ nor this system has {', '.join(libraries)}. On a machine with a "
            "network, run scripts/gpu-check --fetch. Then bring .deps/ along with the checkout: "
            "git ignores that folder, so it is easily left behind."
        )
    return faults
