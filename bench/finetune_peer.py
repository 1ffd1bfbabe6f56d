"""Fine-tunes with transformers as the example does. Takes a job in JSON, and prints its results."""

import json
import re
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))
from lowprec_finetune.data import read_corpus
from lowprec_finetune.formats import open_data
from lowprec_finetune.text_file import TextFile
from lowprec_finetune.tokens import Encoder

IGNORED = -100
Example = tuple[torch.Tensor, torch.Tensor]  # its tokens and its labels


def read_examples(model: str, file: str, context: int, holds_out: bool) -> list[list[Example]]:
    """Those of the whole file, or of its first nine tenths and of the rest."""
    # AutoTokenizer rebuilds tokenizer.json, and so can give other tokens.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    path = Path(file)
    if not isinstance(found := open_data(path), TextFile):
        corpus = read_corpus(Encoder(tokenizer, datetime.now()), path)
        parts = corpus.split_at_the_end() if holds_out else (corpus,)
        return [
            [labelled(s.tokens, s.counts) for _, s in each.sequences(context)] for each in parts
        ]
    tokens = torch.tensor(tokenizer("".join(found.lines), add_special_tokens=False)["input_ids"])
    texts = tokens.tensor_split([len(tokens) * 9 // 10] if holds_out else [])
    return [[(ids, ids) for ids in each.split(context) if len(ids) == context] for each in texts]


def labelled(tokens: Any, counts: Any) -> Example:
    ids = torch.tensor(tokens, dtype=torch.long)
    return ids, ids.masked_fill(torch.tensor(counts) == 0, IGNORED)


def padded(examples: list[Example]) -> dict[str, torch.Tensor]:
    """On the right, to the longest of the batch, as transformers' collators pad."""
    tokens, labels = zip(*examples, strict=True)
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([*map(torch.ones_like, tokens)], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def load_net(model: str, kind: str, adapter: str | int | None) -> Any:
    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    net = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="sdpa")
    if not adapter:
        return net
    from peft import LoraConfig, PeftModel, get_peft_model

    if isinstance(adapter, int):
        config = LoraConfig(r=adapter, lora_alpha=adapter, target_modules="all-linear")
        return get_peft_model(net, config, autocast_adapter_dtype=False)
    return PeftModel.from_pretrained(net, adapter, is_trainable=True, autocast_adapter_dtype=False)


def finetune(
    model: str,
    data: str,
    context: int,
    kind: str,
    batches: list[list[int]],
    validates: bool,
    adapter: str | int | None = None,
    unrelated: tuple[str, int] | None = None,
) -> dict[str, Any]:
    """`batches` has the numbers of each step's samples. Only a run that `validates` holds some out.
    `adapter` is the folder or the rank of one for peft, and `unrelated` a text and its context."""
    training, *held_out = read_examples(model, data, context, validates)
    net = load_net(model, kind, adapter)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

    def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
            return net(**batch, use_cache=False).loss

    def mean_loss(examples: list[Example]) -> float:
        net.eval()
        parts = [padded(examples[first : first + 4]) for first in range(0, len(examples), 4)]
        counts = [int((each["labels"][:, 1:] != IGNORED).sum()) for each in parts]
        with torch.no_grad():
            sums = [n * float(loss_of(each)) for n, each in zip(counts, parts, strict=True)]
        return sum(sums) / sum(counts)

    run: dict[str, Any] = {"history": []}
    if validates:
        run["first_validation_loss"] = run["validation_loss"] = mean_loss(*held_out)
    net.train()
    for chosen in batches:
        batch = padded([training[i] for i in chosen])
        start = time.perf_counter()
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        ms = 1000 * (time.perf_counter() - start)
        run["history"].append({"loss": loss.item(), "ms": ms, "samples": chosen})
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    run["peak_rss_mib"] = int(peak) / 1024
    if validates and batches:
        run["validation_loss"] = mean_loss(*held_out)
    if unrelated:
        run["unrelated_loss"] = mean_loss(*read_examples(model, *unrelated, holds_out=False))
    return run


if __name__ == "__main__":
    print(json.dumps(finetune(**json.loads(Path(sys.argv[1]).read_text()))))
