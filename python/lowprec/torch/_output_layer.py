"""The output layer of a language model, fused with its loss.

The layer returns deferred logits. If `cross_entropy` is the first to want them, it runs the fused
kernel, and its backward hands the layer a deferred gradient. So neither is ever computed in a usual
step, and yet both are there for whoever reads, changes or hooks them.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _current_graph_task_id

from . import _kernels, _linear
from ._deferred import ALIASES, AXIS_VIEWS, COPIES, RESHAPES, Deferred, Memory, aten
from ._kernels import Guard, Matmul, Pass, SavedLoss
from ._operands import (
    Gradients,
    draw_seed,
    formula_gradients,
    needs_formula,
    obstacle_in,
    run,
)
from ._site import Outcome, Product, Settings, Site, may_be_checkpointed

_MIN_CLASSES = 4096
_LOSS = "linear_cross_entropy"


def is_one(site: Site, classes: int, width: int) -> bool:
    return classes in site.settings.vocabularies and classes >= max(_MIN_CLASSES, 4 * width + 1)


def logits(site: Site, guard: Guard, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A logit's error is exponentiated, so int8 is too coarse for those that are read.
    dense = Product(Matmul.block_int16 if site.matmul is Matmul.block_int8 else site.matmul, guard)
    trains = any(each is not None and each.requires_grad for each in (x, weight, bias))
    if not trains or not torch.is_grad_enabled() or may_be_checkpointed():
        site.ran("logits", dense)
        return _linear.apply(dense, x, weight, bias)
    site.outcomes.add(None)
    operands = [_snapshot(each, x.dtype) for each in (x, weight, bias)]
    layer = _Layer(site.settings, Product(site.matmul, guard), dense, *operands)
    return _OutputLayer.apply(x, weight, bias, layer)


def _snapshot(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """Loops read their logits after the optimizer's step, and must find those of the forward."""
    if tensor is None:
        return None
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass(eq=False)
class _Layer:
    """One forward of the output layer."""

    settings: Settings
    fused: Product
    dense: Product
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    def compute_logits(self) -> Tensor:
        # As an evaluation, so that a look at the logits leaves no trace in the run.
        self.settings.outcomes[Outcome("logits", None, *self.dense)] = None
        return _linear.forward(self.dense, Pass.evaluation, self.x, self.weight, self.bias)


class Logits(Deferred):
    """Its origin is the layer, and a tensor that says which of the layer's rows each logit is in.

    That tensor has the shape of the logits, and a stride of 0 along the classes.
    """

    origin: tuple[_Layer, Tensor]

    def origin_after(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> object:
        layer, rows = self.origin
        classes = len(layer.weight)
        if func in AXIS_VIEWS:
            rows = func(rows, *args, **kwargs)
        elif func in RESHAPES:
            if _class_axis(rows, classes) != rows.ndim - 1 or result.shape[-1] != classes:
                return None
            rows = rows[..., 0].reshape(*result.shape[:-1], 1).expand(result.shape)
        else:
            assert func in ALIASES or func in COPIES
        return None if _class_axis(rows, classes) is None else (layer, rows)

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and isinstance(args[0], Logits) and args[0].is_unread():
            layer, _ = args[0].origin
            with torch._C.DisableTorchFunction():
                result = _cross_entropy(*args, **kwargs)
            if not isinstance(result, str):
                layer.settings.outcomes[Outcome(_LOSS, None, layer.fused.matmul)] = None
                return result
            layer.settings.outcomes[Outcome(_LOSS, result)] = None
        return super().__torch_function__(func, types, args, kwargs)


def _class_axis(rows: Tensor, classes: int) -> int | None:
    axes = list(zip(rows.shape, rows.stride(), strict=True))
    return axes.index((classes, 0)) if rows.numel() > 0 and (classes, 0) in axes else None


class _LogitGradient(Deferred):
    """It stays deferred only on autograd's own way back to the layer, which undoes every view.

    Its origin is the fused loss, a factor, and the number of that backward pass.
    """

    deferrable = {*Deferred.deferrable, aten.slice_backward.default, aten.select_backward.default}  # noqa: RUF012
    is_computed_for_python = True
    origin: tuple["_Loss", float, int]


class _OutputLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: _Layer) -> Any:
        _linear.save(ctx, layer.dense, x, weight)
        ctx.layer = weakref.ref(layer)
        like = x.new_empty((*x.shape[:-1], len(weight)), device="meta")
        rows = torch.arange(x.shape[:-1].numel(), device="cpu").view(*x.shape[:-1], 1)
        return Logits(like, Memory(layer.compute_logits), (layer, rows.expand(like.shape)))

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Gradients:
        if isinstance(dy, _LogitGradient):
            if dy.is_unread():
                loss, factor, task = dy.origin
                if loss.layer is ctx.layer() and task == _current_graph_task_id():
                    return *loss.gradients(factor, *ctx.needs_input_grad[:3]), None
            dy = dy.materialise().view_as(dy)
        return _linear.backward(ctx, dy)


def _cross_entropy(
    input: Logits,
    target: Tensor,
    weight: Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
) -> Tensor | str:
    layer, rows = input.origin
    classes = len(layer.weight)
    if (
        weight is not None
        or reduction not in ("mean", "sum")
        or (size_average, reduce) != (None, None)
    ):
        return "the fused loss has only a mean or a sum, without class weights"
    if may_be_checkpointed() or torch._C._len_torch_dispatch_stack() > 0:
        return "it is checkpointed, or under a dispatch mode"
    are_labels = (
        isinstance(target, Tensor) and not obstacle_in(target) and target.dtype is torch.long
    )
    if not are_labels or _class_axis(rows, classes) != 1 or target.shape != rows[:, 0].shape:
        return "its target is not one label for each row of logits"
    counted = target[target != ignore_index]
    if len(counted) == 0 or counted.min() < 0 or counted.max() >= classes:
        return "its labels are all ignored, or one is out of range"
    if not 0 <= label_smoothing <= 1:
        return "its smoothing is out of range"

    # The kernel takes all rows of the layer, and skips those that were sliced off as ignored.
    labels = target.new_full(layer.x.shape[:-1], ignore_index)
    labels.view(-1)[rows[:, 0]] = target
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = _Loss(layer, target.clone(), options, len(counted) if reduction == "sum" else 1)
    operands = layer.x, layer.weight, layer.bias, labels, ignore_index, label_smoothing, draw_seed()
    run(_kernels.linear_cross_entropy, *layer.fused, loss.saved, *operands)
    dtype = torch.float32 if torch.is_autocast_enabled("cpu") else input.dtype
    return _FusedLoss.apply(input.to(dtype, copy=True), loss)


class _Loss:
    """One forward of the fused kernel."""

    def __init__(self, layer: _Layer, target: Tensor, options: dict[str, Any], count: int) -> None:
        self.layer, self.target, self.options = layer, target, options
        self.count = count  # that turns the kernel's mean into the reduction
        self.saved = SavedLoss()

    def formula(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.target, **self.options) * self.count

    def gradients(self, factor: float, *are_needed: bool) -> Gradients:
        x, weight, bias = self.layer.x, self.layer.weight, self.layer.bias
        found = tuple(
            torch.empty_like(each) if each is not None and is_needed else None
            for each, is_needed in zip((x, weight, bias), are_needed, strict=True)
        )
        guard, scale = self.layer.fused.guard, factor * self.count
        run(_kernels.linear_cross_entropy_backward, guard, self.saved, scale, x, weight, *found)
        return found


class _FusedLoss(torch.autograd.Function):
    """Its input is a copy of the logits that nobody else can read or change."""

    @staticmethod
    def forward(ctx: Any, logits: Any, loss: _Loss) -> Tensor:
        # Autograd frees the saved tensors after the backward, and so the kernel's memory with them.
        logits.loss = loss
        ctx.save_for_backward(logits)
        return torch.tensor(loss.saved.mean * loss.count, dtype=logits.dtype, device="cpu")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (logits,) = ctx.saved_tensors
        loss = logits.loss
        if needs_formula(dy) or not dy.isfinite() or not logits.is_unread():
            return formula_gradients(loss.formula, (logits,), ctx.needs_input_grad, dy)
        factor, compute_logits = float(dy), logits.memory.contents
        like = torch.empty(logits.shape, dtype=logits.dtype, device="meta")

        def compute_gradient() -> Tensor:
            values = compute_logits().requires_grad_()
            (found,) = formula_gradients(loss.formula, (values,), (True,), dy.new_tensor(factor))
            assert found is not None
            return found.contiguous()

        origin = loss, factor, _current_graph_task_id()
        return _LogitGradient(like, Memory(compute_gradient), origin), None
