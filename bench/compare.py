"""Times lowprec and its peers in turns, and prints one table of medians and ratios."""

import argparse
import dataclasses
import importlib.util
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import cases
from chart import chart
from gaps import print_gaps
from report import (
    FILES,
    INTERFACES,
    OURS,
    Row,
    are_rivals,
    print_changes,
    print_header,
    print_rows,
    rows_of,
)
from running import PYTHON_PEERS, REMEDIES, Contenders, PythonPeers, Suite, is_installed


def count(text: str) -> int:
    if not 1 <= int(text) <= 1024:
        raise ValueError
    return int(text)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as fault:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {fault}") from None


def new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder, or lies in none")
    return path


def saved_run(text: str) -> list[Row]:
    try:
        rows = [Row(**row) for row in json.loads(Path(text).read_bytes())["rows"]]
        if all(row.ms > 0 and min(row.peers.values(), default=1) > 0 for row in rows):
            return rows
    except OSError as fault:
        raise argparse.ArgumentTypeError(f"{text}: {fault.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a file as --json writes it")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="scripts/bench micro runs the same cases under Google Benchmark, "
        "scripts/bench interface numpy|torch|libtorch times the calls of that interface, and "
        "scripts/bench finetune times a pretrained model. Each has its own --help.",
    )
    add = parser.add_argument
    add("program", type=Path, help=argparse.SUPPRESS)
    add(
        "filter",
        nargs="?",
        type=pattern,
        default="^(?!ops/|train/|files/)",
        help="a regular expression for the work; ops/ selects the functions, files/ the "
        "checkpoints, and a dot all",
    )
    add("--gemm", type=cases.gemm, action="extend", default=[], help=cases.gemm.__doc__)
    add("--conv", type=cases.conv, action="extend", default=[], help=cases.conv.__doc__)
    add("--sweep", action="store_true", help="about 180 shapes, beside the C++ peers")
    add("--random", type=count, default=0, metavar="N", help="the same for N random shapes")
    add("--seed", type=int, help="which random shapes; by default new ones")
    add("--type", action="append", help="only this of lowprec's types or policies, such as e4m3")
    add("--plan", action="store_true", help="print how each product is computed; times nothing")
    add("--threads", type=count, nargs="+", default=[1, 2])
    add("--rounds", type=count, default=15)
    add("--json", type=new_file, help="also write the results to this file")
    add("--svg", type=new_file, help="also draw them")
    add(
        "--compare",
        type=saved_run,
        nargs=2,
        metavar=("BEFORE", "AFTER"),
        help="two files from --json; times nothing",
    )
    args = parser.parse_intermixed_args()
    args.is_survey = args.sweep or args.random > 0
    return args


def chosen_work(
    suite: Suite, args: argparse.Namespace, only_products: bool
) -> dict[str, list[str]]:
    """Our contenders that were asked for, and their rivals."""
    chosen = {}
    for work in suite.products if only_products else suite.contenders:
        entered = suite.contenders.get(work, [])
        ours = [name.removeprefix(OURS) for name in entered if name.startswith(OURS)]
        wanted = [name for name in ours if not args.type or name in args.type]
        if wanted and args.filter.search(work):
            rivals = [peer for peer in entered if any(are_rivals(name, peer) for name in wanted)]
            chosen[work] = [OURS + name for name in wanted] + rivals
    if not chosen:
        names = {name for entered in suite.contenders.values() for name in entered}
        known = ", ".join(
            sorted(name.removeprefix(OURS) for name in names if name.startswith(OURS))
        )
        sys.exit(f"scripts/bench: no work matches. The types and policies are: {known}")
    return chosen


def is_of_interface(chosen: dict[str, list[str]]) -> bool:
    return all(work.startswith(INTERFACES) for work in chosen)


def peak_of(suite: Suite, running: Contenders) -> float | None:
    if "peak" not in suite.contenders:
        return None
    peaks = [running.time("peak", ["fp32"], 0.05)["fp32"] for _ in range(3)]
    return max((each.flops or 0) / each.ms for each in peaks)


def measure(
    suite: Suite, chosen: dict[str, list[str]], threads: int, args: argparse.Namespace
) -> Iterator[list[Row]]:
    seconds = 0.002 if args.is_survey else 0.01
    compiled = suite.start(threads)
    python = (
        PythonPeers(threads, suite.data())
        if is_installed("PyTorch") and not args.is_survey and not is_of_interface(chosen)
        else None
    )
    peak = peak_of(suite, compiled)
    for work, contenders in chosen.items():
        rounds = [
            compiled.time(work, contenders, seconds)
            | (python.time(work, seconds) if python else {})
            for _ in range(args.rounds)
        ]
        yield rows_of(work, str(threads), rounds, peak)
    compiled.close()
    if python:
        python.close()


def print_plans(suite: Suite, chosen: dict[str, list[str]], thread_counts: list[int]) -> None:
    for threads in thread_counts:
        for (work, contender), plan in suite.plans(threads).items():
            if contender in chosen.get(work, []):
                print(f"{work}, {contender.removeprefix(OURS)}, on {threads}: {plan}")


def name_missing_peers(
    suite: Suite, chosen: dict[str, list[str]], args: argparse.Namespace
) -> None:
    missing = REMEDIES.keys() - set(filter(is_installed, PYTHON_PEERS))
    missing -= {name.split()[0] for entered in suite.contenders.values() for name in entered}
    if args.conv and not args.gemm:
        missing.discard("OpenBLAS")  # It has no convolution.
    if not any(work.startswith(FILES) for work in chosen):
        missing.discard("safetensors")
    for peer in sorted(missing):
        print(f"{peer} was not found: {REMEDIES[peer]}.", file=sys.stderr)


def main() -> None:
    args = parse_arguments()
    if args.compare:
        return print_changes(*args.compare)

    if args.svg and not importlib.util.find_spec("matplotlib"):
        sys.exit("scripts/bench: --svg needs Matplotlib in the Python that PYTHON names")

    asked = args.gemm + args.conv + (cases.sweep() if args.sweep else [])
    if args.random:
        seed = random.randrange(10**6) if args.seed is None else args.seed
        print(f"The shapes are those of --seed {seed}.", file=sys.stderr)
        asked += cases.random_products(args.random, seed)
    suite = Suite(args.program, list(dict.fromkeys(asked)))
    chosen = chosen_work(suite, args, only_products=bool(asked))
    if args.plan:
        return print_plans(suite, chosen, args.threads)
    if not is_of_interface(chosen):
        name_missing_peers(suite, chosen, args)

    print_header()
    rows: list[Row] = []
    for threads in args.threads:
        for some in measure(suite, chosen, threads, args):
            print_rows(some)
            rows += some
    if args.is_survey:
        print_gaps(rows)

    if args.json:
        saved = {
            "instruction_set": suite.instruction_set,
            "rows": [dataclasses.asdict(row) for row in rows],
        }
        args.json.write_text(json.dumps(saved, indent=1) + "\n")
    if args.svg:
        title = f"lowprec's speed against the fastest peer, with {suite.instruction_set}"
        args.svg.write_text(chart(rows, title), encoding="utf-8")


if __name__ == "__main__":
    main()
