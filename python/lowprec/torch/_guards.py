"""The guards that keep a product out of integer arithmetic while that would spoil it.

They belong to a parameter, so that its optimizer can save them for an exact resume. They are an
attribute of it, because `swap_tensors` refuses a tensor to which there is a weak reference.
"""

from collections import OrderedDict
from typing import Any

import torch

from ._kernels import Guard

_ATTRIBUTE = "_product_guards"


class _Guards(dict[int, Guard]):
    def __missing__(self, place: int) -> Guard:
        return self.setdefault(place, Guard())

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved parameter must load without lowprec, and under `weights_only`."""
        return OrderedDict, ()


def guard_of(parameter: torch.Tensor, place: int) -> Guard:
    """`place` tells apart several products over one parameter."""
    guards = vars(parameter).get(_ATTRIBUTE)
    if not isinstance(guards, _Guards):
        guards = vars(parameter)[_ATTRIBUTE] = _Guards()
    return guards[place]


def state_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """A row for each guard that has seen training: its place, and then its words."""
    guards = vars(parameter).get(_ATTRIBUTE, {})
    rows = [[place, *guard.words] for place, guard in sorted(guards.items()) if any(guard.words)]
    return torch.tensor(rows, device="cpu") if rows else None


def restore(parameter: torch.Tensor, state: torch.Tensor | None) -> None:
    vars(parameter).pop(_ATTRIBUTE, None)
    for place, *words in [] if state is None else state.tolist():
        guard_of(parameter, place).words = words
