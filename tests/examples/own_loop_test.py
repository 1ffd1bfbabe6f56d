import re
import unittest
from pathlib import Path

from running import FILES, ExampleTest

ROOT = Path(__file__).resolve().parents[2]


class OwnLoopTest(ExampleTest):
    def test_the_loss_falls_under_every_preset(self):
        for run in self.assert_every_preset_learns(0.5, "--epochs", "3"):
            self.assertGreater(run["test_accuracy"], 0.85)

    def test_it_resumes(self):
        self.assert_resumes("--data", self.folder_of(FILES), "--precision", "pure_bf16")

    def test_the_readmes_first_snippet_is_from_it(self):
        snippet = re.search("```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
        source = "".join((ROOT / "examples/own_loop/perceptron.hpp").read_text().split())
        lines = [line.split("//")[0] for line in snippet.splitlines()]
        self.assertGreater(len(lines), 8)
        for line in lines:
            self.assertIn("".join(line.split()), source)


if __name__ == "__main__":
    unittest.main()
