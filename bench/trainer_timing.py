"""Times `lowprec finetune` beside transformers' Trainer, from the start to the saved model."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from report import print_cells
from running import environment, output_of

KINDS = ["fp32", "autocast", "bf16"]


def time_ours(flags: argparse.Namespace, more: list[str], out: Path) -> dict[str, Any]:
    """Returns what it recorded of its run, and its seconds."""
    command = [sys.executable, "-m", "lowprec_finetune", "finetune", "--data", flags.data]
    command += ["--out", str(out), "--split", "end", *more]
    # Only the peer's malloc is tuned.
    settings = {k: v for k, v in environment(flags.threads).items() if "MALLOC" not in k}
    start = time.perf_counter()
    subprocess.run(command, env=settings, stdout=sys.stderr, check=True)
    record: dict[str, Any] = json.loads((out / "finetune_run.json").read_text())
    return record | {"seconds": time.perf_counter() - start}


def main(scratch: Path) -> None:
    epilog = "Other flags go to lowprec finetune, whose settings Trainer then takes."
    parser = argparse.ArgumentParser("scripts/bench trainer", description=__doc__, epilog=epilog)
    parser.add_argument("--data", required=True, help="a text, or chats in JSON Lines")
    parser.add_argument("--peer", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--batches", nargs="+", choices=["random", "grouped"], default=["grouped"])
    parser.add_argument("--threads", type=int, default=2)
    flags, more = parser.parse_known_args()

    ours = time_ours(flags, more, scratch / "ours")
    print_cells("command", "seconds", "x lowprec's time", "validation loss")
    print("|---|--:|--:|--:|")
    print_cells("lowprec finetune", f"{ours['seconds']:.1f}", "", f"{ours['validation_loss']:.3f}")
    for kind, batches in itertools.product(flags.peer, flags.batches):
        job = {"data": flags.data, "out": str(scratch / kind / batches), "kind": kind}
        job |= {"groups": batches == "grouped", "settings": ours["settings"]}
        peer = [sys.executable, "-B", str(Path(__file__).with_name("trainer_peer.py"))]
        start = time.perf_counter()
        loss = float(output_of([*peer, json.dumps(job)], flags.threads).split()[-1])
        seconds = time.perf_counter() - start
        ratio = seconds / ours["seconds"]
        print_cells(f"Trainer, {kind}, {batches}", f"{seconds:.1f}", f"{ratio:.2f}", f"{loss:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
