"""Runs the C++ program of examples/finetune, which does all the arithmetic."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowprec_finetune.terminal import Refused

HERE = Path(__file__).resolve().parent
START_RANKS = HERE.parents[1] / "examples/common/start_ranks"  # which only a checkout has

Job = dict[str, Any]  # as the program's job.hpp reads it


class Program:
    def __init__(self, scratch: Path) -> None:
        # A wheel has its own, and scripts/demo names the one that it has built.
        self.path = os.environ.get("LOWPREC_FINETUNE_PROGRAM") or str(HERE / "finetune")
        self.job_file, self.stop_file = scratch / "job.json", scratch / "stop"

    def command_for(self, job: Job) -> list[str]:
        self.job_file.write_text(json.dumps(job | {"stop": self.stop_file}, default=str))
        return [self.path, str(self.job_file)]

    def ask(self, task: str, job: Job) -> Any:
        return json.loads(subprocess.check_output(self.command_for(job | {"task": task})))

    @staticmethod
    def launcher_for(ranks: int) -> list[str]:
        if ranks > 1 and not START_RANKS.exists():
            raise Refused("--ranks needs MPI; in a clone of lowprec, scripts/demo finetune has it")
        return [str(START_RANKS), str(ranks)] if ranks > 1 else []

    def train(self, job: Job) -> Iterator[dict[str, Any]]:
        """Yields what it reports."""
        command = self.launcher_for(job["ranks"]) + self.command_for(job | {"task": "train"})
        # In a process group of its own, so that Ctrl-C reaches only this process.
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
        ) as program:

            def stop(number: int, _: object) -> None:
                if self.stop_file.exists():
                    return program.terminate() if number == signal.SIGINT else None
                self.stop_file.touch()
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving after this step. Another Ctrl-C gives that up.\n")

            for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # nohup
                    signal.signal(each, stop)
            yield from map(json.loads, program.stdout or [])
        if program.returncode != 0:
            raise subprocess.CalledProcessError(program.returncode, command)
