"""What turns.cpp does, for cases that are written in Python."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable

Call = Callable[[], object]
# A work, a contender, and a function that sets up the data and returns the call to time.
Case = tuple[str, str, Callable[[], Call]]


def median_ms(step: Call, seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def text_of(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def serve(instruction_set: str, cases: Iterable[Case], pause: float = 0) -> None:
    """Waits for `pause` seconds before each turn."""
    entered = {(work, contender): prepare for work, contender, prepare in cases}
    if "--list" in sys.argv:
        print(instruction_set, *map("\t".join, entered), sep="\n")
    if sys.argv[1:]:  # Python has no plans to print.
        return
    prepared: dict[str, Call] = {}
    latest = ""
    for line in sys.stdin:
        seconds, work, contender = line.rstrip("\n").split("\t")
        if work != latest:
            latest, prepared = work, {}
        if contender not in prepared:
            prepared[contender] = entered[work, contender]()
        time.sleep(pause)
        print(json.dumps({"ms": median_ms(prepared[contender], float(seconds))}), flush=True)
