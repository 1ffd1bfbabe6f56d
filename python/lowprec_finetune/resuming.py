"""What a checkpoint records of its run, and how the run that goes on from it differs."""

import argparse
import json
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lowprec_finetune.terminal import Refused, one_line

TENSOR = "run@settings"  # as run.hpp names it


@dataclass
class Settings:
    """A checkpoint of release 0.2 has none of these."""

    arithmetic: dict[str, Any] = field(default_factory=dict)  # as main.cpp describes the model
    weights: list[str] | None = None  # the digests of the files that the first run loaded
    stops: list[int] = field(default_factory=list)  # the tokens that have ended trained answers
    time: str | None = None  # that the chat template was told, if it asked
    policy: dict[str, str] = field(default_factory=dict)  # of the run that wrote it
    plan: dict[str, Any] | None = None  # its learning rates and its length
    split: str = "end"
    adapted: list[str] = field(default_factory=list)  # the layers; in release 0.2, all of them
    trained_tokens: list[int] = field(default_factory=list)
    validation: int | None = None  # a checksum of the samples that chose the best weights

    def text(self) -> str:
        return json.dumps(asdict(self))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            written = datetime.fromtimestamp(path.stat().st_mtime)
            with safe_open(path, "numpy") as file:
                names = file.keys()
                if "run.fingerprint" not in names:
                    raise Refused(f"--load {path} is no checkpoint that --save or Ctrl-C wrote")
                self.seed, self.step, self.fingerprint = (
                    file.get_tensor(each).item()
                    for each in ("@seed", "run.steps", "run.fingerprint")
                )
                self.has_adapters = any(".lora_A." in each for each in names)
                self.best = {
                    key: file.get_tensor(f"run@best_{key}").item()
                    for key in ("step", "loss")
                    if f"run@best_{key}" in names
                }
                stored = file.get_tensor(TENSOR).tobytes() if TENSOR in names else "{}"
            self.settings = Settings(**json.loads(stored))
            self.time = datetime.fromisoformat(self.settings.time or written.isoformat())
        except (SafetensorError, OSError, ValueError, TypeError) as fault:
            raise Refused(f"--load {path} cannot be read: {one_line(fault)}") from None

    def check_adapters(self, flags: argparse.Namespace) -> None:
        if self.has_adapters != bool(flags.lora):
            how = "with" if self.has_adapters else "without"
            raise Refused(f"--load {self.path} was trained {how} --lora, and must go on so")

    def check_model(self, name: str, arithmetic: dict[str, Any]) -> None:
        for key, before in self.settings.arithmetic.items():
            now = arithmetic.get(key, before)
            # Another machine's pow may round the rotary frequencies otherwise.
            if np.shape(now) != np.shape(before) or not np.allclose(now, before, 1e-6, 0):
                raise Refused(
                    f"--load {self.path} was trained under another {key} than the config.json of "
                    f"{name} has; give the --model that it was trained from"
                )

    def copy_best_weights(self, target: Path) -> bool:
        """Returns whether it has any."""
        with safe_open(self.path, "numpy") as file:
            names = file.keys()
            if "run@best_weights" in names:
                file.get_tensor("run@best_weights").tofile(target)
        return target.exists()

    def remarks(self, flags: argparse.Namespace, weights: list[str]) -> list[str]:
        remarks = []
        if flags.seed not in (None, self.seed):
            remarks.append(f"It keeps its own --seed {self.seed}, in place of {flags.seed}.")
        if not self.settings.arithmetic:
            remarks.append(
                "It is from release 0.2, so neither --model nor --data can be checked against it."
            )
        (policy,) = flags.policies.values()
        before, now = self.settings.policy, policy._asdict()
        if changes := [
            f"{k} {v} in place of {before[k]}" for k, v in now.items() if before.get(k, v) != v
        ]:
            remarks.append(f"It goes on with {', '.join(changes)}.")
        if weights and self.settings.weights not in (None, weights):
            remarks.append(
                f"It started from other weights than {flags.model} has, and keeps its own."
            )
        return remarks
