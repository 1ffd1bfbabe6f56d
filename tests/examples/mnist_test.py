import gzip
import os
import pty
import subprocess
import unittest

from running import COMMAND, FILES, ExampleTest, idx

IMAGES = "train-images-idx3-ubyte"
LABELS = "train-labels-idx1-ubyte"
QUICK = ["--precision", "mixed_bf16", "--steps", "3", "--batch-size", "8"]


class MnistTest(ExampleTest):
    def outcome(self, files, *flags):
        (run,) = self.runs_of("--data", self.folder_of(files), *QUICK, *flags)
        return run["train_loss"], run["test_accuracy"]

    def test_every_preset_learns_the_sample_with_no_finding(self):
        for run in self.assert_every_preset_learns(1.2, "--epochs", "1"):
            self.assertTrue(0.85 < run["test_accuracy"] <= 1, run)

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
        unbroken, model = self.assert_resumes(*flags)
        (tested,) = self.runs_of(*flags, "--epochs", "0", "--load", model)
        for figure in ("train_loss", "test_accuracy"):
            self.assertEqual(tested[figure], unbroken[figure])
        for recipe in ("current", "nvfp4"):
            (other,) = self.runs_of(*flags, "--steps", "7", "--fp8-recipe", recipe)
            self.assertNotEqual(other["train_loss"], unbroken["train_loss"])
        self.assert_refused("not a safetensors file", *flags, "--load", folder / IMAGES)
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

    def test_on_a_gpu(self):
        self.assert_a_gpu_trains_as_the_cpu_does_or_is_missed_in_one_line()

    def test_a_failed_run_keeps_the_old_json(self):
        old = self.folder_of({}) / "runs.json"
        self.launch("--data", self.folder_of(FILES), *QUICK, "--json", old)
        before = old.read_text()
        self.assert_refused("is missing", "--data", old.parent, "--json", old)
        self.assertEqual(old.read_text(), before)

    def test_an_output_replaces_only_an_earlier_one_of_its_flag(self):
        folder = self.folder_of(FILES)
        flags = ["--data", folder, *QUICK]
        outputs = ["--save", folder / "run", "--json", folder / "runs", "--report", folder / "page"]
        for _ in range(2):
            self.assertEqual(self.launch(*flags, *outputs).returncode, 0)
        (folder / "soft").symlink_to("run")
        os.link(folder / "run", folder / "hard")
        before = {each: each.read_bytes() for each in folder.iterdir()}
        for name in ("run", "soft", "hard"):
            loading = [*flags, "--load", folder / "run"]
            self.assert_refused("would overwrite --load", *loading, "--json", folder / name)
        new = folder / "new"
        self.assert_refused("cannot be written", *flags, "--save", new / ".." / "run")
        self.assert_refused("would overwrite --report", *flags, "--json", new, "--report", new)
        for flag in ("--save", "--json", "--report"):
            self.assert_refused("no earlier output", *flags, flag, folder / IMAGES)
        self.assertTrue({each: each.read_bytes() for each in folder.iterdir()} == before)
        done = self.launch(*flags, "--load", folder / "run", "--seed", "1")
        self.assertIn("keeps its own --seed 0", done.stderr)
        self.assertIn('"runs"', self.launch(*flags, "--json", "/dev/stdout", "--save", new).stdout)

    @unittest.skipUnless(os.path.exists("/dev/full"), "needs /dev/full")
    def test_a_closed_pipe_or_a_full_disk_costs_no_other_output(self):
        folder = self.folder_of(FILES)
        reader, writer = os.pipe()
        os.close(reader)
        flags = ["--data", folder, *QUICK, "--json", "/dev/full", "--report", folder / "page"]
        done = subprocess.run([*COMMAND, *flags], stdout=writer, stderr=writer, check=False)
        os.close(writer)
        self.assertEqual(done.returncode, 1)
        self.assertIn("lowprec report", (folder / "page").read_text())

    def test_a_terminal_sees_progress(self):
        screen, terminal = pty.openpty()
        command = [*COMMAND, "--data", self.folder_of(FILES), *QUICK]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as shown:
            self.assertIn(b"mixed_bf16 [#", shown.read(4096))


if __name__ == "__main__":
    unittest.main()
