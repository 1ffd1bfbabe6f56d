"""Runs an example as a user does. Its command is in the variable EXAMPLE, with | between words."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[2] / "examples" / "mnist" / "sample"
PRESETS = ["fp32", "mixed_fp16", "mixed_bf16", "pure_bf16", "fast_bf16", "mixed_int8", "mixed_fp8"]
COMMAND = os.environ["EXAMPLE"].split("|")


def idx(shape, values):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + values


def first_digits(path, count=20):
    content = gzip.decompress(path.read_bytes())
    if "images" in path.name:
        return idx([count, 28, 28], content[16 : 16 + count * 784])
    return idx([count], content[8 : 8 + count])


FILES = {path.stem: first_digits(path) for path in SAMPLE.glob("*.gz")}


class ExampleTest(unittest.TestCase):
    def folder_of(self, files):
        folder = tempfile.TemporaryDirectory(prefix="digits é ")
        self.addCleanup(folder.cleanup)
        for name, content in files.items():
            Path(folder.name, name).write_bytes(content)
        return Path(folder.name)

    def launch(self, *flags):
        command = [*COMMAND, *flags]
        if "--ranks" in flags and os.environ.get("MPIRUN"):
            command[:0] = [os.environ["MPIRUN"], "-n", "2"]
        return subprocess.run(command, capture_output=True, text=True, check=False, timeout=3000)

    def runs_of(self, *flags, findings=0):
        output = self.folder_of({}) / "runs.json"
        done = self.launch(*flags, "--json", output)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        runs = json.loads(output.read_text())["runs"]
        rows = done.stdout.split("\nA sample")[0].splitlines()[1:]
        self.assertEqual(len(rows), len(runs) + findings, rows)
        for row, run in zip(rows, runs, strict=False):
            self.assertEqual(row.split()[0], run["precision"])
        return runs

    def assert_refused(self, words, *flags):
        done = self.launch(*flags)
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertEqual(len(done.stderr.splitlines()), 1, done.stderr)
        self.assertIn(words, done.stderr)

    def assert_resumes(self, *flags):
        """Returns the unbroken run, and the checkpoint of the one that was broken off."""
        folder = self.folder_of({})
        (unbroken,) = self.runs_of(*flags, "--steps", "7", "--save", folder / "unbroken")
        self.runs_of(*flags, "--steps", "4", "--save", folder / "run")
        self.runs_of(*flags, "--steps", "7", "--load", folder / "run", "--save", folder / "run")
        self.assertTrue((folder / "run").read_bytes() == (folder / "unbroken").read_bytes())
        return unbroken, folder / "run"

    def assert_every_preset_learns(self, most_loss, *flags):
        runs = self.runs_of(*flags, "--report", self.folder_of({}) / "report.html")
        self.assertEqual([run["precision"] for run in runs], PRESETS)
        for run in runs:
            self.assertLess(run["train_loss"], most_loss, run)
            self.assertAlmostEqual(run["train_loss"], runs[0]["train_loss"], delta=0.05)
            self.assertGreater(run["step_ms"], 0)
        return runs

    def assert_a_gpu_trains_as_the_cpu_does_or_is_missed_in_one_line(self, *flags):
        if not os.environ.get("HAS_GPU") and not shutil.which("nvidia-smi"):
            self.assert_refused("gpu", "--device", "gpu")
            return
        if not flags:
            files = {path.stem: first_digits(path, 4) for path in SAMPLE.glob("*.gz")}
            flags = ["--data", self.folder_of(files), "--steps", "2", "--batch-size", "2"]
        on_gpu = self.runs_of(*flags, "--device", "gpu")
        for cpu, gpu in zip(self.runs_of(*flags), on_gpu, strict=True):
            self.assertAlmostEqual(gpu["train_loss"], cpu["train_loss"], delta=0.02)
            self.assertNotEqual(gpu["runs_on"], cpu["runs_on"])
