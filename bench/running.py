"""Starts the suite and the Python peers, and collects their samples."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from report import Sample, Samples

PYTHON_PEERS = {"PyTorch": "torch", "ml_dtypes": "ml_dtypes"}
REMEDIES = {
    "oneDNN": "install conda-forge's onednn and set CMAKE_PREFIX_PATH",
    "OpenBLAS": "install conda-forge's openblas and set CMAKE_PREFIX_PATH",
    "PyTorch": "pip install torch, and set PYTHON to that interpreter",
    "ml_dtypes": "pip install ml_dtypes beside PyTorch",
}


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(PYTHON_PEERS.get(peer, peer)) is not None


def environment(threads: int) -> dict[str, str]:
    # Without these, glibc returns PyTorch's large buffers to the system at every step.
    keep_memory = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(2**32))
    # OpenBLAS chooses its best kernels only if nothing overrides it.
    inherited = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    return inherited | keep_memory | {"OMP_NUM_THREADS": str(threads)}


def output_of(command: list[str], threads: int = 1) -> bytes:
    done = subprocess.run(command, env=environment(threads), capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


class Suite:
    """The Google Benchmark program, with some products."""

    def __init__(self, program: Path, products: list[str]) -> None:
        self.program = str(program)
        self.products = products
        self.instruction_set = ""
        self.contenders: dict[str, list[str]] = {}
        for line in output_of([self.program, "--benchmark_list_tests", *products]).splitlines():
            work, contender, _ = line.decode().rsplit("/", 2)
            self.contenders.setdefault(work, []).append(contender)

    def data(self) -> bytes:
        return output_of([self.program, "--data"])

    def plans(self, threads: int) -> dict[tuple[str, str], str]:
        """By work and contender."""
        lines = output_of([self.program, "--plans", *self.products], threads).decode().splitlines()
        return {(work, name): plan for work, name, plan in (line.split("\t") for line in lines)}

    def time(self, work: str, contenders: list[str], threads: int, seconds: float) -> Samples:
        def literal(text: str) -> str:
            return re.sub(r"([][.*+?^$(){}|\\])", r"\\\1", text)

        pattern = f"^{literal(work)}/({'|'.join(map(literal, contenders))})/"
        flags = [
            "format=json",
            f"min_time={seconds}",
            # The threads of a new process share a core until the scheduler parts them.
            f"min_warmup_time={0.1 if threads > 1 else 0}",
            "enable_random_interleaving=true",
            f"filter={pattern}",
        ]
        command = [self.program, *(f"--benchmark_{flag}" for flag in flags)]
        report = json.loads(output_of(command + [work] * (work in self.products), threads))
        self.instruction_set = report["context"]["instruction_set"]
        return {
            run["name"].rsplit("/", 2)[1]: Sample(
                run["real_time"], run.get("flops"), run.get("error")
            )
            for run in report["benchmarks"]
            if not run.get("error_occurred")
        }


class PythonPeers:
    """python_peers.py, which stays alive because importing PyTorch takes seconds."""

    def __init__(self, device: str, threads: int, data: bytes) -> None:
        command = [sys.executable, str(Path(__file__).with_name("python_peers.py")), device]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, env=environment(threads), stdin=pipe, stdout=pipe, text=True
        )
        self.ask(data.hex())

    def ask(self, line: str) -> dict[str, float]:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        times: dict[str, float] = json.loads(
            self.process.stdout.readline() or sys.exit("PyTorch failed")
        )
        return times

    def time(self, work: str, seconds: float) -> Samples:
        return {peer: Sample(ms) for peer, ms in self.ask(f"{seconds} {work}").items()}

    def close(self) -> None:
        self.process.communicate()
