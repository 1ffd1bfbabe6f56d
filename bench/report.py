"""Measurements as a table, as a chart, and beside those of another run."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

OURS = "lowprec "
# The works that are named after a function of ops/ start with this.
FUNCTIONS = "ops/"
# Those that save, load or export start with this.
FILES = "files/"
# Those of an interface start with one of these. Each has its own program, which has its peers too.
INTERFACES = ("numpy/", "torch/", "libtorch/")
# Before a contender's name, this names a memcpy that moves as many bytes.
COPY_FOR = "memcpy for "


@dataclass
class Sample:
    ms: float
    flops: float | None = None
    error: float | None = None


# By contender.
Samples = dict[str, Sample]


@dataclass
class Row:
    """One of our contenders, with the times of the peers that it is held to."""

    work: str
    ours: str
    threads: str
    ms: float
    peers: dict[str, float] = field(default_factory=dict)
    share_of_peak: float | None = None
    error: float | None = None
    spread: float | None = None  # of the ratio to the fastest peer
    share_of_memcpy: float | None = None

    @property
    def label(self) -> str:
        return f"{self.work}, {self.ours}"

    def speed_up(self, among: str = "") -> float | None:
        times = [ms for peer, ms in self.peers.items() if among in peer]
        return min(times) / self.ms if times else None


def are_rivals(ours: str, peer: str) -> bool:
    # No CPU peer has a fast half, and bf16 would lose three of its bits.
    loses_bits = ours.startswith(("fp16", "fp32")) and "bf16" in peer
    has_head_start = "prepacked" in peer and "prepacked" not in ours
    if peer.startswith("ggml"):  # whose weights are all in blocks
        return "blocks" in ours if "q8" in peer else "fp4" in ours
    return not (peer.startswith((OURS, COPY_FOR)) or loses_bits or has_head_start)


def relative_spread(values: list[float]) -> float | None:
    """Half the distance between the quartiles, over the median."""
    if len(values) < 3:
        return None
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return (high - low) / 2 / middle


def rows_of(work: str, threads: str, rounds: list[Samples], peak: float | None = None) -> list[Row]:
    """Ratios are taken within each round, so that a drift of the machine's speed cancels."""
    rows = []
    for contender, first in sorted(rounds[0].items()):
        if not contender.startswith(OURS):
            continue
        ours = contender.removeprefix(OURS)
        ms = statistics.median(each[contender].ms for each in rounds)
        ratios = {
            peer: [each[peer].ms / each[contender].ms for each in rounds]
            for peer in rounds[0]
            if are_rivals(ours, peer)
        }
        peers = {peer: ms * statistics.median(each) for peer, each in ratios.items()}
        spread = relative_spread(min(ratios.values(), key=statistics.median, default=[]))
        share = first.flops / ms / peak if first.flops and peak else None
        copy = COPY_FOR + contender
        of_memcpy = (
            statistics.median(each[copy].ms / each[contender].ms for each in rounds)
            if copy in rounds[0]
            else None
        )
        rows.append(Row(work, ours, threads, ms, peers, share, first.error, spread, of_memcpy))
    return rows


def print_cells(*cells: str) -> None:
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |", flush=True)


def print_header() -> None:
    figures = (
        "threads",
        "ms",
        "x best",
        "spread",
        "x best fp32",
        "of fp32 peak",
        "of memcpy",
        "error",
    )
    print_cells("work", "lowprec", *figures, "each peer's best, in ms")
    print("|---|---|" + "--:|" * len(figures) + "---|")


def print_rows(rows: Iterable[Row]) -> None:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    for row in rows:
        best_of: dict[str, str] = {}
        for peer in sorted(row.peers, key=row.peers.__getitem__):
            best_of.setdefault(peer.split()[0], f"{peer} {row.peers[peer]:.3g}")
        print_cells(
            row.work,
            row.ours,
            row.threads,
            f"{row.ms:.3g}",
            shown(row.speed_up(), ".2f"),
            shown(row.spread, ".0%"),
            shown(row.speed_up("fp32"), ".2f"),
            shown(row.share_of_peak, ".0%"),
            shown(row.share_of_memcpy, ".0%"),
            shown(row.error, ".1e"),
            "; ".join(best_of.values()),
        )


def print_changes(before: list[Row], after: list[Row]) -> None:
    """The change against the peers also holds between runs on a machine whose speed drifts."""
    earlier = {(row.label, row.threads): row for row in before}
    print_cells("work", "threads", "ms before", "ms after", "speed-up", "against the peers")
    print("|---|--:|--:|--:|--:|--:|")
    for row in after:
        if old := earlier.pop((row.label, row.threads), None):
            then, now = old.speed_up(), row.speed_up()
            relative = f"{now / then:.2f}" if then and now else ""
            print_cells(
                row.label,
                row.threads,
                f"{old.ms:.3g}",
                f"{row.ms:.3g}",
                f"{old.ms / row.ms:.2f}",
                relative,
            )
        else:
            print_cells(row.label, row.threads, "", f"{row.ms:.3g}", "", "")
    for old in earlier.values():
        print_cells(old.label, old.threads, f"{old.ms:.3g}", "", "", "")
