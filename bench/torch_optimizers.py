"""Times a step of lowprec.torch's optimizers beside PyTorch's own."""

import argparse
import functools
import timeit
from collections.abc import Callable, Sequence

import torch

from lowprec.torch import optim

Shapes = Sequence[tuple[int, ...]]
Maker = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

WORK: dict[str, Shapes] = {
    "2^26 weights": [(2**13, 2**13)],
    "300 small tensors": [(64, 64), (64,)] * 150,
    "perceptron of width 64": [(64, 64), (64,)] * 3,
}
OPTIMIZERS: dict[str, tuple[torch.dtype, Maker]] = {
    "PyTorch, fused, fp32": (torch.float32, functools.partial(torch.optim.AdamW, fused=True)),
    "PyTorch, fused, bf16": (torch.bfloat16, functools.partial(torch.optim.AdamW, fused=True)),
    "lowprec, fp32": (torch.float32, optim.AdamW),
    "lowprec, bf16, master_copy": (torch.bfloat16, optim.AdamW),
    "lowprec, bf16, stochastic_update, bfloat16": (
        torch.bfloat16,
        functools.partial(optim.AdamW, update="stochastic_update", state="bfloat16"),
    ),
    "lowprec, bf16, stochastic_update, block8": (
        torch.bfloat16,
        functools.partial(optim.AdamW, update="stochastic_update", state="block8"),
    ),
}


def time_step(make: Maker, dtype: torch.dtype, shapes: Shapes, repeats: int) -> float:
    """Returns the seconds of the fastest step."""
    weights = [torch.randn(shape).to(dtype) for shape in shapes]
    for each in weights:
        each.grad = each.flip(0)
    optimizer = make(weights)
    optimizer.step()  # which allocates the state
    steps = 1 if sum(each.numel() for each in weights) > 2**22 else 10
    return min(timeit.repeat(optimizer.step, number=steps, repeat=repeats)) / steps


def print_table(repeats: int = 10) -> None:
    print(f"| AdamW, ms a step, {torch.get_num_threads()} threads | {' | '.join(WORK)} |")
    print("|---|" + "--:|" * len(WORK))
    for name, (dtype, make) in OPTIMIZERS.items():
        times = (time_step(make, dtype, shapes, repeats) for shapes in WORK.values())
        print(f"| {name} | {' | '.join(f'{1000 * each:.3g}' for each in times)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=10)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    print_table(flags.repeats)


if __name__ == "__main__":
    main()
