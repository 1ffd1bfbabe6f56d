import unittest

from running import FILES, ExampleTest


class LibtorchTest(ExampleTest):
    def test_lowprec_reaches_the_loss_of_fp32_in_half_the_bytes(self):
        done = self.launch("--width", "512", "--batch-size", "256", "--steps", "100")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        rows = [[float(word) for word in row.split()[-2:]] for row in done.stdout.splitlines()[1:]]
        (their_bytes, their_loss), _, (our_bytes, our_loss) = rows
        self.assertLess(our_bytes, 0.505 * their_bytes)
        self.assertLess(their_loss, 0.5)
        self.assertAlmostEqual(our_loss, their_loss, delta=0.02)

    def test_missing_data_is_named(self):
        some = {name: content for name, content in FILES.items() if "t10k-labels" not in name}
        self.assert_refused("t10k-labels", "--data", self.folder_of(some), "--width", "8")


if __name__ == "__main__":
    unittest.main()
