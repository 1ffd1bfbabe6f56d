"""What both trying a model and training it begin with."""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from lowprec_finetune.adapters import Adapters, SavedAdapter
from lowprec_finetune.host import usable_cores
from lowprec_finetune.policies import DEFAULT_MODEL
from lowprec_finetune.pretrained import Pretrained
from lowprec_finetune.program import Job, Program
from lowprec_finetune.prompts import prompt_of
from lowprec_finetune.terminal import say
from lowprec_finetune.tokens import Encoder


class Preparation:
    """The model, its adapters and the job so far. The weights are fetched after all checks."""

    def __init__(self, flags: argparse.Namespace, scratch: Path) -> None:
        self.flags, self.scratch, self.program = flags, scratch, Program(scratch)
        self.saved_adapter = SavedAdapter(flags.adapter) if flags.adapter else None
        if self.saved_adapter:
            self.saved_adapter.set_flags(flags)
        flags.model = flags.model or DEFAULT_MODEL
        flags.lora_alpha = flags.lora if flags.lora_alpha is None else flags.lora_alpha
        self.model = Pretrained(flags.model)
        if self.saved_adapter:
            self.model.take_tokenizer(self.saved_adapter.folder, scratch / "tokenizer")
        self.job: Job = vars(flags) | {"config": scratch / "config.json", "seed": flags.seed or 0}
        if flags.ranks == 1:  # Otherwise their launcher shares out the cores.
            self.job["threads"] = flags.threads or usable_cores()
        self.shape = self.describe()
        self.adapters = Adapters(flags, self.shape, self.saved_adapter)
        self.job |= {"adapted": self.adapters.layers, "trained_tokens": self.adapters.tokens}
        for each in flags.precision:
            self.ask("check build", self.choice_of(each))

    def ask(self, task: str, details: Job) -> Any:
        return self.program.ask(task, self.job | details)

    def choice_of(self, precision: str) -> Job:
        return {"precision": precision, "policy": self.flags.policies[precision]._asdict()}

    def describe(self) -> Any:
        self.job["config"].write_text(json.dumps(self.model.config))
        return self.ask("describe", {})

    def load_tokenizer(self, now: datetime) -> Encoder:
        return Encoder(self.model.load_tokenizer(), now)

    def set_prompts(self, prompts: list[list[int]]) -> None:
        most = self.flags.sample
        fitted = [prompt_of(each, most, self.shape) for each in prompts if most]
        sizes = [len(each["tokens"]) + each["most_written"] for each in fitted]
        self.job |= {"prompts": fitted, "cache_capacity": max(sizes, default=1)}

    def own_prompts(self, encoder: Encoder, is_plain_text: bool) -> list[list[int]]:
        return [encoder.of_prompt(each, is_plain_text) for each in self.flags.prompt]

    def fetch_weights(self) -> None:
        self.model.fetch_weights()
        if self.shape["ties_head"] and self.model.has_own_output_layer():
            say(f"{self.model.name} has an output layer of its own, though its config ties it.")
            self.model.config["tie_word_embeddings"] = False
            self.shape |= self.describe()
        start = self.adapters.write_start(self.scratch / "adapter.safetensors", self.model)
        self.job |= {"model": self.model.folder, "adapter": start}
