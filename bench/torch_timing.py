"""Times a training step of PyTorch models with lowprec.torch and without, in turns."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from report import print_cells
from running import Timer

HERE = Path(__file__).resolve().parent
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "perceptron",
]
KINDS = ["fp32", "autocast", "bf16"]
SECONDS_IN_A_TURN = 0.2
VALIDATION_BATCHES = 64


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench torch", description=__doc__)
    add = parser.add_argument
    add("--model", action="append", help="a name on the Hub, a folder, or FILE.py:FUNCTION")
    add("--data", default=str(HERE.parent / "LICENSE"), help="the text for language models")
    add("--batch-size", type=int)
    add("--size", type=int, help="the tokens in a sequence, or the side of an image")
    add("--lr", type=float, default=1e-4)
    add("--peer", nargs="*", choices=KINDS, help="how PyTorch runs")
    add("--type", nargs="*", choices=[*KINDS, "lean"], help="how lowprec runs; lean has block8")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--rounds", type=int, default=5)
    add("--train", type=int, metavar="STEPS", help="compare validation losses in place of times")
    add("--seeds", type=int, default=3, help="how many runs each contender has under --train")
    add("--report", action="store_true", help="print what ran where")
    add("--profile", action="store_true", help="print the profile of each contender's step")
    add("--optimizers", action="store_true", help="time only the optimizers")
    flags = parser.parse_args()
    # Without a unit for bfloat16, PyTorch takes minutes for such a step.
    kinds = KINDS if torch.cpu.get_capabilities().get("avx512_bf16") else ["fp32"]
    kinds = ["fp32"] if flags.train else kinds
    flags.peers = [f"PyTorch {kind}" for kind in (kinds if flags.peer is None else flags.peer)]
    flags.ours = [f"lowprec {kind}" for kind in (kinds if flags.type is None else flags.type)]
    return flags


def start(flags: argparse.Namespace, model: str, contender: str, threads: int, seed: int) -> Timer:
    job = {"model": model, "contender": contender, "seed": seed, "lr": flags.lr}
    job |= {"text": flags.data, "batch_size": flags.batch_size, "size": flags.size}
    return Timer([sys.executable, "-B", str(HERE / "torch_trainer.py"), json.dumps(job)], threads)


def time_in_turns(trainers: dict[str, Timer], rounds: int) -> dict[str, float]:
    for trainer in trainers.values():
        trainer.ask("train", 2, 0)  # The first steps allocate, and the guards check them.
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        for name, trainer in trainers.items():
            time.sleep(0.02)  # The threads of the one before spin for a while.
            times[name].append(statistics.median(trainer.ask("train", 1, SECONDS_IN_A_TURN)["ms"]))
    return {name: statistics.median(each) for name, each in times.items()}


def compare_times(flags: argparse.Namespace, model: str, threads: int) -> None:
    """All contenders at once might not fit in memory, so only PyTorch's best meets ours."""
    trainers: dict[str, Timer] = {}
    speeds: dict[str, float] = {}  # against PyTorch's best

    def finish(name: str, ms: float) -> None:
        trainer = trainers.pop(name)
        others = (1, speeds.get("PyTorch fp32")) if speeds else (None, None)
        ratios = [f"{speeds[name] / other:.2f}" if other else "" for other in others]
        peak = trainer.ask("memory")["peak_mib"]
        print_cells(
            model, name, str(threads), f"{ms:.{3 if ms < 10 else 0}f}", *ratios, f"{peak:.0f}"
        )
        if flags.report and name.startswith("lowprec"):
            print(trainer.ask("report")["text"], file=sys.stderr)
        if flags.profile:
            print(trainer.ask("profile")["text"], file=sys.stderr)
        trainer.close()

    best = None
    for names in flags.peers, flags.ours:
        trainers |= {name: start(flags, model, name, threads, seed=0) for name in names}
        ms = time_in_turns(trainers, flags.rounds)
        if names is flags.peers:
            best = min(ms, key=ms.__getitem__, default=None)
        if best:
            speeds |= {name: ms[best] / each for name, each in ms.items()}
        for name, each in ms.items():
            if name != best or names is flags.ours:
                finish(name, each)


def compare_losses(flags: argparse.Namespace, model: str) -> None:
    for name in flags.peers + flags.ours:
        for seed in range(flags.seeds):
            trainer = start(flags, model, name, max(flags.threads), seed)
            trainer.ask("train_with_decay", flags.train)
            loss = trainer.ask("validate", VALIDATION_BATCHES)["loss"]
            print_cells(model, name, str(seed), f"{loss:.4f}")
            trainer.close()


def main() -> None:
    flags = parse()
    if flags.optimizers:
        from torch_optimizers import print_table

        return print_table(flags.rounds)
    times = ["threads", "ms", "x best", "x fp32", "peak RSS, MiB"]
    figures = ["seed", "validation loss"] if flags.train else times
    print_cells("model", "contender", *figures)
    print("|---|---|" + "--:|" * len(figures))
    for model in flags.model or MODELS:
        if flags.train:
            compare_losses(flags, model)
        else:
            for threads in flags.threads:
                compare_times(flags, model, threads)


if __name__ == "__main__":
    main()
