"""Writes pytorch_runs.json, which the files pytorch_test.cpp compare with.

It needs PyTorch, peft and torchao.
"""

import json
import math
from pathlib import Path

import peft
import torch
from torch.nn import functional
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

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


def passes(function, *shapes):
    """The output, and the gradient of each input, with ripples for the inputs and for dy."""
    inputs = [(2 * ripple(i + 1, shape)).requires_grad_() for i, shape in enumerate(shapes)]
    y = function(*inputs)
    y.backward(ripple(9, y.shape) if y.dim() > 0 else None)
    return [each.flatten().tolist() for each in [y.detach(), *(x.grad for x in inputs)]]


def attention(x):
    q, k, v = x.view(2, 5, 3, 2, 3).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return attended.transpose(1, 2).reshape(10, 6)


def layers():
    mean, variance = torch.zeros(3), torch.ones(3)

    def batch_norm(training):
        return lambda x, w, b: functional.batch_norm(x, mean, variance, w, b, training)

    def pool(x):
        return functional.avg_pool2d(x.permute(0, 3, 1, 2), (3, 2), (2, 1), 1).permute(0, 2, 3, 1)

    indices = torch.tensor([3, 0, 3, 1, 3])
    return {
        "gelu": passes(functional.gelu, [29]),
        "softmax": passes(lambda x: x.softmax(-1), [2, 19]),
        "layer_norm": passes(
            lambda x, w, b: functional.layer_norm(x, [19], w, b), [2, 19], [19], [19]
        ),
        "batch_norm": passes(batch_norm(True), [7, 3], [3], [3]),
        "batch_norm, evaluating": passes(batch_norm(False), [7, 3], [3], [3]),
        "attention": passes(attention, [10, 18]),
        "avg_pool2d": passes(pool, [1, 4, 3, 2]),
        "embedding": passes(lambda w: functional.embedding(indices, w), [4, 3]),
        "mean_squared_error": passes(lambda x: functional.mse_loss(x, ripple(5, [3, 4])), [3, 4]),
        "residual": passes(lambda x: x + functional.gelu(x), [11]),
    }


def llama_layers():
    def rotary(x):
        angles = torch.arange(2.0, 5.0)[:, None] / 100 ** (torch.arange(0, 6, 2) / 6)
        x = x.view(2, 3, 3, 2, 3)
        turns = torch.polar(torch.ones(3, 1, 3), angles[:, None])
        turned = torch.complex(x[:, :, :2, 0], x[:, :, :2, 1]) * turns
        turned = torch.stack([turned.real, turned.imag], 3)
        return torch.cat([turned, x[:, :, 2:]], 2).view(6, 18)

    def attend(q, k, v, **options):
        q, k, v = (x.unflatten(0, (2, -1)).unflatten(2, (-1, 3)).transpose(1, 2) for x in (q, k, v))
        y = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        return y.transpose(1, 2).flatten(2).flatten(0, 1)

    padding = torch.tensor([[0, 1, 1], [1, 1, 0]]).bool()[:, None, None]
    labels = torch.tensor([3, 7, 0, 4, 7])

    def cross_attend(*qkv):
        """In double, because PyTorch's own dk in fp32 is further off than the tests allow."""
        return attend(*(x.double() for x in qkv), attn_mask=padding, scale=0.75).float()

    def loss(logits):
        return functional.cross_entropy(logits, labels, ignore_index=7, label_smoothing=0.25)

    def tied(w, b):
        x = functional.embedding(torch.tensor([1, 4, 1, 2, 0]), w, padding_idx=2)
        return loss(functional.linear(x, w, b))

    return {
        "rms_norm": passes(lambda x, w: functional.rms_norm(x, [19], w, 0.01), [2, 19], [19]),
        "silu": passes(functional.silu, [29]),
        "gelu_tanh": passes(lambda x: functional.gelu(x, approximate="tanh"), [29]),
        "swiglu": passes(lambda x: functional.silu(x[:, :19]) * x[:, 19:], [2, 38]),
        "rotary_embedding": passes(rotary, [6, 18]),
        "grouped attention": passes(
            lambda x: attend(
                *x.split([12, 6, 6], 1), attn_mask=padding & torch.ones(3, 3).tril().bool()
            ),
            [6, 24],
        ),
        "cross attention": passes(cross_attend, [4, 6], [6, 3], [6, 3]),
        "cross_entropy": passes(loss, [5, 5]),
        "tied head": passes(tied, [5, 3], [5]),
    }


def muon(shape, **settings):
    """Gradients of full rank, because rounding errors decide the directions that have none."""
    w = ripple(0, shape).requires_grad_()
    optimizer = torch.optim.Muon([w], **settings)
    for step in range(1, 21):
        w.grad = w.detach() / 2 + ripple(step, shape) + 3 * torch.eye(*shape)
        optimizer.step()
    return w.flatten().tolist()


def lora():
    """Two projections of one input, which lowprec joins."""
    net = torch.nn.ModuleDict({"q": torch.nn.Linear(6, 4), "k": torch.nn.Linear(6, 3)})
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["q", "k"])
    peft.inject_adapter_in_model(config, net)

    def joined(x, a, b):
        shares = zip(
            ripple(5, [7, 6]).split(4), ripple(6, [7]).split(4), a.split(2), b.split(4), strict=True
        )
        names = ("base_layer.weight", "base_layer.bias")
        names += ("lora_A.default.weight", "lora_B.default.weight")
        outputs = [
            torch.func.functional_call(layer, dict(zip(names, share, strict=True)), x)
            for layer, share in zip(net.values(), shares, strict=True)
        ]
        return torch.cat(outputs, 1)

    return passes(joined, [5, 6], [4, 6], [7, 2])


def nvfp4():
    x = ripple(1, [4, 32]) * (ripple(2, [4, 32]) + 0.01) * torch.tensor([[1], [37], [0.03], [5]])
    scale = per_tensor_amax_to_scale(x.abs().max())
    rounded = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)
    return [x.flatten().tolist(), rounded.flatten().tolist()]


def main():
    runs = {name: train(*rule) for name, rule in RULES.items()} | layers() | llama_layers()
    runs["scaler"] = scale("".join("x" if i * i % 23 < 2 else "." for i in range(STEPS)))
    runs["muon"] = muon([9, 5], lr=0.02)
    tuned = {"momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    runs["muon, tuned"] = muon([4, 19], lr=0.02, weight_decay=0.3, ns_steps=3, **tuned)
    runs |= {"lora": lora(), "nvfp4": nvfp4()}
    runs["version"] = torch.__version__
    lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    Path(__file__).with_name("pytorch_runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
