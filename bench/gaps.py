"""What a run over many shapes comes to: each type's worst gap, and the plans that chose badly."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from report import Row, print_cells

GOAL = 0.8
# Shorter calls are left out, because one function call more or less decides their ratio.
SHORTEST_MS = 1e-4
# Within this, two times count as equal.
NOISE = 1.1
# What a contender could have done instead. Any other could have been widened to fp32.
FALLBACKS = {
    "bf16-int8": "bf16",
    "bf16-int8-quantized": "bf16-int8",
    "bf16-int16": "bf16",
    "fp16-int16": "fp16",
    "bf16-prepacked": "bf16",
    "bf16-prepared": "bf16",
    "int8-blocks-int8": "int8-blocks",
    "mxfp4-int8": "mxfp4",
    "nvfp4-int8": "nvfp4",
}


def gaps(rows: list[Row]) -> Iterator[list[str]]:
    """Yields a line for each type and count of threads, from the lowest ratio up."""
    groups = defaultdict(list)
    for row in rows:
        if (ratio := row.speed_up()) and row.ms >= SHORTEST_MS:
            groups[row.ours, row.threads].append((ratio, row.work))
    for (ours, threads), found in sorted(groups.items(), key=lambda group: min(group[1])):
        ratios = [ratio for ratio, _ in found]
        counts = len(ratios), sum(ratio < GOAL for ratio in ratios)
        figures = statistics.median(ratios), min(ratios)
        yield [ours, threads, *map(str, counts), *(f"{x:.2f}" for x in figures), min(found)[1]]


def wrong_choices(rows: list[Row]) -> list[tuple[float, Row, str]]:
    """Returns the rows that are slower than their fallback, by how much, and the worst first."""
    times = {(row.work, row.threads, row.ours): row.ms for row in rows}
    found = []
    for row in rows:
        fallback = FALLBACKS.get(row.ours, "fp32")
        slowdown = row.ms / times.get((row.work, row.threads, fallback), row.ms)
        if slowdown > NOISE and row.ms >= SHORTEST_MS:
            found.append((slowdown, row, fallback))
    return sorted(found, key=lambda each: -each[0])


def print_gaps(rows: list[Row], most_choices: int = 20) -> None:
    print()
    print_cells("lowprec", "threads", "cases", f"under {GOAL}", "median", "lowest", "its work")
    print("|---|--:|--:|--:|--:|--:|---|")
    for line in gaps(rows):
        print_cells(*line)
    choices = wrong_choices(rows)
    print(f"\nIn {len(choices)} of {len(rows)} rows, a plainer way of lowprec's own was faster.")
    for slowdown, row, fallback in choices[:most_choices]:
        print(f"- {row.label}, on {row.threads}: {slowdown:.2f} times the time of {fallback}")
