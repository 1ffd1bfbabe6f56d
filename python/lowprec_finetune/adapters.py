"""Which layers have LoRA adapters, and peft's files of them."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lowprec_finetune.model_folder import ADAPTER_FILES, ADAPTER_WEIGHTS, BASE, TOKENIZER_FILES
from lowprec_finetune.pretrained import Pretrained, fetch, read_json
from lowprec_finetune.terminal import Refused, one_line, say

PREFIX = "base_model.model."
FACTOR = re.compile(rf"{re.escape(PREFIX)}(.*)\.lora_[AB]\.weight")
# The keys of adapter_config.json that are read here, or that do not change the arithmetic.
UNDERSTOOD = re.compile(
    "peft_type|peft_version|task_type|base_model_name_or_path|auto_mapping|inference_mode"
    "|r|lora_alpha|lora_dropout|use_rslora|fan_in_fan_out|trainable_token_indices|target_modules"
    "|exclude_modules|layers_to_transform|layers_pattern|megatron_core|qalora_group_size"
    "|ensure_weight_tying"
)
# Any other way to initialise an adapter may have changed the base model too.
HARMLESS: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class SavedAdapter:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, fetch(name, ADAPTER_FILES + TOKENIZER_FILES)
        self.config = config = read_json(self.folder / "adapter_config.json")
        if config.get("peft_type") != "LORA":
            raise Refused(f"{name} is no LoRA adapter")
        for key, value in config.items():
            if value and not UNDERSTOOD.fullmatch(key) and value not in HARMLESS.get(key, []):
                raise Refused(f"{name} has {key}: {json.dumps(value)[:80]}, which lowprec lacks")
        try:
            self.tensors = load_file(self.folder / ADAPTER_WEIGHTS)
            self.rank = int(config["r"])
            boost = math.sqrt(self.rank) if config.get("use_rslora") else 1
            self.alpha = float(config["lora_alpha"]) * boost
            tokens = config.get("trainable_token_indices") or []
            lists = [*tokens.values()] if isinstance(tokens, dict) else [tokens]
            self.tokens = [int(each) for each in lists[0]]
        except (SafetensorError, OSError, LookupError, TypeError, ValueError) as fault:
            raise Refused(f"the adapter {name} cannot be read: {one_line(fault)}") from None
        if any(each != lists[0] for each in lists):
            raise Refused(f"{name} has other trainable_token_indices for each layer")

    def base(self) -> str:
        """Its own base moves with its folder."""
        if (self.folder / BASE / "config.json").exists():
            return str(self.folder / BASE)
        if not isinstance(name := self.config.get("base_model_name_or_path"), str) or not name:
            raise Refused(f"{self.name} does not name its base model; give --model")
        return name

    def set_flags(self, flags: argparse.Namespace) -> None:
        for flag, given, own in (
            ("--lora", flags.lora or None, self.rank),
            ("--lora-alpha", flags.lora_alpha, self.alpha),
        ):
            if given not in (None, own):
                raise Refused(f"{flag} is {given:g}, but the adapter {self.name} has {own:g}")
        flags.lora, flags.lora_alpha, flags.model = (
            self.rank,
            self.alpha,
            flags.model or self.base(),
        )
        if self.config.get("lora_dropout") and flags.data:
            say(f"The adapter {self.name} goes on without its lora_dropout.")


def is_named(layer: str, names: list[str]) -> bool:
    """As peft matches `target_modules`."""
    return any(f".{layer}".endswith(f".{each}") for each in names)


class Adapters:
    """The program has an adapter for every projection. Those that are not chosen stay zero."""

    def __init__(
        self, flags: argparse.Namespace, shape: dict[str, Any], saved: SavedAdapter | None
    ) -> None:
        self.flags, self.shape, self.saved = flags, shape, saved
        self.tokens = saved.tokens if saved else []
        # Each with its block, its inputs and its outputs.
        self.projections = {name: numbers for name, *numbers in shape["projections"]}
        if saved:
            named = {found[1] for each in saved.tensors if (found := FACTOR.fullmatch(each))}
            self.layers = [each for each in self.projections if each in named]
        else:
            self.layers = self.chosen_layers() if flags.lora else []
        if any(not 0 <= each < shape["vocabulary"] for each in self.tokens):
            raise Refused("the adapter has trainable_token_indices past the model's vocab_size")

    def chosen_layers(self) -> list[str]:
        names, blocks = self.flags.lora_layers, self.flags.lora_blocks
        for name in names or []:
            if not any(is_named(each, [name]) for each in self.projections):
                known = ", ".join(self.short_names(list(self.projections)))
                raise Refused(f"--lora-layers: this model has no {name}; it has {known}")
        if blocks and blocks[-1] >= self.shape["blocks"]:
            raise Refused(f"--lora-blocks: this model has the blocks 0-{self.shape['blocks'] - 1}")
        layers = [
            name
            for name, (block, *_) in self.projections.items()
            if (not names or is_named(name, names)) and (not blocks or block in blocks)
        ]
        if not layers:
            raise Refused("--lora-layers and --lora-blocks have no layer in common")
        return layers

    @staticmethod
    def short_names(layers: list[str]) -> list[str]:
        return list(dict.fromkeys(each.rpartition(".")[2] for each in layers))

    def config(self, base: str) -> dict[str, Any]:
        names = self.short_names(self.layers)
        is_exact = [each for each in self.projections if is_named(each, names)] == self.layers
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": self.flags.lora,
            "lora_alpha": self.flags.lora_alpha,
            "target_modules": names if is_exact else self.layers,
            "fan_in_fan_out": "c_attn" in self.short_names(list(self.projections)),
        }
        if self.tokens:
            config["trainable_token_indices"] = dict.fromkeys(self.shape["tables"], self.tokens)
        return config

    def write_start(self, path: Path, model: Pretrained) -> Path | None:
        """The saved adapter, with zeros for the projections that it lacks."""
        if not self.saved:
            return None
        rank, tensors = self.flags.lora, dict(self.saved.tensors)
        for name, (_, inputs, outputs) in self.projections.items():
            if name not in self.layers:
                tensors[f"{PREFIX}{name}.lora_A.weight"] = np.zeros((rank, inputs))
                tensors[f"{PREFIX}{name}.lora_B.weight"] = np.zeros((outputs, rank))
        # Unless it is told otherwise, peft trains no rows of an untied output layer.
        rows = f"{PREFIX}lm_head.token_adapter.trainable_tokens_delta"
        if self.tokens and "lm_head" in self.shape["tables"] and rows not in tensors:
            tensors[rows] = model.rows_of("lm_head.weight", self.tokens)
        save_file({name: each.astype(np.float32) for name, each in tensors.items()}, path)
        return path

    def drop_unused(self, path: Path) -> None:
        if len(self.layers) < len(self.projections):
            tensors = load_file(path)
            for name in list(tensors):
                if (found := FACTOR.fullmatch(name)) and found[1] not in self.layers:
                    del tensors[name]
            save_file(tensors, path, {"format": "pt"})
