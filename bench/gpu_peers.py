"""PyTorch on a GPU. It reads the same lines as gpu/main.cpp, and answers in the same way."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial

import torch
from mnist_peer import BATCH, LAYOUTS, mnist_step
from running import is_installed
from torch.nn.attention import SDPBackend, sdpa_kernel

# It is imported now, because the other program's first works are being timed meanwhile.
if is_installed("transformers"):
    from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "cuda"
FEWEST_CALLS = 3
IGNORED_LABEL = -100

Call = Callable[[], object]
Contenders = Iterator[tuple[str, Call]]


def replayed(call: Call) -> Call:
    """As a CUDA graph, which takes the time of the kernels and none for Python."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        call()
    # The graph does not own its inputs, so the result keeps the call that does.
    return partial(lambda _: graph.replay(), call)


def if_replayable(name: str, call: Call) -> Contenders:
    try:
        yield name, replayed(call)
    except RuntimeError as refusal:
        print(f"{name} is not timed: {refusal}", file=sys.stderr)


def attention(sizes: list[int], has_backward: bool) -> Contenders:
    sequences, length, heads, width, key_heads = sizes
    q, k, v, dy = (
        torch.randn(sequences, length, count, width, device=DEVICE).bfloat16().transpose(1, 2)
        for count in (heads, key_heads, key_heads, heads)
    )

    def passes() -> None:
        inputs = [each.detach().requires_grad_() for each in (q, k, v)]
        y = torch.nn.functional.scaled_dot_product_attention(
            *inputs, is_causal=True, enable_gqa=key_heads < heads
        )
        if has_backward:
            torch.autograd.grad(y, inputs, dy)

    kernels = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    for name, kernel in kernels.items():
        with sdpa_kernel(kernel):
            yield from if_replayable(f"PyTorch {name}", passes)


@cache
def smollm2() -> tuple["LlamaForCausalLM", torch.optim.AdamW]:
    """Of SmolLM2-135M's shape, with random weights."""
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        attn_implementation="sdpa",
    )
    with torch.device(DEVICE):
        net = LlamaForCausalLM(config).train()
    return net, torch.optim.AdamW(net.parameters(), lr=1e-6, fused=True, capturable=True)


def llama_step(sequences: int, length: int, percent_ignored: int = 0) -> Call:
    net, optimizer = smollm2()
    weights = list(net.parameters())
    tokens = torch.randint(net.config.vocab_size, (sequences, length), device=DEVICE)
    labels = tokens.clone()
    labels[:, : length * percent_ignored // 100] = IGNORED_LABEL

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = net(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def contenders(work: str) -> Contenders:
    numbers = [int(digits) for digits in re.findall(r"\d+", work)]
    match work.replace(",", "").split():
        case ["attention", *rest]:
            yield from attention(numbers, "backward" in rest)
        case ["mnist", "step"]:
            images = torch.randn(BATCH, 1, 28, 28, device=DEVICE)
            for name, layout in LAYOUTS.items():
                yield f"PyTorch autocast{name}", mnist_step(images, True, layout)
        case ["llama", "step", *_] if is_installed("transformers"):
            step = llama_step(*numbers)
            yield "PyTorch autocast", step
            yield from if_replayable("PyTorch replayed", step)


@lru_cache(maxsize=1)
def prepared(work: str) -> dict[str, Call]:
    calls = dict(contenders(work))
    for call in calls.values():
        call()  # which allocates, and chooses its kernels
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    return calls


def mean_ms(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / calls


def turn_ms(call: Call, seconds: float) -> float:
    return mean_ms(call, max(FEWEST_CALLS, int(1000 * seconds / mean_ms(call, 1))))


def main() -> None:
    torch.backends.cudnn.benchmark = True
    for line in sys.stdin:
        seconds, work = line.strip().split("\t")
        calls = prepared(work) if torch.cuda.is_available() else {}
        times = {name: turn_ms(call, float(seconds)) for name, call in calls.items()}
        facts = {}
        if calls and work.startswith("llama"):
            facts["MiB in PyTorch"] = torch.cuda.max_memory_allocated() >> 20
        print(json.dumps({"ms": times, "facts": facts}), flush=True)


if __name__ == "__main__":
    main()
