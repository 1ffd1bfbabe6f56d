"""What an intercepted operation knows of the module that calls it."""

import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.function import FunctionCtx

from . import _guards
from ._kernels import Guard, Matmul, Pass

OWN_ATTRIBUTES = ("_call_impl", "__reduce_ex__", "_replicate_for_data_parallel")  # of a module
CALL_OF_MODULE = torch.nn.Module._wrapped_call_impl.__code__
_CHECKPOINTED = "it is in a checkpointed function or a Function, outside any module"


class Outcome(NamedTuple):
    operation: str
    reason: str | None  # for running in PyTorch
    arithmetic: Matmul | None = None
    guard: Guard | None = None


@dataclass
class Settings:
    """What `accelerate` has left on one module."""

    matmul: Matmul | None  # None leaves the module to PyTorch
    vocabularies: set[int]  # the sizes of the embedding tables, which the whole model shares
    is_root: bool
    outcomes: dict[Outcome, None] = field(default_factory=dict)  # a set that keeps its order


class Product(NamedTuple):
    """The first arguments of a guarded kernel."""

    matmul: Matmul
    guard: Guard


def is_in_backward() -> bool:
    return _current_graph_task_id() != -1


def has_saving_hooks() -> bool:
    return _top_saved_tensors_default_hooks(False) is not None


def may_be_checkpointed() -> bool:
    """Checkpointing hooks the saved tensors, or else runs in the forward of a `Function`."""
    return has_saving_hooks() or is_in_backward() or _is_in_function()


def current_pass() -> Pass:
    if is_in_backward():
        return Pass.recomputation
    return Pass.training if torch.is_grad_enabled() or _is_in_function() else Pass.evaluation


def _is_in_function() -> bool:
    # These two are what turns off forward-mode differentiation.
    return not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _is_forward_of_function(frame: FrameType) -> bool:
    code = frame.f_code
    is_forward = code.co_name == "forward" and code.co_argcount > 0
    return is_forward and isinstance(frame.f_locals.get(code.co_varnames[0]), FunctionCtx)


class Site:
    """One call of one module."""

    __slots__ = (
        "_caller",
        "_hooks",
        "_is_in_function",
        "_products",
        "matmul",
        "module",
        "outcomes",
        "settings",
    )

    def __init__(
        self, module: torch.nn.Module, settings: Settings, outcomes: set[str | None]
    ) -> None:
        self.module = module
        self.settings = settings
        self.matmul = settings.matmul or Matmul.as_stored
        self.outcomes = outcomes  # the reasons that the outermost call has met
        self._hooks = _top_saved_tensors_default_hooks(False)
        self._is_in_function = _is_in_function()
        self._caller = id(sys._getframe(1))
        self._products = 0

    def obstacle_on_stack(self) -> str | None:
        """What lies between the module and the running operation, and keeps that from us."""
        # The recomputation of a checkpointed function runs where nothing intercepts it.
        is_in_function = _is_in_function()
        hooks = _top_saved_tensors_default_hooks(False)
        if hooks != self._hooks or is_in_function != self._is_in_function:
            return _CHECKPOINTED
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._caller:
            if frame.f_code is CALL_OF_MODULE:
                return "it is in a module that was not accelerated"
            if is_in_function and _is_forward_of_function(frame):
                return _CHECKPOINTED
            frame = frame.f_back
        return None

    def guard_for(self, weight: Tensor) -> Guard | None:
        """None if neither the weight nor the module has a parameter that could keep it."""
        owner = weight if weight._base is None else weight._base
        if isinstance(owner, torch.nn.Parameter):
            return _guards.guard_of(owner, int(weight.storage_offset() - owner.storage_offset()))
        # A weight that is computed in each forward is known by its place in that forward.
        self._products += 1
        keeper = next(self.module.parameters(), None)
        return None if keeper is None else _guards.guard_of(keeper, -self._products)

    def ran(self, operation: str, product: Product | None = None) -> None:
        self._record(Outcome(operation, None, *product or ()))

    def declined(self, operation: str, reason: str) -> None:
        self._record(Outcome(operation, reason))

    def _record(self, outcome: Outcome) -> None:
        self.settings.outcomes[outcome] = None
        self.outcomes.add(outcome.reason)
