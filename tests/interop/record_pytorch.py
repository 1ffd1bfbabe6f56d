"""Writes pytorch_runs.json, which pytorch_test.cpp compares with. It needs PyTorch."""

import json
import math
from pathlib import Path

import torch

STEPS = 200
SHAPES = {"matrix": [6, 5], "stack": [2, 3, 4], "vector": [7]}
RULES = {
    "sgd": (torch.optim.SGD, {"lr": 0.01}),
    "nesterov": (
        torch.optim.SGD,
        {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
    ),
    "adam": (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01}),
    "adafactor": (torch.optim.Adafactor, {}),
    "adafactor, tuned": (
        torch.optim.Adafactor,
        {"lr": 0.1, "beta2_decay": -0.5, "eps": (0.1, 0.7), "d": 1.1, "weight_decay": 0.05},
    ),
}


def ripple(step, shape):
    values = [((i * 37 + step * 11) % 29 - 9) / 16 for i in range(math.prod(shape))]
    return torch.tensor(values).reshape(shape)


def train(rule, settings):
    """The vector has a group of its own, and the stack has no gradient in each third step."""
    w = {name: ripple(0, shape).requires_grad_() for name, shape in SHAPES.items()}
    own = {"params": [w["vector"]], "lr": 0.003, "weight_decay": 0.2}
    optimizer = rule([{"params": [w["matrix"], w["stack"]]}, own], **settings)
    for step in range(1, STEPS + 1):
        for name, shape in SHAPES.items():
            sits_out = name == "stack" and step % 3 == 1
            w[name].grad = None if sits_out else w[name].detach() / 2 + ripple(step, shape)
        optimizer.step()
    return {name: each.flatten().tolist() for name, each in w.items()}


def scale(overflows):
    w = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    scaler = torch.amp.GradScaler("cpu", 1000, 1.75, 0.625, 4)
    scales = []
    for mark in overflows:
        optimizer.zero_grad()
        scaler.scale(w.sum() * (math.inf if mark == "x" else 1e-6)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return {"overflows": overflows, "scales": scales}


def main():
    runs = {name: train(*rule) for name, rule in RULES.items()}
    runs["scaler"] = scale("".join("x" if i * i % 23 < 2 else "." for i in range(STEPS)))
    runs["version"] = torch.__version__
    lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    Path(__file__).with_name("pytorch_runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
