"""Brings a parameter's optimizer state into the form that a step needs.

The state has PyTorch's keys. Between two steps, a user may load it from anywhere, or change the
parameter's type, device or memory format. So nothing is assumed of it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from . import _optimizers

State = dict[str, Any]
# By its key, the axis over which each moment is averaged. None means a value for each weight.
Moments = Mapping[str, int | None]

# The key and the type of what each update keeps beside a 16-bit weight. All start as zeros: the
# kernels replace a master that does not round to its weight.
UPDATES: dict[str, dict[str, torch.dtype]] = {
    "master_copy": {"master": torch.float32},
    "split_master": {"lower_bits": torch.int16},
    "kahan": {"compensation": torch.bfloat16},
    "stochastic_update": {},
    "direct_update": {},
}
EXTRAS = frozenset(key for extra in UPDATES.values() for key in extra)
STATES = {"float": torch.float32, "bfloat16": torch.bfloat16, "block8": torch.uint8}
NARROW_TYPES = (torch.bfloat16, torch.float16)


class KernelForm:
    """The state as our kernels take it. `keys` are in the order of `Batch.add`."""

    def __init__(self, group: Mapping[str, Any], dtype: torch.dtype, moments: Moments) -> None:
        self.extra = UPDATES[group["update"]] if dtype in NARROW_TYPES else {}
        self.moments = moments
        self.moment_type = STATES[group["state"]]
        self.has_codes = self.moment_type == torch.uint8 and bool(moments)
        self.keys = ["step", *self.extra, *moments] + (["strides"] if self.has_codes else [])

    def impose(self, state: State, weights: Tensor) -> None:
        """Creates what is missing, and converts the rest. The weights must be dense."""
        # A float32 would stop counting at 2^24, and every later step would draw the same noise.
        state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.float64, device="cpu")
        for key in EXTRAS.difference(self.extra):
            state.pop(key, None)
        for key, dtype in self.extra.items():
            state[key] = laid_out_like(weights, state.get(key), dtype)
        if self.has_codes:
            self._impose_codes(state, weights)
        elif self.moments:
            _decode(state, weights.shape)
            for key, axis in self.moments.items():
                pattern = weights if axis is None else _averaged_over(axis, weights)
                state[key] = laid_out_like(pattern, state.get(key), self.moment_type)

    def _impose_codes(self, state: State, weights: Tensor) -> None:
        # Codes follow the order of the weights in memory, which "strides" records.
        if "strides" in state and tuple(state["strides"].tolist()) != weights.stride():
            _decode(state, weights.shape)
        for key in self.moments:
            moment = state.get(key)
            if moment is None or moment.dtype != torch.uint8:
                state[key] = _encoded(moment, weights)
        state["strides"] = weights.new_tensor(weights.stride(), dtype=torch.int64)


def for_pytorch(state: State, weights: Tensor, counts_on_device: bool) -> State:
    """Returns the count and the moments as PyTorch's own step over `weights` takes them."""
    plain = {key: value for key, value in state.items() if key not in EXTRAS}
    _decode(plain, weights.shape)
    for key, value in plain.items():
        if key == "step" and counts_on_device:
            plain[key] = value.to(weights.device, torch.float32)
        elif key != "step" and isinstance(value, Tensor):
            plain[key] = value.to(weights.device, weights.dtype)
    return plain


def laid_out_like(pattern: Tensor, tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns `tensor`, or else zeros, with the strides of `pattern`. It copies only if it must."""
    if tensor is None:
        return _empty_like(pattern, dtype).zero_()
    if tensor.shape != pattern.shape:
        raise RuntimeError(
            f"a gradient or the optimizer's state has the shape {list(tensor.shape)}, "
            f"but its parameter needs {list(pattern.shape)}"
        )
    tensor = tensor.to_dense()
    if tensor.is_cpu and tensor.dtype == dtype and tensor.stride() == pattern.stride():
        return tensor
    return _empty_like(pattern, dtype).copy_(tensor)


def _empty_like(dense: Tensor, dtype: torch.dtype) -> Tensor:
    # Neighbouring arrays of exactly 128 MiB evict each other from the L1 cache of AMD's cores,
    # which makes a step take half as long again. A few spare pages set them apart.
    spare = 4096 if dense.numel() * dtype.itemsize == 2**27 else 0
    memory = dense.new_empty(dense.numel() + spare, dtype=dtype)
    return memory.as_strided_(dense.shape, dense.stride())


def _averaged_over(axis: int, weights: Tensor) -> Tensor:
    shape = list(weights.shape)
    shape[axis] = 1
    return weights.new_empty(shape)


def _encoded(moment: Tensor | None, weights: Tensor) -> Tensor:
    codes = weights.new_zeros(_optimizers.block8_bytes(weights.numel()), dtype=torch.uint8)
    if moment is not None:
        values = laid_out_like(weights, moment, torch.bfloat16).as_strided([weights.numel()], [1])
        _optimizers.encode_block8(to_dlpack(codes), to_dlpack(values))
    return codes


def _decode(state: State, shape: torch.Size) -> None:
    """Replaces any block8 moments with bfloat16 ones, which hold them exactly."""
    if "strides" not in state:
        return
    for key, codes in state.items():
        if isinstance(codes, Tensor) and codes.dtype == torch.uint8:
            values = torch.empty(shape.numel(), dtype=torch.bfloat16, device="cpu")
            _optimizers.decode_block8(to_dlpack(codes.cpu()), to_dlpack(values))
            state[key] = values.as_strided(shape, state["strides"].tolist())
    del state["strides"]
