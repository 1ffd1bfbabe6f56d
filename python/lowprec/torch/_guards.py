"""The guards that keep a product out of integer arithmetic while that would spoil it.

They belong to a parameter, so that its optimizer can save them for an exact resume.
"""

from collections import defaultdict

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._kernels import Guard

_by_parameter = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


def guard_of(parameter: torch.Tensor, place: int) -> Guard:
    """`place` tells apart several products over one parameter."""
    guards: dict[int, Guard] | None = _by_parameter.get(parameter)
    if guards is None:
        guards = _by_parameter[parameter] = defaultdict(Guard)
    return guards[place]


def state_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """A row for each guard that has seen training: its place, and then its words."""
    guards = _by_parameter.get(parameter, {})
    rows = [[place, *guard.words] for place, guard in sorted(guards.items()) if any(guard.words)]
    return torch.tensor(rows, device="cpu") if rows else None


def restore(parameter: torch.Tensor, state: torch.Tensor | None) -> None:
    _by_parameter.pop(parameter, None)
    for place, *words in [] if state is None else state.tolist():
        guard_of(parameter, place).words = words
