"""Times scripts/demo finetune and transformers in turns, and prints their speed and memory."""

import argparse
import copy
import json
import shlex
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from report import print_cells
from running import is_installed, output_of

ROOT = Path(__file__).resolve().parent.parent
LEANEST = "pure_bf16 --matmul block_int8 --state block8 --recompute"
PEERS = ["fp32", "autocast", "bf16"]
ONLY_AVX2 = [
    "LOWPREC_ISA=avx2",
    "ATEN_CPU_CAPABILITY=avx2",
    "ONEDNN_MAX_CPU_ISA=AVX2",
    "MKL_ENABLE_INSTRUCTIONS=AVX2",
]
TEXT_CONTEXT = 256  # the command's default
Run = dict[str, Any]


def parse_cases() -> dict[str, argparse.Namespace]:
    """The settings of each --case, by its text."""
    parser = argparse.ArgumentParser(prog="scripts/bench finetune", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", type=Path, default=ROOT / "LICENSE", help="a text, or records in JSON Lines")
    add("--batch-size", type=int, default=4)
    add("--context", type=int, help="default: 256 for a text, or the longest record")
    add("--steps", type=int, default=4, help="in each round; the first is not timed")
    add("--type", action="append", help="a --precision, which other flags may follow")
    add("--lora", type=int, help="both sides train adapters of this rank, the peer with peft")
    add("--peer", action="append", choices=[*PEERS, "none"], help="default: all")
    add("--baseline", type=Path, help="another checkout, whose command also runs each --type")
    add(
        "--avx2", action="store_true", help="limit both sides to AVX2, and by default run only fp32"
    )
    add("--validate", action="store_true", help="also compare the validation losses")
    add("--unrelated", type=Path, help="also compare the losses on this text, after the training")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--rounds", type=int, default=2)
    add("--case", action="append", help="more of these flags; all cases take turns in each round")
    shared = parser.parse_args()
    cases = {}
    for text in shared.case or [""]:
        # A case's own --type and --peer replace the shared ones.
        case = copy.copy(shared)
        case.type = case.peer = None
        cases[text] = parser.parse_args(shlex.split(text), case)
        case.type = case.type or shared.type or ["mixed_int8", "mixed_bf16", LEANEST]
        # With AVX2 alone, PyTorch takes minutes for a step in bf16.
        peers = case.peer or shared.peer or (["fp32"] if case.avx2 else PEERS)
        case.peer = [each for each in peers if each != "none"]
        if case.steps < 2 or case.rounds < 1:
            parser.error("it takes at least 2 steps and 1 round")
    return cases


class Turn:
    """One round of a case, in which every contender runs once."""

    def __init__(
        self, case: argparse.Namespace, threads: int, is_first: bool, scratch: Path
    ) -> None:
        self.case, self.threads, self.scratch = case, threads, scratch
        self.context = case.context or TEXT_CONTEXT
        self.unrelated = case.unrelated if is_first else None  # every round would find the same
        self.limits = ONLY_AVX2 if case.avx2 else []

    def runs(self) -> Iterator[tuple[str, Run]]:
        for policy in self.case.type:
            yield f"lowprec {policy}", (ours := self.run_checkout(ROOT, policy))
            if self.case.baseline and self.has_flags(self.case.baseline, policy):
                theirs = self.run_checkout(self.case.baseline.resolve(), policy)
                yield f"baseline {policy}", with_tokens(theirs, ours)
        for kind in self.case.peer:
            name = "PyTorch with peft," if self.case.lora else "PyTorch"
            yield f"{name} {kind}", with_tokens(self.run_peer(kind, ours), ours)

    @staticmethod
    def has_flags(checkout: Path, policy: str) -> bool:
        """An older release may lack some, and then has no row."""
        manual = (checkout / "docs/finetuning.md").read_text()
        return all(each in manual for each in shlex.split(policy) if each.startswith("--"))

    def command(self, checkout: Path, policy: str, *more: object) -> Run:
        # Only the peer's malloc is tuned. Another checkout builds in its own folder.
        unset = ["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"]
        unset += [] if checkout == ROOT else ["LOWPREC_BUILD_DIR"]
        words: list[object] = ["env", *(f"-u{each}" for each in unset), *self.limits]
        words += [checkout / "scripts/demo", "finetune", "--sample", 0]
        if self.has_flags(checkout, "--schedule"):  # The peer and older releases train so.
            words += ["--schedule", "constant", "--lr", 1e-4, "--split", "end"]
            words += ["--validate-every", 0, "--save-every", 0]
        for flag in ("model", "data", "batch_size", "context", "steps", "lora"):
            if value := getattr(self.case, flag):
                words += [f"--{flag.replace('_', '-')}", value]
        result = self.scratch / "run.json"
        words += ["--precision", *shlex.split(policy), *more, "--json", result]
        output_of([*map(str, words)], self.threads)
        run: Run = json.loads(result.read_text())["runs"][0]
        return run

    def run_checkout(self, checkout: Path, policy: str) -> Run:
        saved = self.scratch / "run.safetensors"
        more: list[object] = [] if self.case.validate else ["--validation", self.end_of_data()]
        run = self.command(checkout, policy, *more, *(["--save", saved] if self.unrelated else []))
        if self.unrelated:
            more = ["--load", saved, "--steps", 0, "--validation", self.unrelated]
            other = self.command(checkout, policy, *more, "--context", self.context)
            run["unrelated_loss"] = other["validation_loss"]
            saved.unlink()
        if not self.case.validate:
            del run["validation_loss"]
        return run

    def end_of_data(self) -> Path:
        """The command always validates, and a few lines take it little time."""
        content = self.case.data.read_bytes()
        path = self.scratch / f"end{self.case.data.suffix}"
        path.write_bytes(content[content.rfind(b"\n", 0, -16 * self.context) + 1 :])
        return path

    def run_peer(self, kind: str, ours: Run) -> Run:
        case = self.case
        job = {"model": case.model, "data": case.data, "context": ours["context"], "kind": kind}
        job |= {"batches": batches_of(ours), "validates": case.validate, "adapter": case.lora}
        job["unrelated"] = self.unrelated and (self.unrelated, self.context)
        if case.lora and (case.validate or self.unrelated):
            # For the losses to compare, the peer starts from the same adapter.
            job["adapter"] = self.scratch / "adapter"
            more = ["--steps", 0, "--validation", self.end_of_data(), "--out", job["adapter"]]
            self.command(ROOT, case.type[0], *more)
        path = self.scratch / "job.json"
        path.write_text(json.dumps(job, default=str))
        peer = [sys.executable, "-B", str(ROOT / "bench/finetune_peer.py"), str(path)]
        run: Run = json.loads(output_of(["env", *self.limits, *peer], self.threads))
        return run


def batches_of(run: Run) -> list[list[int]]:
    return [step["samples"] for step in run["history"]]


def with_tokens(run: Run, ours: Run) -> Run:
    """Padding does not count, so every contender is credited with the tokens that we counted."""
    if batches_of(run) != batches_of(ours):
        sys.exit("scripts/bench: the baseline drew other batches, so its times do not compare")
    for step, counted in zip(run["history"], ours["history"], strict=True):
        step["tokens"] = counted["tokens"]
    return run


def step_ms(runs: list[Run]) -> float:
    median = statistics.median
    return float(median(median(step["ms"] for step in run["history"][1:]) for run in runs))


def tokens_per_second(run: Run) -> float:
    steps = run["history"][1:]
    return float(1000 * sum(step["tokens"] for step in steps) / sum(step["ms"] for step in steps))


def print_runs(case: str, threads: int, runs: dict[str, list[Run]]) -> None:
    ms = {name: step_ms(each) for name, each in runs.items()}
    best = min((ms[name] for name in runs if name.startswith("PyTorch")), default=None)
    for name, each in runs.items():
        before = ms.get("baseline " + name.removeprefix("lowprec "))
        losses = [each[0].get(key) for key in ("validation_loss", "unrelated_loss")]
        print_cells(
            case,
            name,
            str(threads),
            f"{ms[name]:.0f}",
            f"{statistics.median(map(tokens_per_second, each)):.0f}",
            *(f"{other / ms[name]:.2f}" if other else "" for other in (best, before)),
            f"{max(run['peak_rss_mib'] for run in each):.0f}",
            *("" if loss is None else f"{loss:.4f}" for loss in losses),
        )


def main(scratch: Path) -> None:
    cases = parse_cases()
    if not is_installed("transformers") or not is_installed("PyTorch"):
        print("pip install torch transformers, and set PYTHON to that one.", file=sys.stderr)
        for case in cases.values():
            case.peer = []
    results: dict[tuple[str, int], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    turns = [(n, text) for text, case in cases.items() for n in range(case.rounds)]
    for number, text in sorted(turns, key=lambda turn: turn[0]):
        for threads in cases[text].threads:
            for name, run in Turn(cases[text], threads, number == 0, scratch).runs():
                results[text, threads][name].append(run)
                print(f"Round {number + 1}, {name}: {step_ms([run]):.0f} ms", file=sys.stderr)
    figures = ["threads", "ms", "real tokens/s", "x best", "x baseline", "peak RSS, MiB"]
    figures += ["validation loss", "unrelated loss"]
    print_cells("case", "fine-tuning", *figures)
    print("|---|---|" + "--:|" * len(figures))
    for (text, threads), runs in results.items():
        print_runs(text, threads, runs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
