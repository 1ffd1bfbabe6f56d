"""Runs scripts/gpu_check.py over stand-ins for the build tools, the GPU and the programs."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts"))
import gpu_check


class GpuCheck(unittest.TestCase):
    def setUp(self):
        self.build = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.out = self.build / "out"
        for tool in ("cmake", "ninja", "nvidia-smi", "nvcc"):
            self.write(tool, f"echo {tool} answers")
        self.enterContext(mock.patch.dict(os.environ, PATH=f"{self.build}:{os.environ['PATH']}"))
        self.enterContext(mock.patch.dict(gpu_check.STAGES, clear=True))

    def write(self, name, text):
        (self.build / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.build / name).chmod(0o755)

    def stage(self, name, text, seconds=60):
        self.write(name, f"echo {name} >>runs; {text}")
        gpu_check.STAGES[name] = gpu_check.Stage([name], [[f"./{name}"]], seconds)

    def check(self, *stages, deadline=60):
        flags = {"build": self.build, "out": self.out, "deadline": deadline, "cmake": []}
        with contextlib.redirect_stdout(io.StringIO()):
            return gpu_check.Check(argparse.Namespace(stages=stages, **flags)).perform_all()

    def runs(self):
        return (self.build / "runs").read_text().split()

    def test_it_goes_on_after_a_failure_and_a_hang_and_reports_as_it_goes(self):
        self.stage("smoke", "echo wrong sums; exit 1")
        self.stage("hangs", "exec sleep 60", seconds=0.2)
        self.stage("last", "cp out/report.md so_far")
        self.assertEqual(self.check(), 1)
        self.assertRegex(
            (self.build / "so_far").read_text(),
            r"(?s)smoke: FAILED.*wrong sums.*hangs: FAILED to end.*last: under way",
        )
        self.assertIn("last: passed", (self.out / "report.md").read_text())

    def test_it_stops_at_its_deadline_and_the_same_command_does_the_rest(self):
        self.stage("smoke", "echo fine")
        self.stage("slow", "test -e quick || exec sleep 60")
        self.stage("last", "")
        self.assertEqual(self.check(deadline=2), 2)

        (self.build / "quick").touch()
        self.out = self.build / "other"
        self.assertEqual(self.check(), 0)
        self.assertEqual(self.runs(), ["smoke", "slow", "slow", "last"])
        self.assertIn("fine", (self.out / "smoke.log").read_text())
        self.check("smoke")
        self.assertEqual(self.runs()[4:], ["smoke"])

    def test_a_program_that_does_not_build_stops_only_its_stage(self):
        self.stage("smoke", "")
        self.stage("last", "")
        (self.build / "smoke").unlink()
        self.assertEqual(self.check(), 1)
        self.assertEqual(self.runs(), ["last"])

    def test_without_a_gpu_it_says_skipped(self):
        self.stage("smoke", "")
        self.write("nvidia-smi", "exit 9")
        self.assertEqual(self.check(), 0)
        self.assertIn("smoke: skipped", (self.out / "report.md").read_text())


class Stages(unittest.TestCase):
    def test_the_report_and_the_logs_are_at_most_eight_files(self):
        self.assertLessEqual(len(gpu_check.STAGES) + 2, 8)


if __name__ == "__main__":
    unittest.main()
