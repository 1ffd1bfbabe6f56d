"""Which tensors the kernels take, and how those reach them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from . import _kernels, _threads

_threads.lend_to(_kernels.use_torch_threads)

# The reasons for leaving a call to PyTorch that several operations share.
TOO_SMALL = "it is too small to gain"
NOT_ON_CPU = "its tensors are not on the CPU"
OTHER_TYPE = "its tensors are not all float32 or all bfloat16"
OTHER_SHAPE = "the kernel does not take these shapes"
NO_FASTER = "PyTorch is as fast for this shape on this CPU"

HAS_BFLOAT16 = _kernels.multiplies_bfloat16()
# PyTorch's bfloat16 products use Intel's matrix unit, which has four times the peak of VNNI's int8.
HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))

KERNEL_TYPES = (torch.float32, torch.bfloat16)
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)

Gradients = tuple[Tensor | None, ...]


def obstacle_in(tensor: Tensor) -> str | None:
    """Why a kernel cannot read this tensor's memory."""
    if type(tensor) not in _PLAIN_CLASSES:
        return "it has a subclass of Tensor"
    if not tensor.is_cpu:
        return NOT_ON_CPU
    if tensor.layout is not torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return "it has a sparse, nested or batched tensor"
    if tensor.is_neg() or tensor._is_zerotensor():
        return "it has a tensor whose values are not in its memory"
    return None


def product_type(first: Tensor, *others: Tensor | None) -> torch.dtype | None:
    """The type in which PyTorch would multiply these, if the kernels have it."""
    types = {each.dtype for each in (first, *others) if each is not None}
    if not types.issubset(KERNEL_TYPES):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.bfloat16 if torch.get_autocast_dtype("cpu") is torch.bfloat16 else None
    return first.dtype if len(types) == 1 else None


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Each kernel evicts the interpreter from the cache, so even a `to` that does nothing is slow.
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def run(kernel: Callable[..., Any], *arguments: object) -> Any:
    return kernel(*[to_dlpack(each) if isinstance(each, Tensor) else each for each in arguments])


def draw_seed() -> int:
    """It comes from PyTorch's generator, which `manual_seed` sets and checkpointing rewinds."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def needs_formula(dy: Tensor) -> bool:
    """Whether a backward must be made of PyTorch's operations, as for a second derivative."""
    return (
        torch.is_grad_enabled()
        or torch.autograd.forward_ad._current_level >= 0
        or obstacle_in(dy) is not None
    )


def formula_gradients(
    formula: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    are_needed: Sequence[bool],
    dy: Tensor,
) -> Gradients:
    """The gradients of `formula(*inputs)`, which can be differentiated again."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through an alias, an input's gradient leaves out what reaches it by way of another input.
        aliases = [None if each is None else each.view_as(each) for each in inputs]
        y = formula(*aliases).to(dy.dtype)
        wanted = {i: each for i, each in enumerate(aliases) if each is not None and are_needed[i]}
        found = torch.autograd.grad(y, list(wanted.values()), dy, create_graph=keeps_graph)
    by_place = dict(zip(wanted, found, strict=True))
    return tuple(by_place.get(i) for i in range(len(are_needed)))
