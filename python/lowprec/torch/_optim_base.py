"""What all of our optimizers share: the step, and saving and loading."""

import copy
import dataclasses
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from . import _guards, _optimizers, _threads
from ._optim_state import (
    NARROW_TYPES,
    STATES,
    UPDATES,
    KernelForm,
    Moments,
    State,
    for_pytorch,
    laid_out_like,
)

_threads.lend_to(_optimizers.use_torch_threads)

Group = dict[str, Any]

_WEIGHT_TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_PLAIN_CLASSES = (torch.nn.Parameter, Tensor)
_OWN_SETTINGS = ("update", "state", "seed")


@dataclasses.dataclass
class _Plan:
    """The work of one step. Making it changes no weight."""

    batches: list[_optimizers.Batch] = dataclasses.field(default_factory=list)
    parameters: list[Tensor] = dataclasses.field(default_factory=list)  # that those update
    copies: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)  # in their place
    left_to_pytorch: list[Group] = dataclasses.field(default_factory=list)


class Optimizer(torch.optim.Optimizer):
    """Comes before one of PyTorch's optimizers among the bases of a class, and takes its step.

    That one checks the arguments, and steps whatever our kernels cannot take.
    """

    _is_elementwise: ClassVar[bool] = True  # otherwise, the rule depends on a parameter's shape
    _skipped_steps = 0

    def __init__(self, params: Any, update: str, state: str, seed: int, **settings: Any) -> None:
        super().__init__(params, **settings)
        self.defaults.update(update=update, state=state, seed=seed)
        self._complete_groups([self.defaults] * len(self.param_groups))

    def _batch(self, options: _optimizers.Options, group: Group) -> _optimizers.Batch | None:
        """Returns an empty batch under the group's rule, or None if only PyTorch has that."""
        raise NotImplementedError

    def _moments(self, group: Group, rank: int) -> Moments | None:
        """Returns the moments of a parameter with `rank` axes, or None if only PyTorch takes it."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and "update" in self.defaults:
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, unless a gradient is not finite. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(self.defaults.get("differentiable", False)):
            plan = self._plan()
            if self._must_skip(plan):
                return loss
            # PyTorch goes first, because it may raise.
            for group in plan.left_to_pytorch:
                self._step_in_pytorch(group)
            for batch in plan.batches:
                batch.update()
            for parameter, weights in plan.copies:
                parameter.copy_(weights)
            torch.autograd.graph.increment_version(plan.parameters)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch. An accelerated model's int8 guards are added, under "guards"."""
        saved: dict[str, Any] = super().state_dict()
        guards = {
            number: state
            for number, parameter in enumerate(self._all("params"))
            if (state := _guards.state_of(parameter)) is not None
        }
        return saved | {"guards": guards} if guards else saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of our state or of PyTorch's, and keeps the types of its tensors."""
        groups = self.param_groups
        with torch.optim.preserve_state_dtype_on_load():
            super().load_state_dict(copy.deepcopy(state_dict))
        self._complete_groups(groups)
        for number, parameter in enumerate(self._all("params")):
            _guards.restore(parameter, state_dict.get("guards", {}).get(number))

    def _all(self, key: str) -> list[Any]:
        return [each for group in self.param_groups for each in group.get(key, ())]

    def _complete_groups(self, sources: Iterable[Group]) -> None:
        """Gives each group the settings that PyTorch does not have, unless it has its own."""
        for group, source in zip(self.param_groups, sources, strict=True):
            for name in _OWN_SETTINGS:
                group.setdefault(name, source[name])
            self._check(group)

    def _check(self, group: Group) -> None:
        states = STATES if self._is_elementwise else ["float"]
        for name, choices in ("update", UPDATES), ("state", states):
            if group[name] not in choices:
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be one of {list(choices)}, "
                    f"not {group[name]!r}"
                )
        if not isinstance(group["seed"], int) or not 0 <= group["seed"] < 2**64:
            raise ValueError(f"seed must be an integer in [0, 2**64), not {group['seed']!r}")

    def _plan(self) -> _Plan:
        plan = _Plan()
        first = 0
        for group in self.param_groups:
            self._check(group)
            self._plan_group(plan, group, first)
            first += len(group["params"])
        return plan

    def _plan_group(self, plan: _Plan, group: Group, first: int) -> None:
        # This loop is most of the time of a step over small tensors.
        kernels: dict[object, tuple[_optimizers.Batch, KernelForm] | None] = {}
        left = []
        for number, parameter in enumerate(group["params"], first):
            gradient = parameter.grad
            if gradient is None:
                continue
            kernel = None
            if _are_plain(parameter, gradient):
                rank = 1 if self._is_elementwise else parameter.ndim
                kind = parameter.dtype, gradient.dtype, rank
                if kind not in kernels:
                    kernels[kind] = self._kernel_for(group, parameter, gradient.dtype)
                kernel = kernels[kind]
            if kernel is None:
                left.append(parameter)
                continue
            batch, form = kernel
            state = self.state[parameter]
            if not _add_as_is(batch, number, parameter, gradient, state, form):
                weights = self._dense(parameter)
                form.impose(state, weights)
                dtype = gradient.dtype if gradient.dtype == weights.dtype else torch.float32
                _add(batch, number, weights, laid_out_like(weights, gradient, dtype), state, form)
                if weights is not parameter:
                    plan.copies.append((parameter, weights))
            plan.parameters.append(parameter)
        plan.batches += [kernel[0] for kernel in kernels.values() if kernel is not None]
        if left:
            plan.left_to_pytorch.append(group | {"params": left})

    def _kernel_for(
        self, group: Group, parameter: Tensor, gradient_type: torch.dtype
    ) -> tuple[_optimizers.Batch, KernelForm] | None:
        dtype = parameter.dtype
        moments = self._moments(group, parameter.ndim)
        if (
            dtype not in _WEIGHT_TYPES
            or moments is None
            or group.get("differentiable")
            or group.get("capturable")
        ):
            return None
        factor = -1.0 if group.get("maximize") else 1.0
        # GradScaler leaves the unscaling to an optimizer that has `fused=True`.
        if (scale := getattr(self, "grad_scale", None)) is not None:
            factor /= scale.item()
        options = _optimizers.Options(
            _WEIGHT_TYPES[dtype],
            group["update"],
            group["state"],
            group["seed"],
            factor,
            gradient_type != dtype,
        )
        batch = self._batch(options, group)
        return None if batch is None else (batch, KernelForm(group, dtype, moments))

    def _dense(self, parameter: Tensor) -> Tensor:
        """Returns the parameter if the kernels can take its layout, and otherwise a copy."""
        is_dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
        return parameter if is_dense and self._is_elementwise else parameter.contiguous()

    def _must_skip(self, plan: _Plan) -> bool:
        if plan.batches and getattr(self, "found_inf", False):  # as GradScaler expects
            return True
        for batch in plan.batches:
            if (number := batch.find_non_finite()) is not None:
                names = self._all("param_names")
                # The count keeps Python from showing only the first of these warnings.
                self._skipped_steps += 1
                warnings.warn(
                    f"{type(self).__name__} skipped a step ({self._skipped_steps} so far): the "
                    f"gradient of parameter {names[number] if names else number} is not finite",
                    RuntimeWarning,
                    stacklevel=1,
                )
                return True
        return False

    def _step_in_pytorch(self, group: Group) -> None:
        """Runs PyTorch's own step over a group, with float32 masters in place of 16-bit weights."""
        parameters = group["params"]
        is_narrow = any(parameter.dtype in NARROW_TYPES for parameter in parameters)
        if group["state"] != "float" or (is_narrow and group["update"] != "master_copy"):
            warnings.warn(
                f"{type(self).__name__} leaves some parameters to PyTorch, which cannot give them "
                f"update={group['update']!r} and state={group['state']!r}. They get "
                "update='master_copy' and state='float'.",
                stacklevel=1,
            )
        stepped = [
            _master_of(parameter, self.state[parameter])
            if parameter.dtype in NARROW_TYPES and not group.get("differentiable")
            else parameter
            for parameter in parameters
        ]
        counts_on_device = bool(group.get("fused") or group.get("capturable"))
        states = defaultdict[Tensor, State](dict)
        for parameter, weights in zip(parameters, stepped, strict=True):
            states[weights] = for_pytorch(self.state[parameter], weights, counts_on_device)

        stand_in = object.__new__(type(self))
        vars(stand_in).update(vars(self), state=states, param_groups=[group | {"params": stepped}])
        step: Any = super().step
        inspect.unwrap(step.__func__)(stand_in)  # without the hooks, which have run

        for parameter, weights in zip(parameters, stepped, strict=True):
            self.state[parameter] = states[weights]
            if weights is not parameter:
                parameter.copy_(weights)
                # Our kernels rely on finite masters.
                self.state[parameter]["master"] = weights.detach().nan_to_num_(0, 0, 0)


def _are_plain(parameter: Tensor, gradient: Tensor) -> bool:
    """Whether DLPack tells all that there is to know of both."""
    return bool(
        type(parameter) in _PLAIN_CLASSES
        and type(gradient) is Tensor
        and parameter.is_cpu
        and parameter.layout is gradient.layout is torch.strided
        and not gradient.is_neg()
    )


def _add(
    batch: _optimizers.Batch,
    number: int,
    weights: Tensor,
    gradient: Tensor,
    state: State,
    form: KernelForm,
) -> None:
    tensors = [to_dlpack(state[key]) for key in form.keys]
    batch.add(number, to_dlpack(weights), to_dlpack(gradient), tensors)


def _add_as_is(
    batch: _optimizers.Batch,
    number: int,
    parameter: Tensor,
    gradient: Tensor,
    state: State,
    form: KernelForm,
) -> bool:
    """The batch must check every tensor anyway, and does so much faster than Python could."""
    if len(state) != len(form.keys):
        return False
    try:
        _add(batch, number, parameter, gradient, state, form)
    except (KeyError, TypeError, BufferError, RuntimeError):
        return False
    return True


def _master_of(parameter: Tensor, state: State) -> Tensor:
    """Returns float32 weights with the parameter's gradient. Overwritten weights count."""
    if "master" in state:
        master: Tensor = state["master"].to(parameter.device).detach()
        master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))
    else:
        master = parameter.float()
    assert parameter.grad is not None
    master.grad = parameter.grad.float()
    return master
