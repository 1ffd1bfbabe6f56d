"""Builds and runs the named checks of a GPU, stops in time, and leaves a report."""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpu_stages import LIBRARIES, ROOT, STAGES, Job, what_is_missing

SKIPPED = 77  # the status of a test program without a GPU
STOPPED = "stopped at the deadline"
MAX_JOB_BYTES = 1 << 20
SUMMARY_LINES = 30  # of failures, in all
CORES = len(os.sched_getaffinity(0))


@dataclass
class Result:
    name: str
    outcome: str
    seconds: float = 0
    output: str = ""

    @property
    def has_failed(self) -> bool:
        return self.outcome.startswith("FAILED")

    def __str__(self) -> str:
        return f"{self.name}: {self.outcome} ({self.seconds:.0f} s)"

    def telling_lines(self, count: int) -> list[str]:
        """The first errors of doctest, a compiler or a sanitizer, or else the last lines."""
        lines = [line for line in self.output.splitlines() if line.strip("= ")]
        errors = [
            line
            for line in lines
            if re.search(r"^TEST CASE: +|ERROR:|\berror\b.*:|^  values: |^=+ \S|CMake Error", line)
        ]
        # doctest also names the cases that pass, when it times them.
        errors = [
            line
            for line, after in zip(errors, [*errors[1:], "TEST CASE"], strict=False)
            if not (line.startswith("TEST CASE") and after.startswith("TEST CASE"))
        ]
        return [f"    {line[:240]}" for line in errors[:count] or lines[-count:]]


def outcome_of(results: list[Result]) -> str:
    if any(each.has_failed for each in results):
        return "FAILED"
    if any(each.outcome == STOPPED for each in results):
        return STOPPED
    skipped = [each for each in results if each.outcome.startswith("skipped")]
    if len(skipped) == len(results):
        return skipped[0].outcome
    return f"passed, but skipped {len(skipped)} of {len(results)}" if skipped else "passed"


def answer_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


class Check:
    """One call. It reads nothing that an earlier call left, but for object files."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.start = time.monotonic()
        self.end = self.start + flags.deadline
        self.names = list(dict.fromkeys(flags.stages))
        self.build: Path = flags.build.resolve()
        self.out: Path = (flags.out or self.build / "check").resolve()
        for folder in (self.build, self.out):
            folder.mkdir(parents=True, exist_ok=True)
        self.gpu = answer_of(
            "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
        )
        self.machine = [
            self.gpu or "No GPU",
            answer_of("nvcc", "--version").rpartition("\n")[2],
            answer_of(os.environ.get("CXX", "c++"), "--version").partition("\n")[0],
            f"{CORES} cores",
        ]
        self.lock = threading.Lock()
        self.results: dict[str, list[Result]] = {name: [] for name in ("build", *self.names)}
        self.outcomes = dict.fromkeys(self.results, "not reached")
        for name in self.results:
            (self.out / f"{name}.log").write_text("")

    def report(self, is_short: bool) -> str:
        """The short form names only the jobs that did not pass."""
        failures = sum(each.has_failed for results in self.results.values() for each in results)
        count = max(SUMMARY_LINES // max(failures, 1), 2) if is_short else 60
        lines = ["# lowprec on a GPU", "", "; ".join(filter(None, self.machine))]
        for name, results in self.results.items():
            lines += ["", f"## {name}: {self.outcomes[name]}"]
            for each in results:
                if each.outcome != "passed" or not is_short:
                    lines.append(f"- {each}")
                if name in STAGES and STAGES[name].prints_table and each.output:
                    lines += ["", *each.output.splitlines()[-45:]]
                elif each.has_failed:
                    lines += each.telling_lines(count)
        if not is_short and (slowest := self.slowest_files()):
            lines += ["", f"The slowest files to build: {slowest}."]
        if others := [name for name in STAGES if name not in self.names]:
            lines += ["", f"Not asked for: {', '.join(others)}."]
        return "\n".join(lines) + "\n"

    def slowest_files(self) -> str:
        log = self.build / ".ninja_log"
        text = log.read_text() if log.exists() else ""
        entries = re.findall(r"^(\d+)\t(\d+)\t.*/(\S+)\.o\t", text, re.MULTILINE)
        seconds = {file: (int(end) - int(start)) // 1000 for start, end, file in entries}
        slowest = sorted(seconds, key=lambda file: -seconds[file])[:8]
        return ", ".join(f"{file} {seconds[file]} s" for file in slowest)

    def note(self, name: str, outcome: str) -> None:
        with self.lock:
            print(f"[{time.monotonic() - self.start:3.0f} s] {name}: {outcome}", flush=True)
            self.outcomes[name] = outcome
            (self.out / "report.md").write_text(self.report(is_short=False))

    def record(self, name: str, result: Result, command: list[str]) -> None:
        with self.lock:
            self.results[name].append(result)
            with (self.out / f"{name}.log").open("a") as log:
                print(f"== {result}\n$ {shlex.join(command)}\n{result.output}", file=log)
            (self.out / "report.md").write_text(self.report(is_short=False))

    def await_outcome(self, process: subprocess.Popen[bytes], seconds: float) -> str:
        limit = time.monotonic() + seconds
        # In short waits, because a signal moves the deadline.
        while time.monotonic() < min(limit, self.end):
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.1)
                return {0: "passed", SKIPPED: "skipped"}.get(status, f"FAILED with status {status}")
        return STOPPED if self.end <= limit else "FAILED to end in time"

    def execute(self, name: str, command: list[str], seconds: float = float("inf")) -> Result:
        start = time.monotonic()
        if start >= self.end:
            return Result(name, STOPPED)
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    command, cwd=self.build, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as fault:
                return Result(name, "FAILED to start", 0, str(fault))
            outcome = self.await_outcome(process, seconds)
            # Ninja ends its compilers only if it may end by itself.
            for how in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, how)
                    process.wait(3)
            log.seek(0)
            output = log.read(MAX_JOB_BYTES).decode(errors="replace")
        return Result(name, outcome, time.monotonic() - start, output)

    def configure(self) -> bool:
        command = ["cmake", "-S", str(ROOT), "-B", ".", "-G", "Ninja", *self.flags.cmake]
        command += [
            f"-DCMAKE_CUDA_COMPILER={shutil.which('nvcc')}",
            f"-DLOWPREC_GPU_TEST_PARTS={min(max(CORES // 2, 1), 16)}",
            "-DLOWPREC_EXAMPLES_RECIPES=",
            "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON",
        ]
        # Or CMake would try to download what it does not find. It already requires zlib.
        command += [f"-DCMAKE_REQUIRE_FIND_PACKAGE_{x}=ON" for x in LIBRARIES if x != "ZLIB"]
        if faults := what_is_missing():
            result = Result("what the machine needs", "FAILED", 0, "\n".join(faults))
        else:
            result = self.execute("configuring", command)
        self.record("build", result, [] if faults else command)
        return result.outcome == "passed"

    def make(self, programs: list[str]) -> None:
        # With half as many compilers again as cores, the tests' files all start at once. So a long
        # one never waits behind short ones.
        command = ["ninja", "-k0", "-j", str(CORES + CORES // 2), *programs]
        result = self.execute(", ".join(Path(each).name for each in programs), command)
        self.record("build", result, command)
        self.note("build", self.summed_up("build"))

    def summed_up(self, name: str) -> str:
        seconds = [each.seconds for each in self.results[name]]
        taken = sum(seconds) if name == "build" else max(seconds)
        return f"{outcome_of(self.results[name])} ({taken:.0f} s)"

    def perform_job(self, name: str, job: Job) -> None:
        if time.monotonic() >= self.end:
            result = Result(job.name, STOPPED)
        elif not (self.build / job.program).exists():
            result = Result(job.name, "FAILED to build")
        elif not self.gpu:
            result = Result(job.name, "skipped: there is no GPU")
        elif job.tool and not shutil.which(job.tool):
            result = Result(job.name, f"skipped: there is no {job.tool}")
        else:
            result = self.execute(job.name, job.command, STAGES[name].seconds)
        self.record(name, result, job.command)

    def perform(self, name: str, after: list[Future[None]]) -> None:
        for each in after:
            each.result()
        self.note(name, "under way")
        with ThreadPoolExecutor(len(STAGES[name].jobs)) as pool:
            list(pool.map(lambda job: self.perform_job(name, job), STAGES[name].jobs))
        self.note(name, self.summed_up(name))

    def perform_stages(self) -> None:
        """The first stage runs while the others are built. Only a timed stage runs alone."""
        programs = list(dict.fromkeys(p for name in self.names for p in STAGES[name].programs))
        for each in programs:  # so that a program that fails to build is not there
            (self.build / each).unlink(missing_ok=True)
        first = STAGES[self.names[0]].programs
        self.make(first)
        with ThreadPoolExecutor(len(self.names) + 1) as pool:
            rest = [each for each in programs if each not in first]
            building = [pool.submit(self.make, rest)] if rest else []
            started: list[Future[None]] = []
            timed: list[Future[None]] = []
            for name in self.names:
                stage = STAGES[name]
                is_built = set(stage.programs) <= set(first) and not stage.is_timed
                after = ([] if is_built else building) + (started if stage.is_timed else timed)
                started.append(pool.submit(self.perform, name, after))
                timed += started[-1:] if stage.is_timed else []
            for work in building + started:
                work.result()

    def perform_all(self) -> int:
        self.note("build", "under way")
        if self.configure():
            self.perform_stages()
        else:
            self.note("build", self.summed_up("build"))
        print(f"\n{self.report(is_short=True)}The report and the logs are in {self.out}")
        outcome = outcome_of([each for results in self.results.values() for each in results])
        return {"FAILED": 1, STOPPED: 2}.get(outcome, 0)

    def stop(self, *_: object) -> None:
        self.end = 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    stages = ", ".join(STAGES)
    add("stages", nargs="*", default=["tests"], metavar="STAGE", help=f"of {stages} (tests)")
    add("--out", type=Path, help="a folder for the report and the logs")
    add("--deadline", type=float, default=570, metavar="SECONDS", help="it ends within these (570)")
    add("--build", type=Path, required=True, help=argparse.SUPPRESS)
    add("--cmake", action="append", default=[], help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; the stages are {stages}")
    closing_seconds = 8
    if not flags.deadline > closing_seconds:
        parser.error(f"--deadline must be over {closing_seconds} seconds")
    flags.deadline -= closing_seconds
    try:
        check = Check(flags)
    except OSError as fault:
        parser.error(str(fault))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, check.stop)
    sys.exit(check.perform_all())


if __name__ == "__main__":
    main()
