"""Faster training on a CPU, for a PyTorch model as it is.

model = lowprec.torch.accelerate(model)
optimizer = lowprec.torch.AdamW(model.parameters(), lr=1e-4)
"""

from ._model import accelerate, restore
from ._report import Report, ReportEntry, report
from .optim import SGD, Adafactor, Adam, AdamW, Muon

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "Muon",
    "Report",
    "ReportEntry",
    "accelerate",
    "report",
    "restore",
]
