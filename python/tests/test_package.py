"""The package as a whole: its imports, its version, its threads and its manual."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lowprec

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs/python.md", *sorted(ROOT.glob("docs/pytorch*.md"))]


def run(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.fixture
def restores_threads():
    before = lowprec.get_num_threads()
    yield
    lowprec.set_num_threads(before)


def test_importing_it_does_not_import_pytorch():
    run("import sys, lowprec; assert 'torch' not in sys.modules")


def test_the_version_is_that_of_the_headers():
    header = (ROOT / "include/lowprec/core/version.hpp").read_text()
    assert lowprec.__version__.split(".") == re.findall(
        r"#define LOWPREC_VERSION_\w+ (\d+)", header
    )


@pytest.mark.usefixtures("restores_threads")
def test_threads_change_no_result():
    x = np.random.default_rng(0).standard_normal((300, 512))

    def compute(threads):
        lowprec.set_num_threads(threads)
        rounded = lowprec.cast(x, "bfloat16", rounding="stochastic", seed=0)
        blocks = lowprec.quantize(rounded, "nvfp4", rounding="stochastic", seed=0)
        return lowprec.matmul(rounded, blocks.T).tobytes()

    expected = compute(1)
    assert compute(3) == expected
    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(compute, [2, 3, 5] * 4)) == {expected}


def test_the_number_of_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    run("import lowprec; assert lowprec.get_num_threads() == 3")
    for count in 0, 2**40:
        with pytest.raises(ValueError, match="threads"):
            lowprec.set_num_threads(count)


def test_forking_and_exiting_while_a_thread_computes():
    run("""
import multiprocessing, threading, numpy, lowprec

def rounded():
    x = numpy.full(2**20, 1.1, numpy.float32)
    return lowprec.cast(x, "float8_e5m2", rounding="stochastic").tobytes()

def keep_busy():
    while True:
        rounded()

lowprec.set_num_threads(2)
threading.Thread(target=keep_busy, daemon=True).start()
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as children:
    results = {children.apply_async(rounded).get(20) for _ in range(3)}
assert len(results) == 3, "children must not share their noise"
""")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    """Runs a page's `python` blocks as one program. A `py` block is a fragment, and only parsed."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for language, code in re.findall(r"^```(py\w*)\n(.*?)^```", page.read_text(), re.S | re.M):
        compiled = compile(code, page.name, "exec")
        if language == "python":
            exec(compiled, names)
