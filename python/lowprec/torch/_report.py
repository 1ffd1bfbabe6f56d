"""What ran where in an accelerated model, and why."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from torch.nn import Module

from ._kernels import Matmul
from ._model import settings_of
from ._site import Outcome

_PRODUCTS = ("forward", "input gradient", "weight gradient")


@dataclass(frozen=True)
class ReportEntry:
    """One way in which one module has run one operation."""

    module: str
    """Its name in `named_modules`."""
    operation: str
    reason: str | None
    """Why PyTorch ran it, or None if lowprec did."""
    matmul: str | None
    """The arithmetic of its products."""
    guarded: tuple[str, ...]
    """The products that the guard now multiplies as stored, because integers would spoil them."""

    @property
    def is_accelerated(self) -> bool:
        return self.reason is None


class Report(tuple[ReportEntry, ...]):
    """A tuple of entries. It prints as a table, with one row for the like modules of all blocks."""

    def __repr__(self) -> str:
        if not self:
            return "No operation that lowprec handles has run since the model was accelerated."
        alike = defaultdict(list)
        for entry in self:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.module)
            alike[replace(entry, module=pattern)].append(entry.module or "(the model)")
        rows = [("Module", "Operation", "Runs in")]
        for entry, names in alike.items():
            name = names[0] if len(names) == 1 else f"{entry.module} ({len(names)})"
            rows.append((name, entry.operation, _place(entry)))
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{row[0]:{first}}  {row[1]:{second}}  {row[2]}" for row in rows)


def report(model: Module) -> Report:
    """Says which operations of `model` have run in lowprec, and why the others have not."""
    found = [(name, settings_of(module)) for name, module in model.named_modules()]
    if not any(settings for _, settings in found):
        raise ValueError("the model is not accelerated; call lowprec.torch.accelerate on it first")
    entries = (
        _entry(name, each) for name, settings in found if settings for each in settings.outcomes
    )
    return Report(dict.fromkeys(entries))


def _entry(module: str, outcome: Outcome) -> ReportEntry:
    operation, reason, matmul, guard = outcome
    is_guarded = guard.is_guarded if guard and matmul is not Matmul.as_stored else lambda _: False
    guarded = tuple(name for which, name in enumerate(_PRODUCTS) if is_guarded(which))
    return ReportEntry(module, operation, reason, matmul.name if matmul else None, guarded)


def _place(entry: ReportEntry) -> str:
    if entry.reason:
        return f"PyTorch, because {entry.reason}"
    guarded = f", but as stored for the {' and the '.join(entry.guarded)}" if entry.guarded else ""
    return f"lowprec, {entry.matmul}{guarded}" if entry.matmul else "lowprec"
