import unittest

from running import FILES, SAMPLE, ExampleTest


class ResnetTest(ExampleTest):
    def test_the_loss_falls_under_every_preset(self):
        self.assert_every_preset_learns(
            1.9, "--data", SAMPLE, "--steps", "30", "--batch-size", "32"
        )

    def test_it_finds_debians_clothes(self):
        (run,) = self.runs_of("--precision", "mixed_fp16", "--steps", "60", "--batch-size", "32")
        self.assertGreater(run["test_accuracy"], 0.4)

    def test_it_resumes_with_its_running_statistics(self):
        flags = ["--data", self.folder_of(FILES), "--precision", "mixed_fp16", "--batch-size", "4"]
        unbroken, model = self.assert_resumes(*flags, "--epochs", "2")
        (tested,) = self.runs_of(*flags, "--epochs", "0", "--load", model)
        self.assertEqual(tested["test_accuracy"], unbroken["test_accuracy"])

    def test_on_a_gpu(self):
        self.assert_a_gpu_trains_as_the_cpu_does_or_is_missed_in_one_line()


if __name__ == "__main__":
    unittest.main()
