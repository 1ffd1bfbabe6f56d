"""Times lowprec and its peers on a GPU in turns, and prints one table of medians and goals."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from report import Row, Sample, Samples, print_cells, rows_of
from running import Timer, is_installed, output_of

IN_PYTORCH = ("attention", "mnist", "llama")


@dataclass
class Goal:
    label: str  # a regular expression for a whole row's
    peer: str  # a part of its name
    speed_up: float | None = None


# A row takes the first that matches it.
GOALS = [
    Goal(r"(convert|adamw update).*", "copy", 0.9),
    Goal(r"gemm 4096.*, gemm", "cuBLASLt", 0.95),
    Goal(r"gemm .*stochastic.*", "cuBLASLt", 1.2),
    Goal(r"attention 8x1024.* and backward.*", "flash", 0.8),
    Goal(r"attention.*", "flash"),
    Goal(r"(mnist step|llama step 8x1024), (eager|replayed)", "autocast", 2),
    Goal(r"(mnist|llama).*", "autocast"),
    Goal(r".*", ""),
]
MOST_LAUNCHES = {"llama step 8x1024": 900}

Facts = dict[str, int]  # by their units


def measure(work: str, timers: list[Timer], rounds: int, seconds: float) -> tuple[list[Row], Facts]:
    each_round: list[Samples] = []
    facts: Facts = {}
    for _ in range(rounds):
        each_round.append({})
        for timer in timers:
            answer = timer.ask(seconds, work)
            each_round[-1] |= {name: Sample(ms) for name, ms in answer["ms"].items()}
            facts |= answer["facts"]
    return rows_of(work, "GPU", each_round), facts


def marked(text: str, misses_goal: bool) -> str:
    return f"**{text}**" if misses_goal else text


def cells_of(row: Row, facts: Facts) -> list[str]:
    goal = next(each for each in GOALS if re.fullmatch(each.label, row.label))
    ratio = row.speed_up(goal.peer)
    # The peer that the ratio is taken against comes first.
    peers = sorted(row.peers, key=lambda peer: (goal.peer not in peer, row.peers[peer]))
    limits = {"launches": MOST_LAUNCHES.get(row.work)}
    notes = [
        marked(f"{count} {unit} (goal {limit})", count > limit)
        if (limit := limits.get(unit))
        else f"{count} {unit}"
        for unit, count in facts.items()
    ]
    return [
        row.work,
        row.ours,
        f"{row.ms:.3g}",
        "" if goal.speed_up is None else f"{goal.speed_up:g}",
        "" if ratio is None else marked(f"{ratio:.2f}", ratio < (goal.speed_up or 0)),
        "" if row.spread is None else f"{row.spread:.0%}",
        "; ".join(f"{peer} {row.peers[peer]:.3g}" for peer in peers),
        "; ".join(notes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("program", type=Path)
    add("--works", default="", metavar="FILTER", help="a regular expression, such as llama|mnist")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=0.02, help="of a turn")
    add("--no-pytorch", action="store_true", help="spares the time of starting it")
    add("--shrink", default="1", help="divides all sizes, for the host model")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    command = [str(args.program.absolute()), "--shrink", args.shrink]
    known = output_of([*command, "--list"]).decode().splitlines()
    try:
        works = [work for work in known if re.search(args.works, work)]
    except re.error as fault:
        parser.error(f"--works is no regular expression: {fault}")
    if not works:
        parser.error(f"--works matches none of: {'; '.join(known)}")
    # PyTorch takes seconds to start, so the works that do without it come first.
    works.sort(key=lambda work: work.startswith(IN_PYTORCH))

    timers = [Timer(command, 1)]
    if works[-1].startswith(IN_PYTORCH) and not args.no_pytorch and args.shrink == "1":
        for package in ("PyTorch", "transformers"):
            if not is_installed(package):
                print(f"{package} is not installed, so it is not timed.", file=sys.stderr)
        if is_installed("PyTorch"):
            peers = Path(__file__).with_name("gpu_peers.py")
            timers.append(Timer([sys.executable, "-B", str(peers)], 1))

    print("A ratio is the first peer's time over ours. A figure in bold misses its goal.\n")
    print_cells("work", "lowprec", "ms", "goal", "ratio", "spread", "the peers, in ms", "notes")
    print("|---|---|--:|--:|--:|--:|---|---|")
    for work in works:
        asked = timers if work.startswith(IN_PYTORCH) else timers[:1]
        rows, facts = measure(work, asked, args.rounds, args.seconds)
        for row in rows:
            print_cells(*cells_of(row, facts if row is rows[0] else {}))
    for timer in timers:
        timer.close()


if __name__ == "__main__":
    main()
