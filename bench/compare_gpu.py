"""Times lowprec and its peers on a GPU in turns, and prints one table of medians and ratios."""

import argparse
import json
import random
import sys
from array import array
from collections import defaultdict
from pathlib import Path

from report import Sample, Samples, print_header, print_rows, rows_of
from running import PythonPeers, is_installed, output_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shrink", default="1", help="divides all sizes, for the host model")
    args = parser.parse_args()

    python = None
    if is_installed("PyTorch") and args.shrink == "1":
        python = PythonPeers(
            "cuda", 1, array("f", (random.gauss(0, 1) for _ in range(9973))).tobytes()
        )
    else:
        print("PyTorch is not timed.", file=sys.stderr)

    rounds: dict[str, list[Samples]] = defaultdict(list)
    for _ in range(args.rounds):
        latest: dict[str, Samples] = defaultdict(dict)
        for name, ms in json.loads(output_of([str(args.program), args.shrink])).items():
            work, contender = name.rsplit("/", 1)
            latest[work][contender] = Sample(ms)
        if python:
            latest["mnist step"] |= python.time("mnist step", 0.5)
        for work, samples in latest.items():
            rounds[work].append(samples)

    print_header()
    for work, each_round in rounds.items():
        print_rows(rows_of(work, "GPU", each_round))


if __name__ == "__main__":
    main()
