"""PyTorch, ml_dtypes and safetensors. Reads the shared data in hex, and then lines of seconds and
work. Answers each with the milliseconds of its contenders, as JSON."""

import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import torch
from function_peers import peer_of
from mnist_peer import BATCH, LAYOUTS, mnist_step
from python_turns import median_ms
from report import FILES, FUNCTIONS
from running import is_installed
from torch import nn

TYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
RULES = {
    "sgd": partial(torch.optim.SGD, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
}
if hasattr(torch.optim, "Muon"):
    RULES["muon"] = torch.optim.Muon
DEVIATES = torch.frombuffer(bytearray.fromhex(input()), dtype=torch.float32)

Contenders = Iterator[tuple[str, Callable[[], object]]]


def gaussian(*shape: int, second: bool = False) -> torch.Tensor:
    """As in suite.hpp."""
    size = math.prod(shape)
    source = DEVIATES.flip(0) if second else DEVIATES
    return source.repeat(size // len(source) + 1)[:size].view(shape)


def transformer_step(autocast: bool) -> Callable[[], None]:
    letters, context, width, batch = 65, 64, 128, 12
    wte, wpe = nn.Embedding(letters, width), nn.Embedding(context, width)
    blocks = [
        nn.ModuleList(
            [
                nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
                nn.Linear(width, width),
                nn.Sequential(
                    nn.LayerNorm(width),
                    nn.Linear(width, 4 * width),
                    nn.GELU(),
                    nn.Linear(4 * width, width),
                ),
            ]
        )
        for _ in range(4)
    ]
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, letters))
    weights = list(nn.ModuleList([wte, wpe, *blocks, head]).parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-6, fused=True)
    text = torch.randint(letters, (batch, context + 1))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            x = wte(text[:, :-1]) + wpe.weight
            for qkv_proj, attproj, mlp in blocks:
                q, k, v = qkv_proj(x).view(batch, context, 3, 4, -1).permute(2, 0, 3, 1, 4)
                attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + attproj(attended.transpose(1, 2).flatten(2))
                x = x + mlp(x)
            loss = nn.functional.cross_entropy(head(x).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimizer.step()

    return step


def attention(length: int, heads: int, width: int) -> Contenders:
    for name in ("fp32", "bf16"):
        qkv = gaussian(3, 1, heads, length, width).to(TYPES[name])
        inputs = [each.clone().requires_grad_() for each in qkv]

        def passes(inputs: list[torch.Tensor] = inputs, dy: torch.Tensor = qkv[0]) -> None:
            y = nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
            torch.autograd.grad(y, inputs, dy)

        yield f"PyTorch {name}", passes


def optimizer_step(rule: str, has_masters: bool, tensors: int, *shape: int) -> Callable[[], None]:
    """With masters it widens, unscales, clips, steps and narrows, as mixed precision does."""
    masters = [each.clone() for each in gaussian(tensors, *shape)]
    wide = [each.clone() for each in gaussian(tensors, *shape, second=True)]
    for master, gradient in zip(masters, wide, strict=True):
        master.grad = gradient
    weights, gradients = ([each.bfloat16() for each in some] for some in (masters, wide))
    optimizer = RULES[rule](masters)

    def step() -> None:
        if has_masters:
            torch._foreach_copy_(wide, gradients)
            torch._foreach_mul_(wide, 0.5)
            nn.utils.clip_grad_norm_(masters, 1, foreach=True)
        optimizer.step()
        if has_masters:
            torch._foreach_copy_(weights, masters)

    return step


def conversions(power: int, source: str, target: str, is_stochastic: bool) -> Contenders:
    if source not in TYPES or target not in TYPES:
        return
    given = gaussian(2**power).to(TYPES[source])
    result = given.to(TYPES[target])
    if not is_stochastic:
        yield "PyTorch", partial(result.copy_, given)
    elif target == "bf16":
        noise = torch.empty_like(given, dtype=torch.int32)

        def stochastic() -> None:
            noise.random_(0, 2**16).add_(given.view(torch.int32)).bitwise_and_(-(2**16))
            result.copy_(noise.view(torch.float32))

        yield "PyTorch", stochastic
    if not is_stochastic and is_installed("ml_dtypes"):
        import ml_dtypes
        import numpy as np

        # It has PyTorch's names for the types that NumPy lacks.
        names = (str(TYPES[each]).removeprefix("torch.") for each in (source, target))
        before, after = (getattr(ml_dtypes, name, name) for name in names)
        values = given.float().numpy().astype(before)
        yield "ml_dtypes", partial(np.copyto, values.astype(after), values, "unsafe")


def gemms(m: int, n: int, k: int, orders: str) -> Contenders:
    a = gaussian(k, m).T if orders[0] == "t" else gaussian(m, k)
    b = gaussian(n, k, second=True).T if orders[1] == "t" else gaussian(k, n, second=True)
    for name in ("fp32", "bf16"):
        left, right, out = (each.to(TYPES[name]) for each in (a, b, torch.empty(m, n)))
        yield f"PyTorch {name}", partial(torch.mm, left, right, out=out)


def convolutions(numbers: list[int], which: str) -> Contenders:
    n, h, w, c, k, r, stride, padding, groups = numbers
    options = ([stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups)
    for name in ("fp32", "bf16"):
        x = gaussian(n, h, w, c).permute(0, 3, 1, 2).to(TYPES[name])
        filters = gaussian(k, r, r, c // groups, second=True).permute(0, 3, 1, 2).to(TYPES[name])
        call = partial(torch.convolution, x, filters, None, *options)
        if which != "forward":
            wanted = [which == "data", which == "weights", False]
            call = partial(
                torch.ops.aten.convolution_backward, call(), x, filters, None, *options, wanted
            )
        yield f"PyTorch {name}", call


def functions(work: str) -> Contenders:
    def make(dtype: torch.dtype, *shape: int, second: bool = False) -> torch.Tensor:
        return gaussian(*shape, second=second).to(dtype)

    for name in ("fp32", "bf16"):
        if call := peer_of(work, partial(make, TYPES[name])):
            yield f"PyTorch {name}", call


def files(function: str, types: str, shape: str) -> Contenders:
    if is_installed("safetensors"):
        from file_peers import file_peer

        source, target = (TYPES[name] for name in types.split("-to-"))
        weights = gaussian(*map(int, shape.split("x"))).to(source)
        yield "safetensors", file_peer(function, weights, target)


def contenders(work: str) -> Contenders:
    words = work.replace(",", "").split()
    numbers = [int(digits) for digits in re.findall(r"\d+", work)]
    autocasts = {"fp32": False, "bf16 autocast": True}
    match words:
        case ["gemm", _, orders]:
            yield from gemms(numbers[0], numbers[1], numbers[2], orders)
        case ["conv", *_, which]:
            yield from convolutions(numbers, which)
        case ["convert" | "ops/convert", _, source, "to", target, *how]:
            yield from conversions(numbers[1], source, target, bool(how))
        case _ if work.startswith(FUNCTIONS):
            yield from functions(work.removeprefix(FUNCTIONS))
        case [name, types, shape] if name.startswith(FILES):
            yield from files(name.removeprefix(FILES), types, shape)
        case [name, _] if (rule := name.removeprefix("train/")) in RULES:
            yield "PyTorch fp32", optimizer_step(rule, False, *numbers)
        case ["adamw" | "adafactor" as rule, "with", "masters"]:
            yield "PyTorch", optimizer_step(rule, True, 1, 2**13, 2**12)
        case ["adamw", "without", "masters"]:
            yield "PyTorch fused fp32", optimizer_step("adamw", False, 1, 2**13, 2**12)
        case ["adamw", "over", *_]:
            yield "PyTorch fused fp32", optimizer_step("adamw", False, *numbers)
        case ["attention", *_]:
            yield from attention(*numbers)
        case ["transformer", "step"]:
            for kind, autocast in autocasts.items():
                yield f"PyTorch {kind}", transformer_step(autocast)
        case ["mnist", "step"]:
            images = gaussian(BATCH, 1, 28, 28)
            for kind, layout in itertools.product(autocasts, LAYOUTS):
                yield (
                    f"PyTorch {kind}{layout}",
                    mnist_step(images, autocasts[kind], LAYOUTS[layout]),
                )


def main() -> None:
    print("{}", flush=True)
    prepared = lru_cache(maxsize=1)(lambda work: list(contenders(work)))
    for line in sys.stdin:
        seconds, work = line.strip().split("\t")
        times = {name: median_ms(step, float(seconds)) for name, step in prepared(work)}
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
