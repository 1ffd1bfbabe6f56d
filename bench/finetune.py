"""Times scripts/demo finetune and transformers in turns, and prints their speed and memory."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from report import print_cells
from running import is_installed, output_of

ROOT = Path(__file__).resolve().parent.parent
Run = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench finetune", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", default=str(ROOT / "LICENSE"), help="a text")
    add("--batch-size", type=int, default=4)
    add("--context", type=int, default=256)
    add("--steps", type=int, default=4, help="in each round; the first is not timed")
    add("--type", action="append", help="a --precision, which other flags may follow")
    add("--lora", type=int, help="both sides train adapters of this rank, the peer with peft")
    add("--peer", action="append", choices=["fp32", "autocast", "bf16"], help="default: all")
    add("--validate", action="store_true", help="also compare the validation losses")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--rounds", type=int, default=2)
    return parser.parse_args()


def run_ours(args: argparse.Namespace, policy: str, threads: int, scratch: Path) -> Run:
    command = [str(ROOT / "scripts/demo"), "finetune", "--precision", *policy.split()]
    for flag in ("model", "data", "batch_size", "context", "steps"):
        command += [f"--{flag.replace('_', '-')}", str(getattr(args, flag))]
    if args.lora:
        # The peer starts from the same adapter.
        command += ["--lora", str(args.lora)]
        output_of([*command, "--steps", "0", "--sample", "0", "--out", str(scratch)], threads)
    output_of([*command, "--sample", "0", "--json", str(scratch / "run.json")], threads)
    run: Run = json.loads((scratch / "run.json").read_text())["runs"][0]
    return run | {"step_ms": statistics.median(step["ms"] for step in run["history"][1:])}


def run_peer(args: argparse.Namespace, kind: str, threads: int, ours: Run, scratch: Path) -> Run:
    job = {key: getattr(args, key) for key in ("model", "data", "context")}
    job |= {"kind": kind, "validates": args.validate}
    job["adapter"] = str(scratch) if args.lora else None
    job["batches"] = [step["samples"] for step in ours["history"]]
    peer = [sys.executable, str(ROOT / "bench/finetune_peer.py"), json.dumps(job)]
    run: Run = json.loads(output_of(peer, threads))
    return run


def print_runs(runs: dict[str, list[Run]], threads: int) -> None:
    ms = {name: statistics.median(run["step_ms"] for run in each) for name, each in runs.items()}
    best = min((ms[name] for name in runs if name.startswith("PyTorch")), default=None)
    for name, each in runs.items():
        loss = each[0]["validation_loss"]
        print_cells(
            name,
            str(threads),
            f"{ms[name]:.0f}",
            f"{best / ms[name]:.2f}" if best else "",
            f"{max(run['peak_rss_mib'] for run in each):.0f}",
            "" if loss is None else f"{loss:.4f}",
        )


def main(scratch: Path) -> None:
    args = parse_arguments()
    if args.steps < 2 or args.rounds < 1:
        sys.exit("scripts/bench: it takes at least 2 steps and 1 round")
    peers = args.peer or ["fp32", "autocast", "bf16"]
    if not is_installed("transformers") or not is_installed("PyTorch"):
        print("pip install torch transformers, and set PYTHON to that one.", file=sys.stderr)
        peers = []
    print_cells("fine-tuning", "threads", "ms", "x best", "peak RSS, MiB", "validation loss")
    print("|---|--:|--:|--:|--:|--:|")
    for threads in args.threads:
        runs: dict[str, list[Run]] = {}
        for _ in range(args.rounds):
            for policy in args.type or ["mixed_int8", "mixed_bf16", "lean --recompute"]:
                ours = run_ours(args, policy, threads, scratch)
                runs.setdefault(f"lowprec {policy}", []).append(ours)
            for kind in peers:
                theirs = run_peer(args, kind, threads, ours, scratch)
                runs.setdefault(f"PyTorch {kind}", []).append(theirs)
        print_runs(runs, threads)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
