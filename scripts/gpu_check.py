"""Builds and runs the checks of a GPU in steps, and stops in time. The same command goes on."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SKIPPED = 77  # the status of a test program without a GPU
MAX_LOG_BYTES = 8 << 20
SMOKE, OPS, TRAINING = (f"tests/cuda/gpu_{each}_tests" for each in ("smoke", "op", "training"))
OWN_LOOP, MNIST, BENCH = "examples/own_cuda_loop", "examples/mnist", "bench/gpu/gpu_bench"
USUAL_CASES = "--test-suite-exclude=long,hardware"

Command = list[str]


@dataclass
class Stage:
    programs: list[str]  # within the build folder, where the commands run
    commands: list[Command]
    seconds: int  # so that one that hangs leaves time for the others


def sanitized(tool: str, program: str, *cases: str) -> Command:
    flags = ["--error-exitcode=1", "--report-api-errors=no", "--print-limit=20"]
    flags += ["--kernel-name", "kns=lowprec"]  # not cuBLASLt's and CUB's
    return ["compute-sanitizer", *flags, f"--tool={tool}", program, USUAL_CASES, *cases]


def script(name: str, *arguments: str) -> Command:
    return [sys.executable, "-B", str(ROOT / name), *arguments]


# The most telling come first.
STAGES = {
    "smoke": Stage([SMOKE], [[SMOKE, "--duration"]], 60),
    "tests": Stage(
        [OPS, TRAINING, OWN_LOOP],
        [
            [OWN_LOOP],
            [OPS, USUAL_CASES],
            [TRAINING, USUAL_CASES],
            script("scripts/check_disassembly.py", OPS),
        ],
        300,
    ),
    "bench": Stage([BENCH], [script("bench/compare_gpu.py", BENCH, "--rounds=3")], 180),
    "mnist": Stage([MNIST], [script("scripts/check_gpu_mnist.py", MNIST)], 180),
    # Only products and reductions share memory between threads.
    "sanitizer": Stage(
        [SMOKE, OPS, TRAINING],
        [
            *(sanitized(tool, SMOKE) for tool in ("memcheck", "racecheck", "synccheck")),
            sanitized("memcheck", OPS),
            sanitized("memcheck", TRAINING),
            sanitized("racecheck", OPS, "--source-file=*/product_test.cpp"),
        ],
        300,
    ),
    "exhaustive": Stage([OPS], [[OPS, "--test-suite=hardware", "--duration"]], 240),
}


def answer_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


class Check:
    """Its logs and outcomes stay in the build folder, from one command to the next."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.end = time.monotonic() + flags.deadline
        self.build: Path = flags.build.resolve()
        self.kept = self.build / "check"
        self.out: Path = (flags.out or self.kept).resolve()
        for folder in (self.kept, self.out):
            folder.mkdir(parents=True, exist_ok=True)
        self.state = self.build / "outcomes.json"
        self.outcomes = json.loads(self.state.read_text()) if self.state.exists() else {}
        self.gpu = answer_of(
            "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
        )
        self.nvcc = answer_of("nvcc", "--version").rpartition("\n")[2]
        self.copy_logs(self.kept, self.out)
        self.write_report()

    @staticmethod
    def copy_logs(source: Path, target: Path) -> None:
        for log in source.glob("*.log") if source != target else []:
            if log.stem in (*STAGES, "build"):
                shutil.copyfile(log, target / log.name)

    def write_report(self) -> None:
        lines = ["# lowprec on a GPU", "", f"- {self.gpu or 'No GPU'}", f"- {self.nvcc}"]
        for name in ("build", *STAGES):
            lines += ["", f"## {name}: {self.outcomes.get(name, {}).get('text', 'not run')}"]
            if name in self.outcomes and (log := self.out / f"{name}.log").exists():
                tail = log.read_text(errors="replace").splitlines()[-60:]
                lines += ["", *(f"    {line[:300]}" for line in tail)]
        (self.out / "report.md").write_text("\n".join(lines) + "\n")

    def note(self, name: str, text: str) -> None:
        print(f"== {name}: {text}", flush=True)
        self.outcomes[name] = {"text": text, "time": time.time()}
        self.state.write_text(json.dumps(self.outcomes))
        log = self.out / f"{name}.log"
        if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
            os.truncate(log, MAX_LOG_BYTES)
        self.copy_logs(self.out, self.kept)
        self.write_report()

    def run(self, name: str, command: Command, end: float) -> int | None:
        """Returns its status, or None if the time ran out."""
        with (self.out / f"{name}.log").open("a") as log:
            print("$", *command, file=log, flush=True)
            try:
                process = subprocess.Popen(
                    command, cwd=self.build, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as fault:
                print(fault, file=log)
                return 1
            try:
                return process.wait(max(end - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                return None
            finally:
                # Ninja keeps what it has finished only if it may end by itself.
                for how in (signal.SIGINT, signal.SIGKILL):
                    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.killpg(process.pid, how)
                        process.wait(3)

    def make(self, names: list[str]) -> bool:
        """Returns whether there was time, even if a program failed to build."""
        programs = sorted({each for name in names for each in STAGES[name].programs})
        configure = ["cmake", "-S", str(ROOT), "-B", ".", "-G", "Ninja", *self.flags.cmake]
        configure += ["-DLOWPREC_GPU_TEST_PARTS=8", "-DLOWPREC_EXAMPLES_RECIPES="]
        start = time.monotonic()
        self.note("build", f"under way for {', '.join(names)}")
        status = self.run("build", configure, self.end)
        if status == 0:
            jobs = str(len(os.sched_getaffinity(0)))
            status = self.run("build", ["ninja", "-k0", "-j", jobs, *programs], self.end)
        outcome = {0: "done", None: "stopped at the deadline"}.get(status, "FAILED")
        self.note("build", f"{outcome} ({time.monotonic() - start:.0f} s)")
        return status is not None

    def is_built(self, name: str) -> bool:
        programs = STAGES[name].programs
        planned = answer_of("ninja", "-C", str(self.build), "-n", *programs)
        return (
            bool(planned)
            and "Linking" not in planned
            and all((self.build / each).exists() for each in programs)
        )

    def has_outcome(self, name: str) -> bool:
        """Of the programs as they are now."""
        known = self.outcomes.get(name)
        built = max((self.build / each).stat().st_mtime for each in STAGES[name].programs)
        return bool(
            known and known["text"].startswith(("passed", "FAILED")) and known["time"] > built
        )

    def perform(self, name: str) -> None:
        if not self.is_built(name):
            return self.note(name, "not built; see build.log")
        if self.has_outcome(name) and not self.flags.stages:
            return print(f"== {name}: {self.outcomes[name]['text']}, earlier")
        if not self.gpu:
            return self.note(name, "skipped: there is no GPU")
        start = time.monotonic()
        end = min(start + STAGES[name].seconds, self.end)
        (self.out / f"{name}.log").unlink(missing_ok=True)
        self.note(name, "under way")
        statuses: list[int | None] = []
        for command in STAGES[name].commands:
            if None not in statuses:
                statuses.append(self.run(name, command, end))
        if set(statuses) - {0, SKIPPED, None}:
            outcome = "FAILED"
        elif None in statuses:
            outcome = "stopped at the deadline" if end == self.end else "FAILED to end in time"
        else:
            outcome = "skipped" if SKIPPED in statuses else "passed"
        return self.note(name, f"{outcome} ({time.monotonic() - start:.0f} s)")

    def perform_all(self) -> int:
        names = [name for name in STAGES if name in (self.flags.stages or STAGES)]
        # The smoke test reports before the long build begins.
        groups = [names[:1], names[1:]] if names[0] == "smoke" else [names]
        left = list(names)
        for group in filter(None, groups):
            if not self.make(group):
                break
            for name in group:
                if time.monotonic() < self.end:
                    self.perform(name)
                    if not self.outcomes[name]["text"].startswith("stopped"):
                        left.remove(name)
        print(f"The report is {self.out / 'report.md'}")
        if left:
            print(f"Run it again for: {' '.join(left)}")
        texts = [self.outcomes[name]["text"] for name in names if name not in left]
        if any(text.startswith(("FAILED", "not built")) for text in texts):
            return 1
        return 2 if left else 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: those left)")
    add("--out", type=Path, help="a folder for the report and the logs")
    add("--deadline", type=float, default=1e6, metavar="SECONDS", help="it ends within these")
    add("--build", type=Path, required=True, help=argparse.SUPPRESS)
    add("--cmake", action="append", default=[], help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; the stages are {', '.join(STAGES)}")
    closing_seconds = 8
    if not flags.deadline > closing_seconds:
        parser.error(f"--deadline must be over {closing_seconds} seconds")
    flags.deadline -= closing_seconds
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(Check(flags).perform_all())


if __name__ == "__main__":
    main()
