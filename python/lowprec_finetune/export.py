"""What --out gets, so that what the user loads is the model that was validated."""

import argparse
from pathlib import Path
from typing import Any

from lowprec_finetune.adapters import Adapters
from lowprec_finetune.model_folder import ADAPTER_WEIGHTS, BASE, SMALL_FILES, copy_files, write_json
from lowprec_finetune.pretrained import DTYPES, Pretrained

WEIGHT_TYPES = {"float": "F32", "half": "F16", "bfloat16": "BF16"}


class Export:
    def __init__(
        self,
        flags: argparse.Namespace,
        model: Pretrained,
        adapters: Adapters,
        stops: list[int],
        has_its_weights: bool,
    ) -> None:
        """`stops` are the tokens that end the trained answers. `has_its_weights` is false if the
        run may have started from other weights than the model's."""
        self.flags, self.model, self.adapters = flags, model, adapters
        self.new_stops = [each for each in stops if each not in model.end_tokens()]
        # peft takes the weights and the end tokens from the base model.
        is_as_given = flags.base == "bf16" and has_its_weights and not self.new_stops
        self.has_base = self.flags.is_adapter and not is_as_given
        # The type that it came in, unless the weights that were validated have more digits. Merged
        # adapters are small beside their weights, and 16 bits would round much of them away.
        storage = flags.policies[flags.precision[0]].storage
        trained = "F32" if flags.merge else WEIGHT_TYPES[storage]
        self.dtype = max(model.dtype(), trained, key=list(DTYPES).index)

    def write_all_but_weights(self, folder: Path) -> list[dict[str, Any]]:
        """Returns the weights that main.cpp must add."""
        if not self.flags.is_adapter:
            return [self.write_model("model", folder)]
        self.copy_small_files(folder)
        (folder / "config.json").unlink()
        write_json(folder / "adapter_config.json", self.adapters.config(self.base_name()))
        base = [self.write_model("base", folder / BASE)] if self.has_base else []
        return [{"part": "adapter", "path": folder / ADAPTER_WEIGHTS, "dtype": "F32"}, *base]

    def write_model(self, part: str, folder: Path) -> dict[str, Any]:
        self.copy_small_files(folder)
        config = self.model.config
        keys = [key for key in ("dtype", "torch_dtype") if key in config]
        write_json(folder / "config.json", config | dict.fromkeys(keys, DTYPES[self.dtype]))
        return {"part": part, "path": folder, "dtype": self.dtype}

    def copy_small_files(self, folder: Path) -> None:
        copy_files(self.model.small_files, SMALL_FILES, folder)
        if self.new_stops:
            ends = {"eos_token_id": self.new_stops + self.model.end_tokens()}
            settings = self.model.generation | ends
            # With this, transformers may go back to config.json's.
            settings.pop("_from_model_config", None)
            write_json(folder / "generation_config.json", settings)

    def base_name(self) -> str:
        if self.has_base:
            return str(self.flags.out / BASE)
        name = self.model.name
        return str(Path(name).resolve()) if Path(name).is_dir() else name

    def complete(self, folder: Path) -> None:
        """Once the program has written the weights."""
        if self.flags.is_adapter:
            self.adapters.drop_unused(folder / ADAPTER_WEIGHTS)

    def summary(self) -> str:
        out = self.flags.out
        if not self.flags.is_adapter:
            return f"The model is in {out}, in {DTYPES[self.dtype]}."
        if not self.has_base:
            return f"The adapter is in {out}, and belongs over {self.base_name()}"
        return (
            f"The adapter is in {out}. It belongs over {self.base_name()}, not over the original "
            "model. peft's AutoPeftModelForCausalLM.from_pretrained loads the two together."
        )
