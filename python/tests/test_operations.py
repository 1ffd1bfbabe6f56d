"""Single operations against PyTorch's, in the cases that its own samples leave out."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import (
    BF16,
    FP32,
    Call,
    accelerated,
    distance,
    llama,
    ran,
    reasons,
    with_input_gradients,
)

import lowprec
import lowprec.torch

sdpa = F.scaled_dot_product_attention
needs_int8 = pytest.mark.skipif(
    lowprec.instruction_set() == "portable", reason="this instruction set has no int8 unit"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compare(function, inputs, tolerance, matmul="as_stored"):
    module = lowprec.torch.accelerate(Call(function), matmul=matmul)
    pairs = with_input_gradients(module, *inputs), with_input_gradients(function, *inputs)
    for found, expected in zip(*pairs, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert distance(found, expected) <= tolerance
    return module


@needs_int8
@pytest.mark.parametrize(
    "matmul, least, most", [("block_int8", 3e-3, 0.02), ("block_int16", 1e-5, 2e-3)]
)
def test_a_linear_layer_takes_the_arithmetic_that_it_is_given(matmul, least, most):
    layer, x = nn.Linear(256, 384), torch.randn(4, 100, 256)
    fast = accelerated(layer, matmul=matmul)
    pairs = zip(with_input_gradients(fast, x), with_input_gradients(layer, x), strict=True)
    assert all(least < distance(*each) < most for each in pairs)
    assert [each.matmul for each in lowprec.torch.report(fast)] == [matmul]


@needs_int8
def test_the_guard_keeps_an_unscaled_feature_out_of_int8():
    layer, x = nn.Linear(256, 256), torch.randn(512, 256) + 100
    fast = accelerated(layer)
    assert distance(fast(x) - layer(x).mean(0), layer(x) - layer(x).mean(0)) < 0.01
    assert lowprec.torch.report(fast)[0].guarded == ("forward", "weight gradient")
    assert "as stored for the forward" in repr(lowprec.torch.report(fast))


def test_a_product_of_two_activations_stays_exact():
    assert not ran(compare(torch.matmul, torch.randn(2, 256, 256), 0, "block_int8"))


QUERY, KEY = torch.arange(64)[:, None], torch.arange(64)
LENGTHS = torch.tensor([64, 40, 1]).view(3, 1, 1, 1)
DOCUMENT = torch.bucketize(KEY, torch.tensor([9, 10, 50]))
CAUSAL = KEY <= QUERY
MASKS = {
    "everything": torch.ones(64, 64, dtype=torch.bool),
    "causal": CAUSAL,
    "right padding": KEY < LENGTHS,
    "left padding": CAUSAL & (KEY >= 64 - LENGTHS),  # Its first queries see nothing.
    "holes": (KEY % 3 != 1).expand(64, 64),
    "causal window": CAUSAL & (QUERY - KEY < 10),
    "window": ((QUERY - KEY).abs() < 10) & (KEY < LENGTHS),
    "documents": CAUSAL & (DOCUMENT[:, None] == DOCUMENT),
    "after a cache": KEY <= QUERY + 5,
    "repeated for each head": CAUSAL.repeat(3, 4, 1, 1),
}


@pytest.mark.parametrize("kind", ["bool", "infinite"])
@pytest.mark.parametrize("name", MASKS)
def test_attention_takes_the_usual_masks(name, kind, any_size):
    mask = MASKS[name] if kind == "bool" else torch.where(MASKS[name], 0, -math.inf)
    inputs = torch.randn(3, 3, 4, 64, 32)
    assert ran(compare(partial(sdpa, attn_mask=mask), inputs, 1e-5)) == {"attention"}


@pytest.mark.parametrize(
    "mask, reason",
    [
        ((KEY - QUERY).abs() > 3, "not causal"),
        ((KEY + QUERY) % 2 == 0, "not causal"),
        (CAUSAL | (KEY < 8), "not causal"),
        (-(QUERY - KEY).abs().float(), "a bias"),
        (torch.stack([CAUSAL, CAUSAL, CAUSAL, KEY <= QUERY + 1]), "between heads"),
        (torch.where(MASKS["left padding"], 0, torch.finfo(FP32).min), "a finite bias"),
    ],
)
def test_any_other_mask_goes_to_pytorch(mask, reason, any_size):
    inputs = torch.randn(3, 3, 4, 64, 32)
    assert reason in reasons(compare(partial(sdpa, attn_mask=mask), inputs, 0))


def test_no_change_of_one_element_of_a_mask_goes_unnoticed(any_size):
    inputs = torch.randn(3, 3, 1, 64, 8)
    for usual in list(MASKS.values())[:-1]:
        for at in torch.randint(3 * 64 * 64, [20]):
            mask = usual.expand(3, 1, 64, 64).clone()
            mask.view(-1)[at] ^= True
            compare(partial(sdpa, attn_mask=mask), inputs, 1e-5)


@pytest.mark.parametrize("dtype, tolerance", [(FP32, 1e-5), (BF16, 0.02)])
@pytest.mark.parametrize("queries, keys", [(70, 70), (33, 90), (90, 33)])
def test_causal_attention_over_grouped_heads(queries, keys, dtype, tolerance, any_size):
    shapes = (2, queries, 6, 24), (2, keys, 2, 24), (2, keys, 2, 40)
    inputs = [torch.randn(each).to(dtype).transpose(1, 2) for each in shapes]
    function = partial(sdpa, is_causal=True, scale=0.3, enable_gqa=True)
    assert ran(compare(function, inputs, tolerance)) == {"attention"}


def test_attention_drops_the_same_weights_in_its_backward(any_size):
    module = lowprec.torch.accelerate(Call(partial(sdpa, dropout_p=0.25)), matmul="as_stored")
    q, k = torch.randn(2, 2, 3, 64, 64)
    v = torch.eye(64).repeat(2, 3, 1, 1)  # so that the result shows the weights
    found = with_input_gradients(module, q, k, v)
    kept = found[0] != 0
    assert float(kept.float().mean()) == pytest.approx(0.75, abs=0.015)
    expected = with_input_gradients(
        lambda q, k, v: (q @ k.mT / 8).softmax(-1) * kept / 0.75 @ v, q, k, v
    )
    assert max(map(distance, found, expected)) < 1e-4 and ran(module) == {"attention"}


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout(inplace):
    module = lowprec.torch.accelerate(nn.Dropout(0.25, inplace))
    x = torch.ones(100, 1000, requires_grad=True)
    given = x.clone()
    y = module(given)
    y.sum().backward()
    assert (y is given) == inplace and ran(module) == {"dropout"}
    assert y.unique().tolist() == pytest.approx([0, 4 / 3], rel=1e-4)
    assert float(y.detach().mean()) == pytest.approx(1, abs=0.01)
    assert torch.equal(x.grad, y) and not torch.equal(module(x.clone()), y)
    assert module.eval()(x) is x


@needs_int8
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "settings", [{"padding": 1}, {"stride": (2, 1)}, {"padding": "same", "dilation": 2}]
)
def test_a_convolution(settings, layout, any_size):
    x, weight = (torch.randn(each) for each in [(4, 64, 19, 22), (96, 64, 3, 3)])
    inputs = x.contiguous(memory_format=layout), weight, torch.randn(96)
    module = compare(partial(F.conv2d, **settings), inputs, 0.02, "block_int8")
    assert ran(module) == {"conv2d"} and module(*inputs).is_contiguous(memory_format=layout)


def rms(x, eps, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, eps: x * rms(x, eps))
    backward = staticmethod(lambda ctx, dy: (dy, None))


@pytest.mark.parametrize(
    "formula, is_rms_norm",
    [
        (lambda self, x: self.weight * (x * rms(x, self._eps)), True),
        (lambda self, x: x * rms(x.float(), self._eps) * (1.0 + self.weight), True),
        (lambda self, x: x * rms(x, self._eps, 0) * self.weight, False),
        (lambda self, x: x * rms(x, self._eps) * self.weight * 2, False),
        (lambda self, x: x * rms(x.detach(), self._eps) * self.weight, False),
        (lambda self, x: x * rms(x - x.mean(), self._eps) * self.weight, False),
        (lambda self, x: x * torch.no_grad()(rms)(x, self._eps) * self.weight, False),
        (lambda self, x: StraightThrough.apply(x, self._eps) * self.weight, False),
        (lambda self, x: x.half() * rms(x, self._eps) * self.weight, False),
    ],
)
def test_a_norm_is_known_by_its_operations(formula, is_rms_norm):
    module, x = type("OwnNorm", (nn.Module,), {"forward": formula})(), torch.randn(256, 256)
    module.weight = nn.Parameter(torch.randn(256))
    fast = accelerated(module)
    for module._eps in 0.5, 0.125:
        fast._eps = module._eps
        pairs = with_input_gradients(fast, x), with_input_gradients(module, x)
        assert max(map(distance, *pairs)) < 1e-6
    assert ran(fast) == ({"rms_norm"} if is_rms_norm else set())


def test_the_input_of_a_widening_norm_may_change_in_place():
    model, x = llama().model.norm.to(BF16), torch.randn(256, 256).to(BF16)
    fast = accelerated(model)
    pairs = (with_input_gradients(lambda x, f=f: (y := x * 1).add_(f(y)), x) for f in (fast, model))
    assert max(map(distance, *pairs)) < 0.01 and ran(fast) == {"rms_norm"}


def test_an_encoder_that_skips_its_padding_gives_zeros_there(any_size):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, batch_first=True), 1).eval()
    x, is_padding = torch.randn(3, 64, 32), ~MASKS["right padding"].view(3, 64)
    fast = accelerated(Call(encoder))
    with torch.no_grad():
        assert torch.equal(fast(x, None, is_padding), encoder(x, None, is_padding))


MATRIX, HEADS, IMAGES = torch.ones(256, 256), torch.ones(2, 4, 64, 32), torch.ones(4, 64, 16, 16)
FILTERS = torch.ones(64, 64, 3, 3)
INVALID = {
    "depths": lambda: F.linear(MATRIX, MATRIX[:, 1:]),
    "bias": lambda: F.linear(MATRIX, MATRIX, MATRIX[0, 1:]),
    "types": lambda: F.linear(MATRIX, MATRIX.to(BF16)),
    "type of a bias": lambda: F.linear(MATRIX, MATRIX, MATRIX[0].double()),
    "no tensor": lambda: F.linear(MATRIX, [1.0]),
    "scalar": lambda: F.linear(MATRIX[0, 0], MATRIX),
    "rank for mm": lambda: torch.mm(MATRIX[None], nn.Parameter(MATRIX)),
    "heads": lambda: sdpa(HEADS, HEADS[:, :2], HEADS[:, :2]),
    "groups of heads": lambda: sdpa(HEADS, HEADS[:, :3], HEADS[:, :3], enable_gqa=True),
    "widths": lambda: sdpa(HEADS, HEADS[..., 1:], HEADS),
    "mask": lambda: sdpa(HEADS, HEADS, HEADS, CAUSAL[1:]),
    "type of a mask": lambda: sdpa(HEADS, HEADS, HEADS, CAUSAL.long()),
    "rate": lambda: F.dropout(MATRIX, 1.5),
    "dropout in a leaf": lambda: F.dropout(nn.Parameter(MATRIX.clone()), inplace=True),
    "channels": lambda: F.conv2d(IMAGES[:, 1:], FILTERS),
    "small image": lambda: F.conv2d(IMAGES[..., :2], FILTERS),
    "stride": lambda: F.conv2d(IMAGES, FILTERS, stride=0),
    "padding": lambda: F.conv2d(IMAGES, FILTERS, padding="full"),
    "approximation": lambda: F.gelu(MATRIX, approximate="sigmoid"),
    "normalised shape": lambda: F.layer_norm(MATRIX, [255]),
    "gain": lambda: F.rms_norm(MATRIX, [256], MATRIX[0, 1:]),
    "eps": lambda: F.layer_norm(MATRIX, [256], eps="small"),
}


@pytest.mark.parametrize("name", INVALID)
def test_bad_input_raises_what_pytorch_raises(name, any_size):
    with pytest.raises(Exception) as expected:
        INVALID[name]()
    with pytest.raises(expected.type) as found:
        lowprec.torch.accelerate(Call(INVALID[name]))()
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_reaches_its_own_row(bad):
    x = torch.randn(512, 256)
    x[7, 3] = bad
    y = accelerated(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512)))(x)
    assert torch.equal(y.isfinite(), (torch.arange(512) != 7)[:, None].expand_as(y))


def test_another_device_is_left_to_pytorch():
    module = lowprec.torch.accelerate(nn.Linear(256, 256, device="meta"))
    assert module(torch.empty(512, 256, device="meta")).is_meta
    assert reasons(module) == "its tensors are not on the CPU"
