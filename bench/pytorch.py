"""Times conversions, optimizers and training steps in PyTorch. Prints milliseconds as JSON."""

import itertools
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

BATCH = 64


def mnist_step(device: str, autocast: bool, layout: torch.memory_format) -> Callable[[], None]:
    net = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(128, 16),
        nn.Linear(16, 10),
    ).to(device, memory_format=layout)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-6, fused=True)
    images = torch.randn(BATCH, 1, 28, 28).to(device, memory_format=layout)
    labels = torch.arange(BATCH, device=device) % 10

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()

    return step


def transformer_step(autocast: bool) -> Callable[[], None]:
    letters, context, width, batch = 65, 64, 128, 12
    of_letter, of_place = nn.Embedding(letters, width), nn.Embedding(context, width)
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
    weights = list(nn.ModuleList([of_letter, of_place, *blocks, head]).parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-6, fused=True)
    text = torch.randint(letters, (batch, context + 1))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            x = of_letter(text[:, :-1]) + of_place.weight
            for ask, mix, think in blocks:
                q, k, v = ask(x).view(batch, context, 3, 4, -1).permute(2, 0, 3, 1, 4)
                heard = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + mix(heard.transpose(1, 2).flatten(2))
                x = x + think(x)
            loss = nn.functional.cross_entropy(head(x).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimizer.step()

    return step


def optimizer_step(rule: str, has_masters: bool) -> Callable[[], None]:
    """With masters it widens, unscales, clips, steps and narrows, as mixed precision does."""
    masters = torch.randn(2**13, 2**12, requires_grad=True)
    wide = masters.grad = torch.randn_like(masters)
    weights, gradients = masters.detach().bfloat16(), wide.bfloat16()
    optimizer = (
        torch.optim.AdamW([masters], fused=True)
        if rule == "adamw"
        else torch.optim.Adafactor([masters])
    )

    def step() -> None:
        if has_masters:
            wide.copy_(gradients).mul_(0.5)
            nn.utils.clip_grad_norm_([masters], 1)
        optimizer.step()
        if has_masters:
            weights.copy_(masters.detach())

    return step


def median_ms(step: Callable[[], object], device: str, seconds: float = 0.5) -> float:
    # A GPU is waited for only after many steps, so that their launches overlap its work.
    together = 50 if device == "cuda" else 1
    wait = torch.get_device_module(device).synchronize
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(together):
            step()
        wait()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:]) / together


def conversions() -> dict[str, Callable[[], object]]:
    wide = torch.randn(2**16)
    fp8 = wide.to(torch.float8_e4m3fn)
    bf16, widened = wide.to(torch.bfloat16), wide.clone()
    noise = torch.empty_like(wide, dtype=torch.int32)

    def stochastic() -> None:
        noise.random_(0, 2**16).add_(wide.view(torch.int32)).bitwise_and_(-(2**16))
        bf16.copy_(noise.view(torch.float32))

    return {
        "fp32 to bf16": lambda: bf16.copy_(wide),
        "fp32 to e4m3": lambda: fp8.copy_(wide),
        "e4m3 to fp32": lambda: widened.copy_(fp8),
        "fp32 to bf16, stochastic": stochastic,
    }


def main() -> None:
    device, pattern = sys.argv[1:]
    torch.backends.cudnn.benchmark = True
    types = {"fp32": False, "bf16 autocast": True}
    layouts = {"": torch.contiguous_format, ", channels last": torch.channels_last}
    # Each is set up only if it is chosen.
    work: dict[str, Callable[[], Callable[[], object]]] = {
        "adamw with masters/PyTorch": partial(optimizer_step, "adamw", True),
        "adamw without masters/PyTorch fused fp32": partial(optimizer_step, "adamw", False),
        "adafactor with masters/PyTorch": partial(optimizer_step, "adafactor", True),
    }
    for kind, autocast in types.items():
        work[f"transformer step/PyTorch {kind}"] = partial(transformer_step, autocast)
    for name in conversions():
        work[f"convert {name}/PyTorch"] = partial(lambda chosen: conversions()[chosen], name)
    for kind, layout in itertools.product(types, layouts):
        work[f"mnist step/PyTorch {kind}{layout}"] = partial(
            mnist_step, device, types[kind], layouts[layout]
        )
    chosen = [name for name in work if re.search(pattern, name)]
    print(json.dumps({name: median_ms(work[name](), device) for name in chosen}))


if __name__ == "__main__":
    main()
