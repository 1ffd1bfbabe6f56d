"""Each intercepted operation on PyTorch's own samples, the invalid ones too."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_support import BF16, FP32, Call, ran

import lowprec.torch

pytestmark = pytest.mark.usefixtures("any_size")

OPERATIONS = {
    "nn.functional.linear": "linear",
    "addmm": None,  # Each of its samples has a matrix for a bias, or factors.
    "matmul": "linear",
    "mm": "linear",
    "nn.functional.conv2d": "conv2d",
    "nn.functional.scaled_dot_product_attention": "attention",
    "nn.functional.multi_head_attention_forward": "linear",
    "nn.functional.dropout": "dropout",
    "nn.functional.gelu": "gelu",
    "nn.functional.silu": "silu",
    "nn.functional.layer_norm": "layer_norm",
    "nn.functional.rms_norm": "rms_norm",
}
INFOS = [each for each in op_db if each.name in OPERATIONS]


def results(function, sample):
    """The outputs, and then the gradients. Only a parameter counts as the weight of a product."""
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda each: torch.nn.Parameter(each.detach(), each.requires_grad),
        ((sample.input, *sample.args), sample.kwargs),
    )
    leaves = [each for each in tree_leaves((args, kwargs)) if getattr(each, "requires_grad", 0)]
    outputs = [each for each in tree_leaves(function(*args, **kwargs)) if each is not None]
    dy = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(0))
    return *outputs, *torch.autograd.grad(outputs[0], leaves, dy.to(BF16), allow_unused=True)


def is_random(info, sample):
    if info.name.endswith("dropout"):
        return sample.kwargs.get("training", True) and 0 < sample.kwargs.get("p", 0.5) < 1
    if info.name.endswith("multi_head_attention_forward"):
        return sample.args[9] > 0
    return sample.kwargs.get("dropout_p", 0) > 0


@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float64])
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_samples(info, dtype):
    # A convolution that multiplies as stored is left to PyTorch.
    is_integer = info.name.endswith("conv2d")
    matmul = "block_int16" if is_integer else "as_stored"
    module = lowprec.torch.accelerate(Call(info.op), matmul=matmul)
    tolerance = 0.04 if dtype is BF16 else 2e-3 if is_integer else 1e-4
    for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
        if info.name.endswith("multi_head_attention_forward"):
            # Its samples have scores in the thousands, where one rounding picks another key.
            sample = sample.transform(
                lambda t: (t / 8).requires_grad_() if torch.is_tensor(t) else t
            )
        pairs = zip(results(module, sample), results(info.op, sample), strict=True)
        for found, expected in pairs:
            if expected is None or expected.numel() == 0 or is_random(info, sample):
                torch.testing.assert_close(found, expected, rtol=0, atol=torch.inf)
            else:
                atol = tolerance * max(1, float(expected.detach().nan_to_num().abs().max()))
                torch.testing.assert_close(found, expected, rtol=0, atol=atol, equal_nan=True)
    operation = None if dtype is torch.float64 else OPERATIONS[info.name]
    assert operation in ran(module) if operation else not ran(module)


@pytest.mark.parametrize(
    "info", [each for each in INFOS if each.error_inputs_func], ids=lambda info: info.full_name
)
def test_invalid_samples(info):
    module = lowprec.torch.accelerate(Call(info.op))
    for error in info.error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            module(sample.input, *sample.args, **sample.kwargs)
