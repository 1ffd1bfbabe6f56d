import gzip
import os
import re
import unittest

from running import ExampleTest

TEXT = "".join(f'Línea {i} — {"√" * (i % 3)} of "some" text 🙂\n' for i in range(60))
NAMES_IN_0_1 = {
    "wte": "letters",
    "wpe": "places",
    "ln1": "norm1",
    "qkv": "ask",
    "attproj": "mix",
    "ln2": "norm2",
    "fc": "widen",
    "fcproj": "narrow",
    "lnf": "norm",
}
QUICK = ["--precision", "mixed_bf16", "--steps", "2", "--batch-size", "2"]


class CharlmTest(ExampleTest):
    def data(self, content=None):
        return ["--data", self.folder_of({"text": content or TEXT.encode()}) / "text"]

    def test_the_loss_on_its_own_headers_falls_under_every_preset(self):
        runs = self.assert_every_preset_learns(4.2, "--steps", "30", "--batch-size", "4")
        for run in runs:
            self.assertLess(run["validation_loss"], run["train_loss"])
            self.assertEqual(len(run["sample"]), 301)
        whole, half = (run["saved_bytes_per_sequence"] for run in runs[:2])
        self.assertAlmostEqual(half / whole, 0.5, delta=0.005)

    def test_fp8_saves_memory(self):
        # With no report, which would keep every layer's output.
        bf16, fp8 = self.runs_of("--precision", "mixed_bf16,mixed_fp8", "--steps", "2")
        self.assertLess(fp8["peak_bytes"], bf16["peak_bytes"])
        self.assertGreater(fp8["largest_batch"], bf16["largest_batch"])

    def test_muon_and_blockwise_fp8_learn_and_resume(self):
        flags = [*self.data(), "--batch-size", "2", "--optimizer", "muon"]
        flags += ["--precision", "mixed_fp8", "--fp8-recipe", "blockwise"]
        early, model = self.assert_resumes(*flags)
        self.assertIn(b'"block0.fc.weight@momentum_buffer"', model.read_bytes())
        (later,) = self.runs_of(*flags, "--steps", "30", "--load", model)
        self.assertLess(later["validation_loss"], early["validation_loss"] - 0.3)

    def test_half_weights_train_with_adafactor_and_resume(self):
        flags = [*self.data(), "--precision", "mixed_fp16", "--optimizer", "adafactor"]
        early, model = self.assert_resumes(*flags, "--batch-size", "2")
        (later,) = self.runs_of(*flags, "--batch-size", "2", "--steps", "60", "--load", model)
        self.assertLess(later["validation_loss"], early["validation_loss"] - 0.5)
        other = self.data(TEXT.replace("√", "∞").encode())
        self.assert_refused("other characters", *other, *flags[2:], "--load", model)

    def test_a_checkpoint_with_the_names_of_release_0_1_resumes(self):
        flags = [*self.data(), "--precision", "mixed_fp8", "--batch-size", "2"]
        folder = self.folder_of({})
        self.runs_of(*flags, "--steps", "2", "--save", folder / "now")
        content = (folder / "now").read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        header = content[8:end].decode()
        for now, then in NAMES_IN_0_1.items():
            header = re.sub(rf"(?<!\w){now}(?=[.@])", then, header)
        self.assertIn('"block3.narrow.weight@master"', header)
        (folder / "then").write_bytes(
            len(header).to_bytes(8, "little") + header.encode() + content[end:]
        )
        for name in ("now", "then"):
            self.runs_of(*flags, "--steps", "4", "--load", folder / name, "--save", folder / name)
        self.assertTrue((folder / "then").read_bytes() == (folder / "now").read_bytes())

    def test_half_stalls_on_a_light_loss_unless_it_is_scaled_and_the_report_says_why(self):
        flags = [*self.data(), "--precision", "mixed_fp16", "--loss-weight", str(2**-14)]
        page = self.folder_of({}) / "report.html"
        flags += ["--steps", "30", "--report", page]
        (scaled,) = self.runs_of(*flags)
        (unscaled,) = self.runs_of(*flags, "--no-loss-scale", findings=1)
        self.assertGreater(unscaled["validation_loss"], scaled["validation_loss"] + 0.3)
        self.assertIn("underflows half", page.read_text())

    def test_the_largest_batch_fits_its_budget_and_one_more_does_not(self):
        flags = [*self.data(), "--precision", "pure_bf16", "--steps", "1", "--memory-budget", "70"]
        largest = self.runs_of(*flags)[0]["largest_batch"]
        fits, too_many = (self.runs_of(*flags, "--batch-size", str(largest + n))[0] for n in (0, 1))
        self.assertTrue(fits["peak_bytes"] <= 70e6 < too_many["peak_bytes"], (fits, too_many))

    def test_every_usual_form_of_a_text_gives_the_same_run(self):
        def outcome(content):
            (run,) = self.runs_of(*self.data(content), *QUICK)
            return run["validation_loss"], run["sample"]

        plain = outcome(TEXT.encode())
        self.assertLessEqual(set(plain[1]), set(TEXT))
        for content in (
            gzip.compress(TEXT.encode()),
            TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
            TEXT.replace("\n", "\r").encode(),
            TEXT.encode("utf-16"),
            ("\ufeff" + TEXT).encode("utf-16-be"),
        ):
            self.assertEqual(outcome(content), plain)

    def test_bad_texts_are_named_with_their_fault(self):
        for words, content in (
            ("is not text in UTF-8", TEXT.encode("cp1252", "replace")),
            ("is not text in UTF-8", ("x" * 999).encode("utf-16-le")),
            ("is truncated", gzip.compress(TEXT.encode())[:-9]),
            ("has 649 characters", b"x" * 649),
            ("32768 different", "".join(map(chr, range(0x20000, 0x29000))).encode()),
        ):
            with self.subTest(words):
                self.assert_refused(words, *self.data(content))
        self.assert_refused("cannot be opened", "--data", self.folder_of({}) / "none")
        self.assert_refused("cannot be read", "--data", self.folder_of({}))
        self.runs_of(*self.data(b"x" * 650), *QUICK, "--fp8-infer")

    @unittest.skipUnless(os.environ.get("MPIRUN"), "needs MPI")
    def test_two_ranks_train_as_one_does(self):
        flags = [*self.data(), "--precision", "fp32", "--steps", "3", "--batch-size", "3"]
        (one,) = self.runs_of(*flags)
        (two,) = self.runs_of(*flags, "--ranks", "2", "--threads", "1")
        self.assertAlmostEqual(two["validation_loss"], one["validation_loss"], delta=1e-4)

    def test_on_a_gpu(self):
        flags = [*self.data(TEXT[:700].encode()), *QUICK, "--sample", "2"]
        self.assert_a_gpu_trains_as_the_cpu_does_or_is_missed_in_one_line(*flags)


if __name__ == "__main__":
    unittest.main()
