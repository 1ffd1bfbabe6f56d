"""Each operation and optimizer of `lowprec.torch`, beside the same code without it."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from python_turns import Call, Case, serve, text_of
from report import OURS
from torch import Tensor, nn
from torch.nn import functional

import lowprec
import lowprec.torch

Shape = tuple[int, ...]

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Attention(nn.Module):  # type: ignore[misc]
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class OutputLayer(nn.Module):  # type: ignore[misc]
    """A language model's loss, over weights that are tied to its embedding."""

    def __init__(self, rows: int, classes: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(classes, width)
        nn.init.normal_(self.table.weight, std=2 / width**0.5)
        self.labels = torch.randint(classes, (rows,))

    def forward(self, x: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, self.table.weight), self.labels)


# From a work's shape, these make a module and the shapes of its inputs.
Builder = Callable[..., tuple[nn.Module, list[Shape]]]
ROWS: list[Shape] = [(32, 256), (2048, 2048)]
OPERATIONS: dict[str, tuple[Builder, list[Shape]]] = {
    "linear": (
        lambda m, n, k: (nn.Linear(k, n), [(m, k)]),
        [(32, 64, 64), (1024, 1536, 576)],
    ),
    "conv2d": (
        lambda n, c, h, w: (nn.Conv2d(c, c, 3, padding=1), [(n, c, h, w)]),
        [(1, 16, 8, 8), (8, 64, 56, 56)],
    ),
    "attention": (lambda *shape: (Attention(), [shape] * 3), [(1, 2, 32, 32), (2, 9, 512, 64)]),
    "output_layer": (
        lambda m, n, k: (OutputLayer(m, n, k), [(m, k)]),
        [(32, 256, 64), (512, 16384, 256)],
    ),
    "dropout": (lambda *shape: (nn.Dropout(0.1), [shape]), ROWS),
    "layer_norm": (lambda *shape: (nn.LayerNorm(shape[1]), [shape]), ROWS),
    "rms_norm": (lambda *shape: (nn.RMSNorm(shape[1]), [shape]), ROWS),
    "gelu": (lambda *shape: (nn.GELU(), [shape]), ROWS),
    "silu": (lambda *shape: (nn.SiLU(), [shape]), ROWS),
}
# Tensors x rows x columns.
WEIGHTS: list[Shape] = [(6, 64, 64), (300, 64, 64), (1, 4096, 4096)]
RULES: dict[str, list[Shape]] = {
    **dict.fromkeys(["SGD", "Adam", "AdamW", "Adafactor"], WEIGHTS),
    "Muon": [(6, 64, 64), (1, 1536, 576)],  # Its work grows with the cube of the side.
}


def forward_and_backward(name: str, shape: Shape, dtype: torch.dtype, is_ours: bool) -> Call:
    torch.manual_seed(0)
    module, shapes = OPERATIONS[name][0](*shape)
    module.to(dtype)
    if is_ours:
        lowprec.torch.accelerate(module)
    inputs = [torch.randn(each).to(dtype).requires_grad_() for each in shapes]
    leaves = [*inputs, *module.parameters()]
    dy = torch.randn_like(module(*inputs))
    return lambda: torch.autograd.grad(module(*inputs), leaves, dy)


def optimizer_step(name: str, shape: Shape, dtype: torch.dtype, is_ours: bool) -> Call:
    torch.manual_seed(0)
    weights = [each.clone() for each in torch.randn(shape).to(dtype)]
    for each in weights:
        each.grad = torch.randn_like(each)
    options = {"fused": True} if name in ("SGD", "Adam", "AdamW") else {}
    step: Call = getattr(lowprec.torch if is_ours else torch.optim, name)(weights, **options).step
    return step


def cases() -> Iterator[Case]:
    works = [(name, forward_and_backward, shapes) for name, (_, shapes) in OPERATIONS.items()]
    works += [(name, optimizer_step, shapes) for name, shapes in RULES.items()]
    for name, prepare, shapes in works:
        for shape, (kind, dtype), side in itertools.product(
            shapes, TYPES.items(), (OURS, "PyTorch ")
        ):
            work = f"torch/{name} {text_of(shape)}"
            yield work, side + kind, partial(prepare, name, shape, dtype, side == OURS)


if __name__ == "__main__":
    serve(lowprec.instruction_set(), cases())
