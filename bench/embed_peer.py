"""Trains a siamese encoder with transformers, as scripts/demo embed does."""

import json
import sys
import time
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModel

Sentences = list[list[int]]


class Siamese:
    def __init__(self, folder: str, kind: str, lr: float) -> None:
        """`kind` is fp32, autocast or bf16."""
        self.kind = kind
        dtype = torch.bfloat16 if kind == "bf16" else torch.float32
        self.net = AutoModel.from_pretrained(
            folder, dtype=dtype, attn_implementation="sdpa", add_pooling_layer=False
        )
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=lr, fused=True)

    def embed(self, sentences: Sentences) -> torch.Tensor:
        length = max(map(len, sentences))
        tokens = torch.tensor([each + [0] * (length - len(each)) for each in sentences])
        mask = torch.arange(length) < torch.tensor(list(map(len, sentences)))[:, None]
        with torch.autocast("cpu", torch.bfloat16, enabled=self.kind == "autocast"):
            outputs = self.net(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (outputs.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def loss(self, anchors: Sentences, positives: Sentences) -> torch.Tensor:
        first, second = (functional.normalize(self.embed(each)) for each in (anchors, positives))
        return functional.cross_entropy(20 * first @ second.T, torch.arange(len(first)))

    def train(self, anchors: Sentences, positives: Sentences) -> dict[str, Any]:
        self.net.train()
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.loss(anchors, positives)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1, foreach=True)
        self.optimizer.step()
        return {"loss": loss.item(), "ms": 1000 * (time.perf_counter() - start)}


if __name__ == "__main__":
    siamese = Siamese(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        batch = json.loads(line)
        print(json.dumps(siamese.train(batch["anchors"], batch["positives"])), flush=True)
