"""Puts a run's outputs in their places. One that fails does not cost the others."""

import argparse
import contextlib
import itertools
import json
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from export import Export
from model_folder import write_manifest
from outputs import earlier_output
from replacing import NewFolder, replace_file
from terminal import Refused, say


def spare_checkpoints() -> list[Path]:
    """New files for a run that is stopped, or whose outputs fail."""
    name = f"checkpoint-{secrets.token_hex(8)}.safetensors"
    return [Path(name), Path(tempfile.gettempdir(), name)]


def numbered(spare: Path) -> Path:
    """Gives a spare checkpoint the first short name that is free."""
    with contextlib.suppress(OSError):
        for number in itertools.count(1):
            path = spare.with_name(f"checkpoint-{number}.safetensors")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return spare.replace(path)
    return spare


class Keeper:
    def __init__(self, flags: argparse.Namespace, export: Export) -> None:
        self.flags, self.export = flags, export
        self.folder = NewFolder(flags.out) if flags.out else None
        self.failures: dict[str, str] = {}  # by flag
        self.rescued: list[str] = []

    def close(self) -> None:
        if self.folder:
            self.folder.close()

    def prepare(self) -> list[dict[str, Any]]:
        """Writes what is known before the training. Returns the weights that main.cpp must add."""
        return self.export.write_all_but_weights(self.folder.path) if self.folder else []

    @contextlib.contextmanager
    def attempt(self, flag: str) -> Iterator[None]:
        try:
            yield
        except (Refused, OSError) as fault:
            self.failures[flag] = str(fault)

    def take(self, run: dict[str, Any], report: Path | None) -> None:
        """Takes over what the program has written, or failed to."""
        self.failures |= run.pop("failures")
        if run["checkpoint"]:
            if not self.flags.save or "--save" in self.failures:
                run["checkpoint"] = str(numbered(Path(run["checkpoint"])))
            self.rescued.append(f"The run is kept in {run['checkpoint']}, for --load")
        if report and "--report" not in self.failures:
            with self.attempt("--report"):
                replace_file(self.flags.report, report.read_bytes())

    def finish(self, runs: list[dict[str, Any]]) -> None:
        is_finite = all(run["validation_loss"] is not None for run in runs)
        if self.folder and is_finite and "--out" not in self.failures:
            with self.attempt("--out"):
                self.place(self.folder)
        if self.flags.json:
            with self.attempt("--json"):
                replace_file(self.flags.json, json.dumps({"runs": runs}).encode() + b"\n")
        if not is_finite:
            raise Refused("the loss is not finite, so no model is kept; try a lower --lr")
        self.raise_failures()

    def place(self, folder: NewFolder) -> None:
        try:
            write_manifest(folder.path)
            # Somebody may have written to the folder during the training.
            folder.commit(earlier_output(self.flags))
        except (Refused, OSError):
            self.rescued.append(f"The new model is kept in {folder.set_aside()}")
            raise
        say(self.export.summary())

    def raise_failures(self) -> None:
        if self.failures:
            causes = [f"{flag} was not written: {cause}" for flag, cause in self.failures.items()]
            raise Refused(". ".join(causes + self.rescued))
