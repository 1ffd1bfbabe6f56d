"""Times a step of scripts/demo embed and of transformers in turns, on the same batches."""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

from report import print_cells
from running import Timer, is_installed

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "examples/embed"), str(ROOT / "python")]
# Importing PyTorch here would bind this process, and so its children, to one core.
HAS_PEER = is_installed("PyTorch")
sys.modules["torch"] = None  # type: ignore[assignment]
import embed  # noqa: E402
from pairs import read_pairs  # noqa: E402
from terminal import Refused  # noqa: E402


def time_steps(flags: argparse.Namespace, threads: int, closing: contextlib.ExitStack) -> None:
    model = embed.Encoder(flags.model)
    model.fetch_weights()
    common = {"folder": str(model.folder), "lr": flags.lr}
    timers = {}
    for precision in ("mixed_int8", "mixed_bf16", "fp32"):
        timers[f"lowprec {precision}"] = timer = Timer([flags.program], threads)
        job = {"precision": precision, "config": model.config, "seed": 0, "threads": threads}
        timer.ask(json.dumps(common | job))
    for kind in ("fp32", "autocast", "bf16") if HAS_PEER else ():
        peer = [str(ROOT / "bench/embed_peer.py"), json.dumps(common | {"kind": kind})]
        timers[f"PyTorch {kind}"] = Timer([sys.executable, *peer], threads)
    for timer in timers.values():
        closing.callback(timer.close)

    pairs = read_pairs(flags.data, flags.columns)
    steps: dict[str, list[float]] = {name: [] for name in timers}
    for chosen in itertools.islice(embed.epochs(pairs, flags), 2 + (flags.steps or 10)):
        task = json.dumps({"task": "train"} | model.batch_of(chosen))
        for name, timer in timers.items():
            steps[name].append(timer.ask(task)["ms"])
            time.sleep(0.05)  # for its threads to stop spinning

    # The first two steps allocate memory.
    ms = {name: statistics.median(each[2:]) for name, each in steps.items()}
    best = min((name for name in ms if name.startswith("PyTorch")), key=ms.__getitem__, default="")
    for name, own in steps.items():
        ratios = [theirs / ours for theirs, ours in zip(steps.get(best, own), own, strict=True)]
        ratio = f"{statistics.median(ratios[2:]):.2f}" if best else ""
        print_cells(name, str(threads), f"{ms[name]:.0f}", ratio)


def main() -> None:
    flags = embed.parse_flags(sys.argv[1:])
    if not HAS_PEER:
        print("pip install torch transformers, and set PYTHON to that one.", file=sys.stderr)
    print_cells("siamese step", "threads", "ms", "x best")
    print("|---|--:|--:|--:|")
    for threads in [flags.threads] if flags.threads else [1, 2]:
        with contextlib.ExitStack() as closing:
            time_steps(flags, threads, closing)


if __name__ == "__main__":
    try:
        main()
    except Refused as fault:
        sys.exit(f"scripts/bench: {fault}")
