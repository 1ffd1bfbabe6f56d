"""The kernels behind `accelerate`. Tensors arrive as DLPack capsules, by way of `_operands.run`."""

import enum
from collections.abc import Callable, Sequence

STATISTICS_FLOATS: int

class Matmul(enum.Enum):
    as_stored = 0
    block_int16 = 1
    block_int8 = 2

class Pass(enum.Enum):
    training = 0
    evaluation = 1
    recomputation = 2

class Guard:
    words: Sequence[int]
    def is_guarded(self, product: int, /) -> bool: ...

class MaskPattern:
    def __init__(self, is_causal: bool, /) -> None: ...
    @property
    def has_blind_query(self) -> bool: ...

class AttentionSettings:
    def __init__(
        self, mask: MaskPattern, scale: float, dropout: float, seed: int, may_take_bfloat16: bool, /
    ) -> None: ...
    @property
    def scale(self) -> float: ...
    def without_dropout(self) -> AttentionSettings: ...

class SavedLoss:
    @property
    def mean(self) -> float: ...
    @property
    def is_sparse(self) -> bool: ...

def use_torch_threads(parallel_for: int, count_threads: int, /) -> None: ...
def multiplies_bfloat16() -> bool: ...
def linear_takes_integers(
    matmul: Matmul, is_bfloat16: bool, rows: int, inputs: int, outputs: int, /
) -> bool: ...

linear: Callable[..., None]
linear_backward: Callable[..., None]
linear_cross_entropy: Callable[..., None]
linear_cross_entropy_backward: Callable[..., None]
conv2d_takes_integers: Callable[..., bool]
conv2d: Callable[..., None]
conv2d_backward: Callable[..., None]
recognise_mask: Callable[..., MaskPattern | None]
attention: Callable[..., None]
attention_backward: Callable[..., None]
dropout: Callable[..., None]
gelu: Callable[..., None]
gelu_backward: Callable[..., None]
gelu_tanh: Callable[..., None]
gelu_tanh_backward: Callable[..., None]
silu: Callable[..., None]
silu_backward: Callable[..., None]
norm: Callable[..., None]
norm_backward: Callable[..., None]
