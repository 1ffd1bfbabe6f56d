"""The cases of `scripts/bench interface` run, and each has a peer. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"


@pytest.mark.parametrize(
    ("interface", "large", "peer"),
    [("numpy", "2048|4096|1024", "NumPy"), ("torch", "2048|4096|512|576|56x56|300", "PyTorch")],
)
def test_every_function_has_a_small_case_with_a_peer(interface, large, peer, tmp_path):
    python, cases, file = [sys.executable, "-B"], BENCH / f"{interface}_cases.py", tmp_path / "rows"
    flags = [f"^(?!.*({large}))", "--threads", "1", "--rounds", "1", "--json", file]
    subprocess.run([*python, BENCH / "compare.py", cases, *flags], check=True)
    rows = json.loads(file.read_text())["rows"]
    assert {name.split()[0] for row in rows for name in row["peers"] or ["none"]} == {peer}

    _, *listed = subprocess.check_output([*python, cases, "--list"], text=True).splitlines()
    assert {row["work"].split()[0] for row in rows} == {line.split()[0] for line in listed}
