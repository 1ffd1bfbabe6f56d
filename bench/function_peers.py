"""PyTorch's counterpart of each function of ops/, on the inputs that bench/ops/ gives it.

Where PyTorch has one operator for a backward pass, that is called directly, because autograd would
add more time than a small input takes. Outputs are reused where an operator allows it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten

# By the name of lowprec's function.
Calls = dict[str, Callable[[], object]]
# It takes a shape, and `second=True` for the second operand's data.
Maker = Callable[..., torch.Tensor]


def through_autograd(
    name: str, function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], dy: Any = None
) -> Calls:
    tracked = [each.detach().requires_grad_() for each in inputs]
    y = function(*tracked)
    backward = partial(torch.autograd.grad, y, tracked, dy, retain_graph=True)
    return {name: partial(function, *tracked), f"{name}_backward": backward}


def indices(count: int, classes: int) -> torch.Tensor:
    return torch.arange(count) * 7919 % classes


def elementwise(make: Maker, *shape: int) -> Calls:
    a, b, y, sums = make(*shape), make(*shape, second=True), make(*shape), make(shape[1])
    return {
        "fill": partial(y.fill_, 1),
        "fill_uniform": partial(y.uniform_, -1, 1),
        "fill_normal": y.normal_,
        "transform": partial(torch.mul, a, b, out=y),
        "launch": partial(torch.sum, a, 1),
        "launch_ranges": partial(torch.mul, a, 2, out=y),
        "column_sums": partial(torch.sum, a, 0, out=sums),
    }


def reductions(make: Maker, *shape: int) -> Calls:
    x, y = make(*shape).flatten(), make(*shape, second=True).flatten()
    return {
        "sum": x.sum,
        "dot": partial(torch.dot, x, y),
        "norm": partial(torch.linalg.vector_norm, x),
        "sum double": partial(x.sum, dtype=torch.float64),
        "dot double": lambda: torch.dot(x.double(), y.double()),
        "norm double": partial(torch.linalg.vector_norm, x, dtype=torch.float64),
    }


def activations(make: Maker, *shape: int) -> Calls:
    x, dy, y = make(*shape), make(*shape, second=True), make(*shape)
    gelu_backward = partial(aten.gelu_backward.grad_input, dy, x, grad_input=y)
    return {
        "activate relu": partial(torch.clamp_min, x, 0, out=y),
        "activate gelu": partial(aten.gelu.out, x, out=y),
        "activate gelu_tanh": partial(aten.gelu.out, x, approximate="tanh", out=y),
        "activate silu": partial(aten.silu.out, x, out=y),
        "activate_backward relu": partial(
            aten.threshold_backward.grad_input, dy, x, 0, grad_input=y
        ),
        "activate_backward gelu": gelu_backward,
        "activate_backward gelu_tanh": partial(gelu_backward, approximate="tanh"),
        "activate_backward silu": partial(aten.silu_backward.grad_input, dy, x, grad_input=y),
    }


def swiglu(make: Maker, *shape: int) -> Calls:
    gate, up, dy = make(*shape), make(*shape, second=True), make(*shape, second=True)
    y, d_gate, d_up, saved = make(*shape), make(*shape), make(*shape), functional.silu(gate)

    def backward() -> None:
        torch.mul(dy, saved, out=d_up)
        aten.silu_backward.grad_input(torch.mul(dy, up, out=d_gate), gate, grad_input=d_gate)

    return {"swiglu": lambda: aten.silu.out(gate, out=y).mul_(up), "swiglu_backward": backward}


def softmax(make: Maker, *shape: int) -> Calls:
    x, dy = make(*shape), make(*shape, second=True)
    return {
        "softmax": partial(torch.softmax, x, 1),
        "softmax_backward": partial(torch._softmax_backward_data, dy, x.softmax(1), 1, x.dtype),
    }


def dropout(make: Maker, *shape: int) -> Calls:
    x, dx = make(*shape), make(*shape)
    saved = functional.dropout(torch.ones_like(x), 0.1)
    return {
        "dropout": partial(functional.dropout, x, 0.1),
        "dropout_backward": partial(torch.mul, x, saved, out=dx),
    }


def rotary(make: Maker, sequences: int, length: int, heads: int, width: int) -> Calls:
    """As transformers writes it. The backward is the turn by the opposite angles."""
    x = make(sequences, length, heads, width)
    frequencies = 10000 ** (-torch.arange(0, width, 2) / width)
    angles = torch.arange(length).outer(frequencies).repeat(1, 2)[:, None]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def turn(sines: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return (x * cos).addcmul_(torch.cat((-high, low), -1), sines)

    return {"rotary": partial(turn, sin), "rotary_backward": partial(turn, -sin)}


def layer_norm(make: Maker, rows: int, width: int) -> Calls:
    x, dy = make(rows, width), make(rows, width, second=True)
    weights = make(width), make(width, second=True)
    forward = partial(torch.native_layer_norm, x, [width], *weights, 1e-5)
    backward = partial(
        aten.native_layer_norm_backward, dy, x, [width], *forward()[1:], *weights, [True] * 3
    )
    return {"layer_norm": forward, "layer_norm_backward": backward}


def rms_norm(make: Maker, rows: int, width: int) -> Calls:
    return through_autograd(
        "rms_norm",
        lambda x, weight: functional.rms_norm(x, [width], weight, 1e-5),
        [make(rows, width), make(width)],
        make(rows, width, second=True),
    )


def batch_norm(make: Maker, pixels: int, channels: int) -> Calls:
    x, dy = (
        make(1, pixels, 1, channels, second=each).permute(0, 3, 1, 2) for each in (False, True)
    )
    weight, bias = make(channels).float(), make(channels, second=True).float()
    forward = partial(torch.native_batch_norm, x, weight, bias, None, None, True, 0.1, 1e-5)
    backward = partial(
        aten.native_batch_norm_backward,
        dy,
        x,
        weight,
        None,
        None,
        *forward()[1:],
        True,
        1e-5,
        [True] * 3,
    )
    return {"batch_norm": forward, "batch_norm_backward": backward}


def embedding(make: Maker, tokens: int, entries: int, width: int) -> Calls:
    table, dy, rows = (
        make(entries, width),
        make(tokens, width, second=True),
        indices(tokens, entries),
    )
    return {
        "embedding": partial(torch.index_select, table, 0, rows, out=make(tokens, width)),
        "embedding_backward": partial(aten.embedding_dense_backward, dy, rows, entries, -1, False),
    }


def pool2d(make: Maker, *shape: int) -> Calls:
    x = make(*shape).permute(0, 3, 1, 2)
    window = [3, 3], [2, 2], [1, 1]
    y, winners = aten.max_pool2d_with_indices(x, *window)
    dy = make(*y.permute(0, 2, 3, 1).shape, second=True).permute(0, 3, 1, 2)
    return {
        "max_pool2d": partial(aten.max_pool2d_with_indices, x, *window),
        "max_pool2d_backward": partial(
            aten.max_pool2d_with_indices_backward, dy, x, *window, [1, 1], False, winners
        ),
        "avg_pool2d": partial(functional.avg_pool2d, x, *window),
        "avg_pool2d_backward": partial(aten.avg_pool2d_backward, dy, x, *window, False, True, None),
    }


def mean_pool(make: Maker, sequences: int, length: int, width: int) -> Calls:
    x, dx = make(sequences, length, width), make(sequences, length, width)
    dy = make(sequences, 1, width, second=True)
    mask = torch.ones(sequences, length, 1, dtype=x.dtype)
    return {
        "mean_pool": lambda: torch.bmm(mask.mT, x) / mask.sum(1, keepdim=True),
        "mean_pool_backward": lambda: torch.mul(mask, dy / mask.sum(1, keepdim=True), out=dx),
    }


def attention(make: Maker, *shape: int) -> Calls:
    q, k, v, dy = (make(*shape, second=each).transpose(1, 2) for each in (False, True) * 2)
    attend = partial(functional.scaled_dot_product_attention, is_causal=True)
    return through_autograd("attention", attend, [q, k, v], dy)


def linear_inputs(make: Maker, rows: int, outputs: int, inputs: int) -> list[torch.Tensor]:
    return [make(rows, inputs), make(outputs, inputs, second=True) / 32, make(outputs)]


def linear(make: Maker, *shape: int) -> Calls:
    x, weight, bias = linear_inputs(make, *shape)
    dy = make(*shape[:2], second=True)
    return {
        "linear": partial(functional.linear, x, weight, bias),
        "linear_backward": lambda: (dy @ weight, dy.T @ x, dy.sum(0)),
    }


def linear_cross_entropy(make: Maker, *shape: int) -> Calls:
    labels = indices(shape[0], shape[1])
    return through_autograd(
        "linear_cross_entropy",
        lambda *inputs: functional.cross_entropy(functional.linear(*inputs), labels),
        linear_inputs(make, *shape),
    )


def cross_entropy(make: Maker, rows: int, classes: int) -> Calls:
    loss = partial(functional.cross_entropy, target=indices(rows, classes))
    return through_autograd("cross_entropy", loss, [make(rows, classes)])


def mean_squared_error(make: Maker, *shape: int) -> Calls:
    y, targets, dy = make(*shape), make(*shape, second=True), make(*shape)
    one, mean = torch.ones((), dtype=y.dtype), 1
    return {
        "mean_squared_error": partial(functional.mse_loss, y, targets),
        "mean_squared_error_backward": partial(
            aten.mse_loss_backward.grad_input, one, y, targets, mean, grad_input=dy
        ),
    }


# By the name of the forward.
FAMILIES: dict[str, Callable[..., Calls]] = {
    "activate": activations,
    "attention": attention,
    "avg_pool2d": pool2d,
    "batch_norm": batch_norm,
    "column_sums": elementwise,
    "cross_entropy": cross_entropy,
    "dot": reductions,
    "dropout": dropout,
    "embedding": embedding,
    "fill": elementwise,
    "fill_normal": elementwise,
    "fill_uniform": elementwise,
    "launch": elementwise,
    "launch_ranges": elementwise,
    "layer_norm": layer_norm,
    "linear": linear,
    "linear_cross_entropy": linear_cross_entropy,
    "max_pool2d": pool2d,
    "mean_pool": mean_pool,
    "mean_squared_error": mean_squared_error,
    "norm": reductions,
    "rms_norm": rms_norm,
    "rotary": rotary,
    "softmax": softmax,
    "sum": reductions,
    "swiglu": swiglu,
    "transform": elementwise,
}


def peer_of(work: str, make: Maker) -> Callable[[], object] | None:
    """`work` is like "softmax 32x256" or "activate gelu 32x256". Some functions have no peer."""
    name, _, shape = work.rpartition(" ")
    family = FAMILIES.get(name.split()[0].removesuffix("_backward"))
    return family(make, *map(int, shape.split("x")))[name] if family else None
