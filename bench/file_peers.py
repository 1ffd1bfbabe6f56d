"""The safetensors package's counterpart of each case of checkpoints.cpp."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def file_peer(function: str, weights: torch.Tensor, target: torch.dtype) -> Callable[[], None]:
    """`weights` has a tensor at each index of its first axis."""
    tensors = {f"layers.{i}.weight": each.clone() for i, each in enumerate(weights)}
    # It is removed when the call that holds it is dropped.
    folder = tempfile.TemporaryDirectory(prefix="lowprec-bench-")

    def write(stored: dict[str, torch.Tensor]) -> None:
        """As lowprec does, it returns only once the file and its name are on the disk."""
        file = Path(folder.name, "model.safetensors")
        save_file(stored, file, metadata={"format": "pt"})
        flush_to_disk(file)
        flush_to_disk(file.parent)

    def converted() -> dict[str, torch.Tensor]:
        return {name: each.to(target) for name, each in tensors.items()}

    if function != "load":
        return lambda: write(tensors if function == "save" else converted())

    write(tensors)
    model = converted()

    def load() -> None:
        # `load_file` only maps the file, so the copies are what reads it.
        for name, stored in load_file(Path(folder.name, "model.safetensors")).items():
            model[name].copy_(stored)

    return load
