"""PyTorch's optimizers, on lowprec's kernels.

Each takes the arguments of its namesake in `torch.optim`, and three more, which a parameter group
may also set:

- `update`: how a small step survives a 16-bit weight. The default keeps a float32 master.
- `state`: the type of the moments. "block8" takes one byte for each.
- `seed`: of stochastic rounding. `torch.manual_seed` has no effect on that, so that the ranks of
  DistributedDataParallel round alike.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import _optimizers
from ._optim_base import Group, Optimizer
from ._optim_state import Moments
from ._optimizers import Batch, Options

__all__ = ["SGD", "Adafactor", "Adam", "AdamW", "Muon"]

Update = Literal["master_copy", "split_master", "kahan", "stochastic_update", "direct_update"]
MomentType = Literal["float", "bfloat16", "block8"]


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with `update`, `state` and `seed`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        update: Update = "master_copy",
        state: MomentType = "float",
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            update,
            state,
            seed,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _batch(self, options: Options, group: Group) -> Batch | None:
        if group["dampening"] != 0 and group["momentum"] != 0:
            return None
        return _optimizers.sgd(
            options, group["lr"], group["momentum"], group["weight_decay"], bool(group["nesterov"])
        )

    def _moments(self, group: Group, rank: int) -> Moments:
        return {"momentum_buffer": None} if group["momentum"] != 0 else {}


class _AnyAdam(Optimizer):
    def _batch(self, options: Options, group: Group) -> Batch | None:
        if group["amsgrad"]:
            return None
        beta1, beta2 = group["betas"]
        decay = group["weight_decay"], bool(group["decoupled_weight_decay"])
        return _optimizers.adam(options, group["lr"], beta1, beta2, group["eps"], *decay)

    def _moments(self, group: Group, rank: int) -> Moments:
        return {"exp_avg": None, "exp_avg_sq": None}


class Adam(_AnyAdam, torch.optim.Adam):
    """`torch.optim.Adam`, with `update`, `state` and `seed`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        update: Update = "master_copy",
        state: MomentType = "float",
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            update,
            state,
            seed,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )


class AdamW(_AnyAdam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `update`, `state` and `seed`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        update: Update = "master_copy",
        state: MomentType = "float",
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            update,
            state,
            seed,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )


class Adafactor(Optimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, with `update` and `seed`. Its moments are always float32."""

    _is_elementwise = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        update: Update = "master_copy",
        state: Literal["float"] = "float",
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            update,
            state,
            seed,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
        )

    def _batch(self, options: Options, group: Group) -> Batch | None:
        lr, decay = group["lr"], group["weight_decay"]
        eps1, eps2 = group["eps"]
        return _optimizers.adafactor(
            options, lr, group["beta2_decay"], eps1, eps2, group["d"], decay
        )

    def _moments(self, group: Group, rank: int) -> Moments:
        return {"row_var": -1, "col_var": -2} if rank > 1 else {"variance": None}


class Muon(Optimizer, torch.optim.Muon):
    """`torch.optim.Muon`, with `update` and `seed`. Its momentum is always float32."""

    _is_elementwise = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        update: Update = "master_copy",
        state: Literal["float"] = "float",
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            update,
            state,
            seed,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def _batch(self, options: Options, group: Group) -> Batch | None:
        adjustment = _optimizers.MuonLr.__members__.get(group["adjust_lr_fn"] or "original")
        if adjustment is None or len(group["ns_coefficients"]) != 3:
            return None
        return _optimizers.muon(
            options,
            group["lr"],
            group["weight_decay"],
            group["momentum"],
            bool(group["nesterov"]),
            group["ns_coefficients"],
            group["eps"],
            group["ns_steps"],
            adjustment,
        )

    def _moments(self, group: Group, rank: int) -> Moments | None:
        return {"momentum_buffer": None} if rank == 2 else None
