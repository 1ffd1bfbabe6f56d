"""Starts the suite and the Python peers, and collects their samples."""

import contextlib
import importlib.util
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from report import COPY_FOR, FUNCTIONS, Sample, Samples

PYTHON_PEERS = {"PyTorch": "torch", "ml_dtypes": "ml_dtypes", "safetensors": "safetensors"}
REMEDIES = {
    "oneDNN": "install conda-forge's onednn and set CMAKE_PREFIX_PATH",
    "OpenBLAS": "install conda-forge's openblas and set CMAKE_PREFIX_PATH",
    "PyTorch": "pip install torch, and set PYTHON to that interpreter",
    "ml_dtypes": "pip install ml_dtypes beside PyTorch",
    "safetensors": "pip install safetensors beside PyTorch",
}


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(PYTHON_PEERS.get(peer, peer)) is not None


def environment(threads: int) -> dict[str, str]:
    # Without these, glibc returns PyTorch's large buffers to the system at every step.
    keep_memory = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(2**32))
    # OpenBLAS chooses its best kernels only if nothing overrides it.
    inherited = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    # Threads that wake on one core would wait for each other's time slices.
    binding = {"OMP_PROC_BIND": "spread"} if threads > 1 else {}
    return binding | inherited | keep_memory | {"OMP_NUM_THREADS": str(threads)}


def output_of(command: list[str], threads: int = 1) -> bytes:
    done = subprocess.run(command, env=environment(threads), capture_output=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


class ProgramEnded(SystemExit):
    def __init__(self, timer: "Timer", question: object) -> None:
        super().__init__(f"the timed program failed at {question}")
        self.timer = timer


class Timer:
    """A program that stays alive, and answers each line with one of JSON."""

    def __init__(self, command: list[str], threads: int) -> None:
        pipe = subprocess.PIPE
        self.command = command
        self.process = subprocess.Popen(
            command, env=environment(threads), stdin=pipe, stdout=pipe, text=True
        )

    def ask(self, *fields: object) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):  # then no answer comes either
            print(*fields, sep="\t", file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise ProgramEnded(self, fields[1:])
        answer: dict[str, Any] = json.loads(line)
        return answer

    def close(self) -> None:
        self.process.communicate()


class Contenders(Timer):
    """Those of the suite's own program."""

    def time(self, work: str, contenders: list[str], seconds: float) -> Samples:
        copies = [COPY_FOR + name for name in contenders if work.startswith(FUNCTIONS)]
        turns = random.sample(contenders + copies, len(contenders + copies))
        return {name: Sample(**got) for name in turns if (got := self.ask(seconds, work, name))}


class PythonPeers(Timer):
    def __init__(self, threads: int, data: bytes) -> None:
        script = Path(__file__).with_name("python_peers.py")
        super().__init__([sys.executable, str(script)], threads)
        self.ask(data.hex())

    def time(self, work: str, seconds: float) -> Samples:
        # OpenMP's threads spin for a while after their work, which would slow the other program.
        time.sleep(0.02)
        times = self.ask(seconds, work)
        time.sleep(0.02)
        return {peer: Sample(ms) for peer, ms in times.items()}


class Suite:
    """A program of cases, with these products, or else with its usual ones."""

    def __init__(self, program: Path, products: list[str]) -> None:
        interpreter = [sys.executable, "-B"] if program.suffix == ".py" else []
        self.command = [*interpreter, str(program), *products]
        self.products = products
        self.instruction_set, *lines = output_of([*self.command, "--list"]).decode().splitlines()
        self.contenders: dict[str, list[str]] = {}
        for work, contender in (line.split("\t") for line in lines):
            self.contenders.setdefault(work, []).append(contender)

    def data(self) -> bytes:
        return output_of([*self.command, "--data"])

    def plans(self, threads: int) -> dict[tuple[str, str], str]:
        """By work and contender."""
        lines = output_of([*self.command, "--plans"], threads).decode().splitlines()
        return {(work, name): plan for work, name, plan in (line.split("\t") for line in lines)}

    def start(self, threads: int) -> Contenders:
        return Contenders(self.command, threads)
