import unittest

from running import FILES, ExampleTest


class AnalogTest(ExampleTest):
    def test_the_loss_falls_under_every_preset(self):
        for run in self.assert_every_preset_learns(2, "--steps", "30"):
            self.assertGreater(run["test_accuracy"], 0.6)

    def test_it_resumes_with_its_noise_and_its_pulses(self):
        flags = ["--data", self.folder_of(FILES), "--precision", "mixed_fp16", "--batch-size", "8"]
        self.assert_resumes(*flags)
        self.assert_refused("--fp8-infer is not for", *flags, "--fp8-infer")

    def test_on_a_gpu(self):
        self.assert_a_gpu_trains_as_the_cpu_does_or_is_missed_in_one_line()


if __name__ == "__main__":
    unittest.main()
