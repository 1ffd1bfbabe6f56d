"""Runs the example `rounding`, which ROUNDING names, as a user would."""

import math
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree


def run(*flags):
    return subprocess.run(
        [os.environ["ROUNDING"], *flags], capture_output=True, text=True, check=False
    )


class Rounding(unittest.TestCase):
    def test_nearest_stalls_and_stochastic_does_not(self):
        with tempfile.TemporaryDirectory() as folder:
            plot = Path(folder, "plot.svg")
            rows = run("--plot", plot).stdout.splitlines()[1:7]
            paths = ElementTree.parse(plot).findall("{*}svg/{*}path")
        self.assertEqual(sum(path.get("class").startswith("line") for path in paths), 6)
        results = [float(row.split()[-2]) for row in rows]
        exact = [sum(1 / n for n in range(1, 100_001)), 1 / (1 + 63 * math.exp(-10))]
        for wanted, (double, nearest, stochastic) in zip(
            exact, [results[:3], results[3:]], strict=True
        ):
            self.assertAlmostEqual(double, wanted, 3)
            self.assertLess(nearest, 0.8 * wanted)
            self.assertAlmostEqual(stochastic, wanted, delta=0.04 * wanted)

    def test_it_replaces_only_its_own_plot(self):
        with tempfile.TemporaryDirectory() as folder:
            plot = Path(folder, "plot.svg")
            self.assertEqual([run("--plot", plot).returncode for _ in range(2)], [0, 0])
            plot.write_text("<svg/>")
            self.assertIn("no earlier output", run("--plot", plot).stderr)
            self.assertEqual(plot.read_text(), "<svg/>")

    def test_a_failure_is_one_line(self):
        for flags, cause in [
            (["--plot", "/no/such/folder.svg"], "cannot be written"),
            (["--x"], "--x"),
        ]:
            done = run(*flags)
            self.assertNotEqual(done.returncode, 0)
            self.assertRegex(done.stderr, rf"\Arounding: .*{cause}.*\n\Z")


if __name__ == "__main__":
    unittest.main()
