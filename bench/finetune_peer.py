"""Fine-tunes with transformers as the example does. Takes a job in JSON, and prints its results."""

import json
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def windows(tokens: list[int], context: int) -> torch.Tensor:
    return torch.tensor(tokens[: len(tokens) // context * context]).view(-1, context)


def finetune(
    model: str,
    data: str,
    context: int,
    kind: str,
    batches: list[list[int]],
    validates: bool,
    adapter: str | None = None,
) -> dict[str, Any]:
    """`batches` has the numbers of each step's windows. peft trains any `adapter`."""
    text = Path(data).read_text("utf-8")
    # AutoTokenizer rebuilds tokenizer.json, and so can give other tokens.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    cut = len(tokens) * 9 // 10
    training, held_out = windows(tokens[:cut], context), windows(tokens[cut:], context)
    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    net = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="sdpa")
    if adapter:
        from peft import PeftModel

        net = PeftModel.from_pretrained(
            net, adapter, is_trainable=True, autocast_adapter_dtype=False
        )
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
            return net(ids, labels=ids, use_cache=False).loss

    def validation_loss() -> float | None:
        if not validates:
            return None
        net.eval()
        with torch.no_grad():
            return sum(float(loss_of(ids)) * len(ids) for ids in held_out.split(4)) / len(held_out)

    first = validation_loss()
    net.train()
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = loss_of(training[batch])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(1000 * (time.perf_counter() - start))
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {
        "first_validation_loss": first,
        "validation_loss": validation_loss() if batches else first,
        "losses": losses,
        "step_ms": statistics.median(times[1:] or [0]),
        "peak_rss_mib": int(peak) / 1024,
    }


if __name__ == "__main__":
    print(json.dumps(finetune(**json.loads(sys.argv[1]))))
