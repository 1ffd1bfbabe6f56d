"""Trades files with Python's safetensors. The variable RESAVE names the program resave.cpp."""

import os
import subprocess
import tempfile
import unittest
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file


class SafetensorsTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.theirs = Path(folder.name, "theirs.safetensors")
        self.ours = Path(folder.name, "ours.safetensors")

    def test_every_floating_type_and_odd_shape_comes_back_under_its_name(self):
        draw = np.random.default_rng(1).standard_normal
        narrow = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
        tensors = {
            f'h.{i}.é"': draw((3, 5)).astype(kind)
            for i, kind in enumerate([np.float64, np.float32, np.float16, *narrow])
        }
        tensors |= {"scalar": np.array(2.5, np.float32), "empty": np.zeros((0, 4), np.float16)}
        save_file(tensors | {"ids": np.arange(3)}, self.theirs, metadata={"format": "pt"})
        subprocess.run([os.environ["RESAVE"], self.theirs, self.ours], check=True)
        loaded = load_file(self.ours)
        self.assertEqual(loaded.keys(), tensors.keys())
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(loaded[name], tensor.astype(np.float32), strict=True)

    def test_the_metadata_has_zlibs_checksums_and_the_format_that_transformers_wants(self):
        draw = np.random.default_rng(2).standard_normal
        tensors = {str(size): draw(size, np.float32) for size in (0, 1, 4, 7, 300_001)}
        save_file(tensors, self.theirs)
        subprocess.run([os.environ["RESAVE"], self.theirs, self.ours], check=True)
        sums = {
            f"lowprec.crc32.{name}": f"{zlib.crc32(each):08x}" for name, each in tensors.items()
        }
        with safe_open(self.ours, "np") as file:
            self.assertEqual(file.metadata(), sums | {"format": "pt", "lowprec.version": "1"})

    def test_a_training_checkpoint_opens(self):
        with safe_open(Path(__file__).parent / "formats" / "version1.safetensors", "np") as file:
            self.assertEqual(file.metadata()["lowprec.version"], "1")
            self.assertEqual(file.get_tensor("@steps"), 20)
            master = file.get_tensor("conv.weight@master")
            self.assertEqual(master.shape, (12, 3, 3, 1))
            np.testing.assert_array_equal(
                file.get_tensor("conv.weight"), master.astype(ml_dtypes.bfloat16), strict=True
            )

    def test_a_large_model_needs_no_second_copy(self):
        size = int(os.environ.get("MODEL_BYTES", "100_000_000"))
        save_file({"w": np.ones(size // 4, np.float16)}, self.theirs)
        # With room for the model in floats and 16 MB, and no more.
        limit = f"--data={size + 16_000_000}"
        subprocess.run(["prlimit", limit, os.environ["RESAVE"], self.theirs, self.ours], check=True)
        self.assertGreater(self.ours.stat().st_size, size)


if __name__ == "__main__":
    unittest.main()
