"""Runs the program in the variable EXAMPLE: healthy runs, and three that are broken on purpose."""

import json
import os
import re
import struct
import subprocess
import tempfile
import unittest
import zlib
from pathlib import Path


def scale_tensor(path, name, factor):
    content = bytearray(path.read_bytes())
    (length,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + length])
    for tensor, code in ((name, "e"), (f"{name}@master", "f")):
        begin, end = header[tensor]["data_offsets"]
        layout = f"<{(end - begin) // struct.calcsize(code)}{code}"
        values = struct.unpack_from(layout, content, 8 + length + begin)
        struct.pack_into(layout, content, 8 + length + begin, *(x * factor for x in values))
        key = f"lowprec.crc32.{tensor}"
        checksum = zlib.crc32(content[8 + length + begin : 8 + length + end])
        stored = content.index(header["__metadata__"][key].encode(), content.index(key.encode()))
        content[stored : stored + 8] = b"%08x" % checksum
    path.write_bytes(content)


class PoliciesTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def findings(self, *flags):
        page = self.folder / "report.html"
        files = ["--report", page, "--json", self.folder / "runs.json"]
        subprocess.run([os.environ["EXAMPLE"], *flags, *files], check=True)
        return re.findall("<li>([^<]+)</li>", page.read_text())

    def test_healthy_policies_learn_with_no_finding(self):
        healthy = "master,split,kahan,stochastic,block8,logmax"
        self.assertEqual(self.findings("--precision", healthy, "--epochs", "1"), [])
        for run in json.loads((self.folder / "runs.json").read_text())["runs"]:
            self.assertGreater(run["test_accuracy"], 0.87, run)

    def test_half_with_no_scaler_and_a_light_loss_underflows(self):
        flags = ["--precision", "unscaled", "--loss-weight", str(2**-14), "--steps", "30"]
        found = self.findings(*flags)
        self.assertTrue(found)
        for each in found:
            self.assertIn("underflows half; scale the loss with dynamic_scaler", each)

    def test_direct_updates_at_a_small_rate_are_lost(self):
        found = self.findings("--precision", "direct", "--lr", "1e-5", "--steps", "30")
        self.assertTrue(any(each.startswith("fc1.weight: ") for each in found))
        for each in found:
            self.assertIn("of updates are lost; use kahan or stochastic_update", each)

    def test_a_layer_that_overflows_is_named(self):
        model = self.folder / "model.safetensors"
        self.findings("--precision", "logmax", "--steps", "20", "--save", model)
        scale_tensor(model, "fc2.weight", 2**18)
        found = self.findings("--precision", "logmax", "--steps", "50", "--load", model)
        self.assertRegex(found[0], "^fc2.output: it overflowed half")


if __name__ == "__main__":
    unittest.main()
