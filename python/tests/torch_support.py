"""What the tests of `accelerate` share."""

import copy

import torch
import transformers
from torch import nn

import lowprec.torch

BF16, FP32 = torch.bfloat16, torch.float32
VOCABULARY = 4096  # the least that the fused loss takes


class Call(nn.Module):
    """A module around a function. Its parameter keeps the guards of weights that are arguments."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.keeper = nn.Parameter(torch.zeros(()))

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def accelerated(model, **options):
    """An accelerated copy."""
    return lowprec.torch.accelerate(copy.deepcopy(model), **options)


def ran(model):
    return {each.operation for each in lowprec.torch.report(model) if each.is_accelerated}


def reasons(model):
    return " | ".join(each.reason for each in lowprec.torch.report(model) if each.reason)


def flat(tensors):
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return torch.cat([each.detach().double().flatten() for each in tensors])


def distance(found, expected):
    """Relative to the norm of what is expected."""
    found, expected = flat(found), flat(expected)
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def gradients(model, loss):
    """Those of `loss(model)`, by the names of the parameters."""
    model.zero_grad()
    loss(model).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def gradient_distance(model, reference, loss):
    found, expected = gradients(model, loss), gradients(reference, loss)
    assert found.keys() == expected.keys()
    return distance(found.values(), expected.values())


def with_input_gradients(function, *inputs):
    """The result, and the gradient of each input for a fixed gradient of that result."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(y.dtype)
    return y, *torch.autograd.grad(y, inputs, dy)


def llama(**options):
    """It is just large enough for every kernel to take its operations."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {"vocab_size": VOCABULARY, "tie_word_embeddings": True, "use_cache": False}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes | heads | settings | options)
    )


def tokens(seed=0, shape=(4, 64)):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def language_loss(model, seed=0):
    return model(tokens(seed), labels=tokens(seed)).loss
