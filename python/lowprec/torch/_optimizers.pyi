"""The optimizers' kernels. Tensors arrive as DLPack capsules."""

import enum
from collections.abc import Sequence

def use_torch_threads(parallel_for: int, count_threads: int, /) -> None: ...

class Options:
    """What the parameters of a batch have in common, beside their rule."""

    def __init__(
        self,
        weight: str,
        update: str,
        state: str,
        seed: int,
        gradient_factor: float,
        has_float_gradients: bool,
        /,
    ) -> None: ...

class Batch:
    """One step over parameters of one group and one type."""

    def add(
        self, stream: int, weights: object, gradient: object, state: Sequence[object], /
    ) -> None:
        """Raises RuntimeError unless the kernels can take every tensor as it is."""

    def find_non_finite(self) -> int | None:
        """Returns the stream of the first parameter whose gradient is not finite."""

    def update(self) -> None: ...

class MuonLr(enum.Enum):
    original = 0
    match_rms_adamw = 1
    spectral_unclamped = 2

# Each of these four returns None for settings that the kernels do not take.
def sgd(
    options: Options, lr: float, momentum: float, weight_decay: float, nesterov: bool, /
) -> Batch | None: ...
def adam(
    options: Options,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    is_decoupled: bool,
    /,
) -> Batch | None: ...
def adafactor(
    options: Options,
    lr: float,
    beta2_decay: float,
    eps1: float | None,
    eps2: float,
    d: float,
    weight_decay: float,
    /,
) -> Batch | None: ...
def muon(
    options: Options,
    lr: float,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    ns_coefficients: Sequence[float],
    eps: float,
    ns_steps: int,
    adjust_lr_fn: MuonLr,
    /,
) -> Batch | None: ...
def block8_bytes(elements: int, /) -> int: ...
def encode_block8(codes: object, values: object, /) -> None: ...
def decode_block8(codes: object, values: object, /) -> None: ...
