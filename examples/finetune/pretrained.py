"""A model's files, from the hub or a folder."""

import json
import shutil
from pathlib import Path
from typing import Any

from data import Refused
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

SMALL_FILES = ["*config.json", "tokenizer*", "vocab.json", "merges.txt", "*tokens*.json", "*.jinja"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
OPTIONAL_FILES = ["chat_template.jinja", "generation_config.json"]
GPT2_PROJECTIONS = ["c_attn", "c_proj", "c_fc"]
LLAMA_PROJECTIONS = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
DTYPES = {"fp32": "float32", "mixed_fp16": "float16"}


class Pretrained:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = self.fetch(SMALL_FILES)
        self.config_path = self.folder / "config.json"
        self.config = self.read_json(self.config_path)

    def fetch(self, patterns: list[str]) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns))
        except Exception as fault:  # of the name, the network or the disk
            cause = str(fault).splitlines()[0]
            raise Refused(f"{self.name} is no folder, and the hub says: {cause}") from None

    @staticmethod
    def read_json(path: Path) -> Any:
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as fault:
            raise Refused(f"{path} cannot be read as JSON: {fault}") from None
        if not isinstance(content, dict):
            raise Refused(f"{path} must hold a JSON object")
        return content

    def load_tokenizer(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as fault:
            cause = " ".join(str(fault).split())
            raise Refused(f"the tokeniser of {self.name} does not load: {cause}") from None
        # Without its files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise Refused(f"{self.name} has no tokeniser")
        return tokenizer

    def end_tokens(self) -> list[int]:
        generation = self.folder / "generation_config.json"
        settings = self.config | (self.read_json(generation) if generation.exists() else {})
        given = settings.get("eos_token_id")
        listed = given if isinstance(given, list) else [given]
        return [each for each in listed if isinstance(each, int)]

    def write_adapter_config(self, out: Path, rank: int, alpha: float) -> None:
        is_gpt2 = self.config["model_type"] == "gpt2"
        base = str(self.folder.resolve()) if Path(self.name).is_dir() else self.name
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": rank,
            "lora_alpha": alpha,
            "target_modules": GPT2_PROJECTIONS if is_gpt2 else LLAMA_PROJECTIONS,
            "fan_in_fan_out": is_gpt2,
        }
        (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")

    def write_all_but_weights(self, out: Path, tokenizer: Any, precision: str) -> None:
        dtype = DTYPES.get(precision, "bfloat16")
        config = self.config | {
            key: dtype for key in ("dtype", "torch_dtype") if key in self.config
        }
        (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for name in OPTIONAL_FILES:  # which an earlier model may have left
            (out / name).unlink(missing_ok=True)
        tokenizer.save_pretrained(out)
        if (generation := self.folder / "generation_config.json").exists():
            shutil.copyfile(generation, out / generation.name)
