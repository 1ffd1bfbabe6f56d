"""Says how a step of scripts/demo finetune scales with the threads, and which parts hold it back.

Every count of threads is simulated. One for which this machine has the cores is measured too, which
shows how good the simulation is. Other flags go to scripts/demo finetune.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from report import print_cells
from running import output_of

ROOT = Path(__file__).resolve().parent.parent
CAUSES = ["working", "waiting", "serial", "memory"]
Profile = dict[str, Any]


def count_cores() -> int:
    """Hardware threads of one core count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    paths = [Path(siblings.format(cpu)) for cpu in os.sched_getaffinity(0)]
    return len({path.read_text() if path.exists() else path for path in paths})


def profile_of(flags: list[str], threads: int, how: str) -> Profile:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "run.json"
        command = [
            str(ROOT / "scripts/demo"),
            "finetune",
            "--sample",
            "0",
            "--validate-every",
            "0",
            *flags,
        ]
        command += ["--threads", str(threads), "--json", str(result)]
        output_of([*command, "--simulate" if how == "simulated" else "--profile"], threads)
        profile: Profile = json.loads(result.read_text())["runs"][0]["profile"]
        return profile


def ms_of(profile: Profile) -> float:
    return float(sum(sum(part.values()) for part in profile["parts"].values()))


def print_header(*cells: str) -> None:
    print()
    print_cells(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def print_losses(title: str, profile: Profile, alone: Profile, threads: int) -> None:
    """Each part's time beyond its share of the one-thread step, by its cause."""
    rows = {}
    for name in profile["parts"] | alone["parts"]:
        linear = sum(alone["parts"].get(name, {}).values()) / threads
        lost = dict(profile["parts"].get(name, dict.fromkeys(CAUSES, 0)))
        lost["working"] -= linear
        rows[name] = [linear, sum(lost.values()), *(lost[cause] for cause in CAUSES)]
    rows = dict(sorted(rows.items(), key=lambda row: -row[1][1]))
    rows["the whole step"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    print_header(title, "if linear", "lost", "to more work", "to waiting", "to serial", "to memory")
    for name, times in rows.items():
        if max(map(abs, times)) >= 0.05:
            print_cells(name, *(f"{each:.1f}" for each in times))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench cores", description=__doc__, allow_abbrev=False)
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 16, 64])
    parser.add_argument("--data", default=str(ROOT / "docs/arrays.md"), help="a text")
    parser.add_argument("--steps", type=int, default=8, help="the first is not timed")
    args, flags = parser.parse_known_args()
    if args.steps < 2 or min(args.threads) < 2:
        parser.error("it takes at least 2 steps and 2 threads")
    flags += ["--data", args.data, "--steps", str(args.steps)]

    alone = profile_of(flags, 1, "measured")
    profiles = {(1, "measured"): alone}
    for threads in args.threads:
        for how in ["simulated", "measured"] if threads <= count_cores() else ["simulated"]:
            profiles[threads, how] = profile = profile_of(flags, threads, how)
            print_losses(f"ms on {threads} threads, {how}", profile, alone, threads)

    print_header("threads", "ms", "of linear", "parallel regions")
    for (threads, how), profile in profiles.items():
        share = ms_of(alone) / threads / ms_of(profile)
        cells = f"{ms_of(profile):.1f}", f"{share:.0%}", str(profile["regions"])
        print_cells(f"{threads}, {how}", *cells)


if __name__ == "__main__":
    main()
