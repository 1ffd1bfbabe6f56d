"""Lists all that a run reads and writes, for common/outputs.hpp to decide whether it may."""

import argparse
import re
from pathlib import Path
from typing import Any

from lowprec_finetune.model_folder import (
    BASE,
    MANIFEST,
    MODEL_FILES,
    files_in,
    foreign_files,
    json_in,
)
from lowprec_finetune.terminal import Refused

# What an earlier output of each flag has near its start.
MARKS = {
    "save": 'run.fingerprint":',
    "json": '{"runs": [{"precision": ',
    "report": "<title>lowprec report</title>",
}


def is_stream(path: Path) -> bool:
    """A terminal, a pipe or a device has nothing to lose."""
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or bool(re.fullmatch(r"/dev/(stdout|stderr|fd/\d+)", str(path)))


def places_in(folder: Path, patterns: list[str]) -> list[Path]:
    """The files that a loader reads, or would read if they were there."""
    names = [each for each in patterns if "*" not in each] + files_in(folder, patterns)
    return [folder / each for each in dict.fromkeys(names)]


def patterns_of_out(flags: argparse.Namespace) -> list[str]:
    """The files of --out that make way. All others are the user's, and stay."""
    has_base = flags.is_adapter or f"{BASE}/config.json" in json_in(flags.out / MANIFEST)
    return MODEL_FILES + [f"{BASE}/{each}" for each in MODEL_FILES if has_base]


def paths_of_run(
    flags: argparse.Namespace, model: Path, adapter: Path | None
) -> dict[str, list[dict[str, Any]]]:
    given = {name: path for name, path in vars(flags).items() if isinstance(path, Path)}
    inputs = [(name, path) for name, path in given.items() if name not in (*MARKS, "out")]
    inputs += [(name, path) for name in ("data", "validation") for path in getattr(flags, name)]
    inputs += [("adapter", each) for each in places_in(adapter, MODEL_FILES)] if adapter else []
    inputs += [("model", each) for each in places_in(model, MODEL_FILES)]
    outputs = [(name, given[name]) for name in MARKS if name in given]
    outputs = [(name, path) for name, path in outputs if name == "save" or not is_stream(path)]
    if flags.out:
        outputs += [("out", each) for each in places_in(flags.out, patterns_of_out(flags))]
    return {
        "inputs": [{"flag": f"--{name}", "path": path} for name, path in inputs],
        "outputs": [
            {"flag": f"--{name}", "path": path, "mark": MARKS.get(name, "")}
            for name, path in outputs
        ],
    }


def earlier_output(flags: argparse.Namespace) -> list[str]:
    """The names of the model's files in --out. The manifest must know them all."""
    names = files_in(flags.out, patterns_of_out(flags))
    if foreign := foreign_files(flags.out, names):
        raise Refused(
            f"--out: {flags.out} has {', '.join(foreign[:3])}{' and more' * (len(foreign) > 3)}, "
            "which this command did not write, or which changed since; move that, or choose "
            "another folder"
        )
    if (other := "config.json" if flags.is_adapter else "adapter_config.json") in names:
        raise Refused(f"--out has {other}; a model and an adapter each need their own folder")
    return names
