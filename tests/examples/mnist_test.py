"""Runs the MNIST example as a user does. The program's path is in the variable MNIST."""

import gzip
import json
import os
import pty
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

SAMPLE = Path(__file__).resolve().parents[2] / "examples" / "mnist" / "sample"
IMAGES = "train-images-idx3-ubyte"
LABELS = "train-labels-idx1-ubyte"
PRESETS = ["fp32", "mixed_fp16", "mixed_bf16", "pure_bf16", "mixed_fp8"]
QUICK = ["--precision", "mixed_bf16", "--steps", "3", "--batch-size", "8"]


def idx(shape, values):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + values


def first_digits(path, count=20):
    content = gzip.decompress(path.read_bytes())
    if "images" in path.name:
        return idx([count, 28, 28], content[16 : 16 + count * 784])
    return idx([count], content[8 : 8 + count])


FILES = {path.stem: first_digits(path) for path in SAMPLE.glob("*.gz")}


class MnistTest(unittest.TestCase):
    def folder_of(self, files):
        folder = tempfile.TemporaryDirectory(prefix="digits é ")
        self.addCleanup(folder.cleanup)
        for name, content in files.items():
            Path(folder.name, name).write_bytes(content)
        return Path(folder.name)

    def launch(self, *flags):
        command = [os.environ["MNIST"], *flags]
        if "--ranks" in flags and os.environ.get("MPIRUN"):
            command[:0] = [os.environ["MPIRUN"], "--quiet", "-n", "2"]
        return subprocess.run(command, capture_output=True, text=True, check=False, timeout=3000)

    def runs_of(self, *flags):
        output = self.folder_of({}) / "runs.json"
        done = self.launch(*flags, "--json", output)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        runs = json.loads(output.read_text())["runs"]
        rows = done.stdout.splitlines()[1:]
        self.assertEqual([row.split()[0] for row in rows], [run["precision"] for run in runs])
        return runs

    def outcome(self, files, *flags):
        (run,) = self.runs_of("--data", self.folder_of(files), *QUICK, *flags)
        return run["train_loss"], run["test_accuracy"]

    def assert_refused(self, words, *flags):
        done = self.launch(*flags)
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertEqual(len(done.stderr.splitlines()), 1, done.stderr)
        self.assertIn(words, done.stderr)

    def test_every_preset_learns_the_sample_with_no_finding(self):
        report = self.folder_of({}) / "report.html"
        runs = self.runs_of("--epochs", "1", "--report", report)
        self.assertEqual(report.read_text().count("No finding."), len(PRESETS))
        self.assertEqual([run["precision"] for run in runs], PRESETS)
        for run in runs:
            self.assertTrue(0.85 < run["test_accuracy"] <= 1, run)
            self.assertAlmostEqual(run["train_loss"], runs[0]["train_loss"], delta=0.05)
            self.assertGreater(run["step_ms"], 0)

    def test_flags_change_what_they_name(self):
        plain = self.outcome(FILES)
        self.assertEqual(self.outcome(FILES, "--threads", "1"), plain)
        self.assertEqual(self.outcome(FILES, "--threads", "3", "--epochs", "1"), plain)
        self.assertNotEqual(self.outcome(FILES, "--seed", "1"), plain)
        self.assertNotEqual(self.outcome(FILES, "--lr", "0.01"), plain)

    @unittest.skipUnless(os.environ.get("MPIRUN"), "needs MPI")
    def test_two_ranks_train_as_one_does(self):
        flags = ["--data", self.folder_of(FILES), "--precision", "fp32", "--threads", "1"]
        # Odd batches have unequal parts, whose dropout differs from the whole's. With a batch of
        # 19, one rank has no part of the last.
        for size, tolerance in (("8", 1e-4), ("19", 0.2)):
            (one,) = self.runs_of(*flags, "--batch-size", size)
            (two,) = self.runs_of(*flags, "--batch-size", size, "--ranks", "2")
            self.assertAlmostEqual(two["train_loss"], one["train_loss"], delta=tolerance)
            self.assertIn("2 x ", two["runs_on"])
        for words, wrong in (("mpirun -n 3", ["3"]), ("cannot be written", ["2", "--json", "/"])):
            done = self.launch(*flags, "--ranks", *wrong)
            self.assertNotEqual(done.returncode, 0)
            self.assertIn(words, done.stderr)

    def test_a_run_that_is_saved_and_loaded_ends_as_an_unbroken_one(self):
        folder = self.folder_of(FILES)
        flags = ["--data", folder, "--precision", "mixed_fp8", "--batch-size", "8"]
        (unbroken,) = self.runs_of(*flags, "--steps", "7", "--save", folder / "unbroken")
        self.runs_of(*flags, "--steps", "4", "--save", folder / "run")
        self.runs_of(*flags, "--steps", "7", "--load", folder / "run", "--save", folder / "run")
        self.assertEqual((folder / "run").read_bytes(), (folder / "unbroken").read_bytes())
        (tested,) = self.runs_of(*flags, "--epochs", "0", "--load", folder / "run")
        for figure in ("train_loss", "test_accuracy"):
            self.assertEqual(tested[figure], unbroken[figure])
        for recipe in ("current", "mx"):
            (other,) = self.runs_of(*flags, "--steps", "7", "--fp8-recipe", recipe)
            self.assertNotEqual(other["train_loss"], unbroken["train_loss"])
        self.assert_refused("no safetensors file", *flags, "--load", folder / IMAGES)
        self.assert_refused("cannot be written", *flags, "--save", folder / "no" / "run")

    def test_a_model_that_is_calibrated_to_fp8_keeps_its_accuracy(self):
        model = self.folder_of({}) / "model"
        flags = ["--precision", "mixed_bf16"]
        (trained,) = self.runs_of(*flags, "--steps", "40", "--save", model)
        (frozen,) = self.runs_of(*flags, "--epochs", "0", "--load", model, "--fp8-infer")
        self.assertEqual(frozen["tested_in"], "frozen fp8")
        self.assertGreater(trained["test_accuracy"], 0.8)
        self.assertAlmostEqual(frozen["test_accuracy"], trained["test_accuracy"], delta=0.015)

    def test_every_usual_form_of_the_files_gives_the_same_run(self):
        zipped = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}
        forms = [
            zipped,
            zipped | FILES,
            {name.replace("-idx", ".idx"): content for name, content in FILES.items()},
            {name.replace("-idx", ".idx"): content for name, content in zipped.items()},
            {f"{name}.gz": content for name, content in FILES.items()},
            {name.removesuffix(".gz"): content for name, content in zipped.items()},
        ]
        plain = self.outcome(FILES)
        for files in forms:
            self.assertEqual(self.outcome(files), plain, list(files))

    def test_bad_files_are_named_with_their_fault(self):
        zipped = gzip.compress(FILES[IMAGES])
        faults = [
            (f"{IMAGES} is truncated", {IMAGES: FILES[IMAGES][:-1]}),
            (f"{IMAGES} is truncated", {IMAGES: b""}),
            (f"{IMAGES} is truncated", {IMAGES: zipped[:-3]}),
            (f"{IMAGES} is truncated", {IMAGES: idx([2_000_000, 28, 28], b"")}),
            ("damaged gzip", {IMAGES: zipped[:-8] + bytes(4) + zipped[-4:]}),
            ("longer than its header", {LABELS: FILES[LABELS] + b"\0"}),
            ("not an IDX file of images", {IMAGES: FILES[LABELS]}),
            ("limit of 2 GiB", {IMAGES: idx([2**32 - 1] * 3, b"")}),
            ("19 labels for 20 images", {LABELS: idx([19], bytes(19))}),
            ("the label 10", {LABELS: idx([20], bytes([10] * 20))}),
            ("2 x 3, not 28 x 28", {IMAGES: idx([20, 2, 3], bytes(120))}),
            ("no images", {IMAGES: idx([0, 28, 28], b""), LABELS: idx([0], b"")}),
            ("differs from another", {f"{LABELS}.gz": gzip.compress(idx([20], bytes(20)))}),
        ]
        for words, changed in faults:
            with self.subTest(words):
                self.assert_refused(words, "--data", self.folder_of(FILES | changed))
        self.assert_refused(f"{IMAGES}[.gz] is missing", "--data", self.folder_of({}))

    def test_bad_flags_are_named(self):
        for flags in (
            ["--precision", "fp7"],
            ["--epochs", "-1"],
            ["--fp8-recipe", "late"],
            ["--save", "one-file-for-five-runs"],
            ["--steps", "many"],
            ["--batch-size", "-1"],
            ["--lr", "nan"],
            ["--lr", "-1"],
            ["--loss-weight", "inf"],
            ["--seed", "-1"],
            ["--threads", "0"],
            ["--epoch"],
            ["--data"],
        ):
            with self.subTest(flags):
                self.assert_refused(flags[0], *flags)
        self.assert_refused("cannot be written", "--json", self.folder_of({}) / "no" / "runs.json")
        self.assert_refused("cannot be written", "--report", self.folder_of({}))

    def test_a_gpu_trains_as_the_cpu_does_or_is_missed_in_one_line(self):
        if not os.environ.get("HAS_GPU") and not shutil.which("nvidia-smi"):
            self.assert_refused("gpu", "--device", "gpu")
            return
        flags = ["--steps", "2", "--batch-size", "2"]
        files = {path.stem: first_digits(path, 4) for path in SAMPLE.glob("*.gz")}
        on_cpu = self.runs_of("--data", self.folder_of(files), *flags)
        on_gpu = self.runs_of("--data", self.folder_of(files), *flags, "--device", "gpu")
        for cpu, gpu in zip(on_cpu, on_gpu, strict=True):
            self.assertAlmostEqual(gpu["train_loss"], cpu["train_loss"], delta=0.02)
            self.assertNotEqual(gpu["runs_on"], cpu["runs_on"])

    def test_a_failed_run_keeps_the_old_json(self):
        old = self.folder_of({"runs.json": b"old"}) / "runs.json"
        self.assert_refused("is missing", "--data", old.parent, "--json", old)
        self.assertEqual(old.read_text(), "old")

    def test_a_terminal_sees_progress(self):
        screen, terminal = pty.openpty()
        command = [os.environ["MNIST"], "--data", self.folder_of(FILES), *QUICK]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as shown:
            self.assertIn(b"mixed_bf16 [#", shown.read(4096))


if __name__ == "__main__":
    unittest.main()
