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

from lowprec_finetune.export import Export
from lowprec_finetune.model_folder import write_manifest
from lowprec_finetune.outputs import earlier_output
from lowprec_finetune.replacing import NewFolder, replace_file
from lowprec_finetune.run_record import write_record
from lowprec_finetune.terminal import Refused, say


def spare_checkpoints() -> list[Path]:
    """New files for a run that has no --save, or whose outputs fail."""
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
        self.interim: Path | None = None  # the checkpoint of a run without --save
        self.has_saved = False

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

    def take_interim(self, written: Path) -> None:
        """Of a checkpoint that the program has written along the way."""
        if not self.flags.save:
            with contextlib.suppress(FileNotFoundError):  # An earlier call has taken it.
                self.interim = written.replace(self.interim) if self.interim else numbered(written)
        if not self.has_saved:
            say(f"If the run is killed, go on with --load {self.interim or written}")
        self.has_saved = True

    def take(self, run: dict[str, Any], report: Path | None) -> None:
        """Takes over what the program has written, or failed to."""
        self.failures |= run.pop("failures")
        if run["checkpoint"]:
            if not self.flags.save or "--save" in self.failures:
                run["checkpoint"] = str(numbered(Path(run["checkpoint"])))
            self.drop_interim()
            self.rescued.append(f"The run is kept in {run['checkpoint']}, for --load")
        if report and "--report" not in self.failures:
            with self.attempt("--report"):
                replace_file(self.flags.report, report.read_bytes())

    def drop_interim(self) -> None:
        if self.interim:
            self.interim.unlink(missing_ok=True)

    def finish(self, runs: list[dict[str, Any]], settings: dict[str, Any]) -> None:
        is_finite = all(run["validation_loss"] is not None for run in runs)
        if self.folder and is_finite and "--out" not in self.failures:
            with self.attempt("the plot"):
                write_record(self.folder.path, runs[0], settings)
            with self.attempt("--out"):
                self.place(self.folder)
        if self.flags.json:
            with self.attempt("--json"):
                replace_file(self.flags.json, json.dumps({"runs": runs}).encode() + b"\n")
        if not is_finite:
            raise Refused("the loss is not finite, so no model is kept; try a lower --lr")
        self.raise_failures()
        self.drop_interim()

    def place(self, folder: NewFolder) -> None:
        try:
            self.export.complete(folder.path)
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
