"""Runs scripts/gpu_check.py over stand-ins for the build tools, the GPU and the programs."""

import argparse
import contextlib
import fnmatch
import io
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts"))
import gpu_check
import gpu_stages


def until(condition):
    return f"until {condition}; do sleep 0.02; done"


class GpuCheck(unittest.TestCase):
    def setUp(self):
        self.build = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.out = self.build / "out"
        for tool in ("cmake", "nvidia-smi", "nvcc", "c++"):
            self.write(tool, f"echo {tool} answers")
        # It builds a program by copying its source.
        self.write("ninja", 'shift 3; for p; do echo "built $p" >>runs; cp $p.source $p; done')
        for header in gpu_stages.LIBRARIES.values():
            (self.build / "include" / header).parent.mkdir(parents=True, exist_ok=True)
            (self.build / "include" / header).touch()
        paths = {"PATH": f"{self.build}:{os.environ['PATH']}", "CMAKE_PREFIX_PATH": str(self.build)}
        self.enterContext(mock.patch.dict(os.environ, paths))
        self.enterContext(mock.patch.object(gpu_stages, "SYSTEM_PREFIXES", []))
        self.enterContext(mock.patch.dict(gpu_stages.STAGES, clear=True))

    def write(self, name, text):
        (self.build / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.build / name).chmod(0o755)

    def job(self, name, text, tool=""):
        self.write(f"{name}.source", f"echo {name} >>runs; {text}")
        return gpu_stages.Job(name, name, [f"./{name}"], tool)

    def stage(self, name, text, seconds=60, **options):
        gpu_stages.STAGES[name] = gpu_stages.Stage([self.job(name, text)], seconds, **options)

    def check(self, *stages, deadline=60):
        flags = {"build": self.build, "out": self.out, "deadline": deadline, "cmake": []}
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = gpu_check.Check(argparse.Namespace(stages=stages, **flags)).perform_all()
        self.summary = printed.getvalue().partition("# lowprec on a GPU")[2]
        return status

    def runs(self):
        return (self.build / "runs").read_text().splitlines()

    def test_it_goes_on_after_a_failure_and_a_hang_and_reports_as_it_goes(self):
        self.stage("smoke", "echo 'a.cpp:1: ERROR: wrong sums'; seq 1000; exit 1")
        self.stage("hangs", "exec sleep 60", seconds=0.2)
        self.stage(
            "last", "cp out/report.md so_far; echo '| 1 |'", prints_table=True, is_timed=True
        )
        self.assertEqual(self.check("smoke", "hangs", "last"), 1)
        self.assertRegex(
            (self.build / "so_far").read_text(),
            r"(?s)smoke: FAILED.*wrong sums.*hangs: FAILED to end.*last: under way",
        )
        self.assertRegex(self.summary, r"(?s)wrong sums.*last: passed.*\| 1 \|")
        self.assertNotIn("999", self.summary)
        self.assertIn("999", (self.out / "smoke.log").read_text())

    def test_it_stops_at_its_deadline_and_the_next_call_starts_afresh(self):
        self.stage("smoke", "echo fine")
        self.stage("slow", "test -e quick || exec sleep 60")
        self.stage("last", "", is_timed=True)
        self.assertEqual(self.check("smoke", "slow", "last", deadline=3), 2)
        self.assertRegex(self.summary, r"(?s)smoke: passed.*slow: stopped.*last: stopped")

        (self.build / "quick").touch()
        (self.build / "runs").unlink()
        self.assertEqual(self.check("slow"), 0)
        self.assertEqual(self.runs(), ["built slow", "slow"])
        self.assertIn("Not asked for: smoke, last.", (self.out / "report.md").read_text())

    def test_jobs_and_stages_run_side_by_side_but_a_timed_stage_runs_alone(self):
        jobs = [self.job(name, until("grep -qx c runs")) for name in "ab"]
        gpu_stages.STAGES["first"] = gpu_stages.Stage(jobs, 60)
        self.stage("c", f"{until('grep -qx a runs && grep -qx b runs')}; echo c ends >>runs")
        self.stage("timed", "sleep 0.2; echo timed ends >>runs", is_timed=True)
        self.stage("last", "")
        self.assertEqual(self.check("first", "c", "timed", "last"), 0)
        self.assertEqual(self.runs()[-4:], ["c ends", "timed", "timed ends", "last"])

    def test_a_program_that_no_longer_builds_fails_only_its_jobs(self):
        gpu_stages.STAGES["tests"] = gpu_stages.Stage([self.job(name, "") for name in "ab"], 60)
        (self.build / "a.source").rename(self.build / "a")
        self.assertEqual(self.check("tests"), 1)
        self.assertEqual(self.runs(), ["built a", "built b", "b"])
        self.assertIn("a: FAILED to build", self.summary)

    def test_what_cannot_run_says_skipped(self):
        jobs = [self.job("a", ""), self.job("b", "", tool="no-such-tool"), self.job("c", "exit 77")]
        gpu_stages.STAGES["tests"] = gpu_stages.Stage(jobs, 60)
        self.assertEqual(self.check("tests"), 0)
        self.assertIn("tests: passed, but skipped 2 of 3", self.summary)
        self.write("nvidia-smi", "exit 9")
        self.assertEqual(self.check("tests"), 0)
        self.assertIn("tests: skipped: there is no GPU", self.summary)

    def test_a_missing_library_is_named_before_cmake_runs(self):
        self.stage("smoke", "")
        self.write("cmake", "touch configured")
        (self.build / "include/doctest/doctest.h").unlink()
        self.assertEqual(self.check("smoke"), 1)
        self.assertRegex(self.summary, r"has doctest\..*gpu-check --fetch.*left behind")
        self.assertFalse((self.build / "configured").exists())


class Stages(unittest.TestCase):
    def test_the_report_and_the_logs_are_at_most_eight_files(self):
        self.assertLessEqual(len(gpu_stages.STAGES) + 2, 8)

    def test_each_file_of_cases_is_in_exactly_one_share_of_its_program(self):
        def matches(job, flag, file):
            given = dict(word.split("=") for word in job.command if "=" in word)
            return any(fnmatch.fnmatch(file, each) for each in given.get(flag, "").split(","))

        tests = gpu_stages.ROOT / "tests"
        for path in tests.glob("*/*_test.c*"):
            file = f"{tests}/cuda/../{path.relative_to(tests)}"
            for program in (gpu_stages.OPS, gpu_stages.TRAINING):
                takers = [
                    job
                    for job in gpu_stages.CASES
                    if job.program == program
                    and matches(job, "--source-file", file)
                    and not matches(job, "--source-file-exclude", file)
                ]
                self.assertEqual(len(takers), 1, file)


if __name__ == "__main__":
    unittest.main()
