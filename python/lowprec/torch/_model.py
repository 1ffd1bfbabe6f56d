"""Accelerates a model by standing in for each module's `_call_impl`, which `__call__` runs.

Every module has its own, because checkpointing and `generate` call parts of a model directly.
Unlike a pair of hooks, this costs next to nothing and survives a KeyboardInterrupt. Unlike a new
`forward`, it makes no reference cycle, and other libraries do not replace it.
"""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from ._formulas import Recogniser
from ._interception import current, intercepting, is_compiling, not_intercepting
from ._kernels import Matmul
from ._operands import NO_FASTER, NOT_ON_CPU, OTHER_SHAPE, OTHER_TYPE, TOO_SMALL
from ._site import CALL_OF_MODULE, OWN_ATTRIBUTES, Settings, Site, may_be_checkpointed

ModuleType = TypeVar("ModuleType", bound=Module)

_LASTING_REASONS = {NO_FASTER, NOT_ON_CPU, OTHER_SHAPE, OTHER_TYPE, TOO_SMALL}
_IDLE_CALLS = 64  # before another look, since the model may have changed
_MAX_IDLE_INPUTS = 1024


def accelerate(
    model: ModuleType, *, matmul: Literal["block_int8", "block_int16", "as_stored"] = "block_int8"
) -> ModuleType:
    """Makes `model` run on lowprec's kernels wherever that is faster, and returns it.

    `matmul` is the arithmetic of its linear layers and convolutions. Call this again on a part of
    the model to give that part another.
    """
    _check_is_module("accelerate", model)
    if matmul not in Matmul.__members__:
        raise ValueError(f"matmul must be one of {', '.join(Matmul.__members__)}, not {matmul!r}")
    earlier = settings_of(model)
    vocabularies = earlier.vocabularies if earlier else set()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            vocabularies.add(module.num_embeddings)
        if not isinstance(module, torch.jit.ScriptModule):  # which runs no Python
            is_root = module is model and (earlier is None or earlier.is_root)
            _AcceleratedCall(module, matmul, vocabularies, is_root).attach()
    return model


def restore(model: ModuleType) -> ModuleType:
    """Undoes `accelerate`, for a whole model or for a part of one, and returns it."""
    _check_is_module("restore", model)
    own = settings_of(model)
    for module in model.modules():
        if (settings := settings_of(module)) is None:
            continue
        if own is None or own.is_root:
            for name in OWN_ATTRIBUTES:
                del vars(module)[name]
        else:
            settings.matmul = None  # The modules around it still intercept.
            settings.outcomes.clear()
    return model


def settings_of(module: Module) -> Settings | None:
    call = vars(module).get("_call_impl")
    return call.settings if isinstance(call, _AcceleratedCall) else None


def _check_is_module(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


class _AcceleratedCall:
    # Users' pickles name this class and `_revive`, so both keep their names and their parameters.
    def __init__(
        self, module: Module, matmul: str | None, vocabularies: set[int], is_root: bool
    ) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)
        self.settings = Settings(Matmul[matmul] if matmul else None, vocabularies, is_root)
        self._idle_calls_left: dict[Hashable, int] = {}  # by the description of the inputs
        self._recogniser = Recogniser() if Recogniser.suits(module) else None

    def attach(self) -> None:
        values = (self, self._reduce_module, self._replicate_module)
        vars(self._module()).update(zip(OWN_ATTRIBUTES, values, strict=True))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if is_compiling():
            return type(module)._call_impl(module, *args, **kwargs)
        caller = sys._getframe(1)
        if caller.f_code is CALL_OF_MODULE and (called := caller.f_locals["self"]) is not module:
            # It was made from another module's `__dict__`, and so needs a call of its own.
            _AcceleratedCall(called, *self._arguments()).attach()
            return called._call_impl(*args, **kwargs)
        call = type(module)._call_impl
        if current.is_idle and not may_be_checkpointed():
            return call(module, *args, **kwargs)
        if _may_skip_padding(module, args, kwargs):
            return not_intercepting(module, args, kwargs)
        call = self._recogniser or call
        if (outer := current.site) is not None:
            return intercepting(Site(module, self.settings, outer.outcomes), call, args, kwargs)

        # Intercepting would slow a small model, so it is skipped for inputs that gave no work.
        inputs = None if may_be_checkpointed() else _describe(module, (*args, *kwargs.values()))
        if calls_left := self._idle_calls_left.get(inputs):
            self._idle_calls_left[inputs] = calls_left - 1
            return not_intercepting(module, args, kwargs)
        site = Site(module, self.settings, set())
        result = intercepting(site, call, args, kwargs)
        if inputs is not None and site.outcomes <= _LASTING_REASONS:
            if len(self._idle_calls_left) == _MAX_IDLE_INPUTS:
                self._idle_calls_left.clear()
            self._idle_calls_left[inputs] = _IDLE_CALLS
        return result

    # A copy of a module must not share this object, which would call the original.

    def __reduce__(self) -> tuple[Any, ...]:
        return _AcceleratedCall, (self._module(), *self._arguments())

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        make, arguments, *state = self._plain_twin().__reduce_ex__(protocol)
        return _revive, (make, arguments, *self._arguments()), *state

    def _replicate_module(self) -> Any:
        return self._plain_twin()._replicate_for_data_parallel()

    def _arguments(self) -> tuple[str | None, set[int], bool]:
        matmul = self.settings.matmul
        return matmul.name if matmul else None, self.settings.vocabularies, self.settings.is_root

    def _plain_twin(self) -> Any:
        module = self._module()
        twin = object.__new__(type(module))
        vars(twin).update(each for each in vars(module).items() if each[0] not in OWN_ATTRIBUTES)
        return twin


def _revive(make: Callable[..., Module], arguments: tuple[Any, ...], *settings: Any) -> Module:
    module = make(*arguments)
    _AcceleratedCall(module, *settings).attach()
    return module


def _may_skip_padding(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """PyTorch's encoder then gives zeros for the padding, but only if nothing intercepts it."""
    if not isinstance(module, torch.nn.TransformerEncoder) or module.training:
        return False
    return (args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")) is not None


def _describe(module: Module, arguments: tuple[object, ...]) -> Hashable:
    """What decides the sizes of a call's operations, or None if that is not plain to see."""
    described: list[Hashable] = [module.training, torch.is_autocast_enabled("cpu")]
    for each in arguments:
        if type(each) is Tensor and not each.is_nested:
            described += (each.shape, each.dtype, each.is_cpu)
        elif each is None or isinstance(each, int | str):
            described.append(each)
        else:
            return None
    return None if torch._C._is_tracing() else tuple(described)
