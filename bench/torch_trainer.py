"""One contender of `scripts/bench torch`. It answers each line of its input with one of JSON."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch_tasks import Request, load

import lowprec.torch

HELD_OUT = 512  # samples at most


class Trainer:
    def __init__(self, model: str, contender: str, seed: int, lr: float, **request: Any) -> None:
        library, self.kind = contender.split()
        self.dtype = torch.bfloat16 if self.kind in ("bf16", "lean") else torch.float32
        torch.manual_seed(0)  # for the weights of a new head
        self.task = load(model, Request(dtype=self.dtype, **request))
        order = torch.randperm(len(self.task.samples[0]))
        self.held_out, self.training = order.tensor_split([min(HELD_OUT, len(order) // 10)])
        torch.manual_seed(seed)
        # Both libraries get the same batches, however many numbers their dropout draws.
        self.batches = torch.Generator().manual_seed(seed)

        self.model = self.task.model.to(self.dtype).train()
        if library == "PyTorch":
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr, fused=True)
        else:
            lowprec.torch.accelerate(self.model)
            lean = {"update": "stochastic_update", "state": "block8"} if self.kind == "lean" else {}
            self.optimizer = lowprec.torch.AdamW(self.model.parameters(), lr=lr, **lean)

    def batch(self, rows: torch.Tensor) -> list[torch.Tensor]:
        chosen = (each[rows] for each in self.task.samples)
        return [each.to(self.dtype) if each.is_floating_point() else each for each in chosen]

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.kind != "autocast":
            return self.task.loss(self.model, *batch)
        with torch.autocast("cpu", torch.bfloat16):
            return self.task.loss(self.model, *batch)

    def step(self) -> float:
        """Returns its milliseconds."""
        drawn = torch.randint(len(self.training), [self.task.batch_size], generator=self.batches)
        batch = self.batch(self.training[drawn])
        start = time.perf_counter()
        self.loss(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 1000 * (time.perf_counter() - start)

    def train(self, steps: str, seconds: str) -> dict[str, Any]:
        """For at least that many steps, and that long."""
        end = time.perf_counter() + float(seconds)
        times = [self.step() for _ in range(int(steps))]
        while time.perf_counter() < end:
            times.append(self.step())
        return {"ms": times}

    def train_with_decay(self, steps: str) -> dict[str, Any]:
        """At a constant rate the last few batches would decide the validation loss."""
        decay = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0, int(steps))
        for _ in range(int(steps)):
            self.step()
            decay.step()
        return {}

    def memory(self) -> dict[str, Any]:
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        return {"peak_mib": int(peak) / 1024}

    def validate(self, batches: str) -> dict[str, Any]:
        """Always in PyTorch's own arithmetic, so that it measures what the weights have learnt."""
        lowprec.torch.restore(self.model).eval()
        parts = self.held_out.split(self.task.batch_size)[: int(batches)]
        with torch.no_grad():
            total = sum(len(rows) * float(self.loss(self.batch(rows))) for rows in parts)
        return {"loss": total / sum(map(len, parts))}

    def report(self) -> dict[str, Any]:
        return {"text": str(lowprec.torch.report(self.model))}

    def profile(self) -> dict[str, Any]:
        with torch.profiler.profile() as profile:
            self.step()
        return {"text": profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=25)}


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr  # A user's model may print.
    trainer = Trainer(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        question, *arguments = line.split()
        print(json.dumps(getattr(trainer, question)(*arguments)), file=answers, flush=True)
