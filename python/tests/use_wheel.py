"""Uses an installed wheel as its user would. `scripts/test --full wheel` runs this."""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

import lowprec

package = Path(lowprec.__file__).parent
assert package.is_relative_to(sys.prefix)
assert importlib.util.find_spec("torch") is None
assert lowprec.__version__ == importlib.metadata.version("lowprec")

modules = [each.with_name(each.name.partition(".")[0]) for each in package.rglob("*.so")]
assert {each.name for each in modules} == {"_arrays", "_kernels", "_optimizers"}
assert all(each.with_suffix(".pyi").exists() for each in modules)
assert (package / "py.typed").exists()

x = np.random.default_rng(0).standard_normal((300, 256), np.float32)
assert lowprec.cast(x, "float8_e4m3fn").tobytes() == x.astype("float8_e4m3fn").tobytes()
weights = lowprec.quantize(x, "nvfp4").T
np.testing.assert_allclose(lowprec.matmul(x, weights), x @ np.asarray(weights), atol=1e-3)

# NEON's kernels are the portable ones.
assert not os.environ.get("LOWPREC_ISA") or lowprec.instruction_set() in ("portable", "neon")
print(f"The wheel works with {lowprec.instruction_set()}.")
