"""A model's files, from the hub or a folder."""

import contextlib
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors then reads bfloat16)
import numpy as np
from huggingface_hub import errors, snapshot_download, utils
from safetensors import SafetensorError, safe_open

from lowprec_finetune.model_folder import (
    INDEX,
    SMALL_FILES,
    TOKENIZER_FILES,
    copy_files,
    files_in,
    json_in,
)
from lowprec_finetune.terminal import Refused, one_line

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by their digits
TABLE = re.compile(r"(lm_head|(model\.)?embed_tokens|(transformer\.)?wte)\.weight")
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not os.isatty(2):
        utils.disable_progress_bars()


def explain(name: str, fault: BaseException) -> str:
    """The client's first line is only a status and the number of the request."""
    while fault.__cause__ and not isinstance(fault, errors.HfHubHTTPError):
        fault = fault.__cause__
    said = one_line(getattr(fault, "server_message", None) or fault).rstrip(".")
    if isinstance(fault, errors.GatedRepoError):
        return (
            f"{name} is a gated model. The hub says: {said}. Ask for access at "
            f"https://huggingface.co/{name}, and {LOG_IN}"
        )
    if isinstance(fault, errors.HfHubHTTPError) and fault.response.status_code in (401, 403, 404):
        return (
            f"{name} is no folder, and no model that the hub shows you. It says: {said}. "
            f"Check the spelling; for a private model, {LOG_IN}"
        )
    if isinstance(fault, errors.HFValidationError):
        return f"{name} is no folder, and no name on the hub, which would be OWNER/MODEL"
    return f"{name} is no folder, and cannot be fetched from the hub: {said}"


def listed_tokens(given: object) -> list[int]:
    return [
        each for each in (given if isinstance(given, list) else [given]) if isinstance(each, int)
    ]


def fetch(name: str, patterns: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as fault:  # of the name, the network or the disk
        raise Refused(explain(name, fault)) from None


def read_json(path: Path) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as fault:
        raise Refused(f"{path} cannot be read as JSON: {fault}") from None
    if not isinstance(content, dict):
        raise Refused(f"{path} must hold a JSON object")
    return content


class Pretrained:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = fetch(self.name, SMALL_FILES)
        self.small_files = self.folder  # all but the weights
        self.config = read_json(self.folder / "config.json")
        generation = self.folder / "generation_config.json"
        # transformers takes these from config.json only where that file is missing.
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        defaults = {key: self.config[key] for key in keys if key in self.config}
        self.generation = read_json(generation) if generation.exists() else defaults

    def fetch_weights(self) -> None:
        self.folder = fetch(self.name, [*SMALL_FILES, "model*.safetensors", INDEX])

    def take_tokenizer(self, source: Path, copy: Path) -> None:
        """Uses the one in an adapter's folder, if that has one."""
        if {"tokenizer.json", "vocab.json", "tokenizer.model"} & {
            *files_in(source, TOKENIZER_FILES)
        }:
            copy_files(
                self.folder, [each for each in SMALL_FILES if each not in TOKENIZER_FILES], copy
            )
            copy_files(source, TOKENIZER_FILES, copy)
            self.small_files = copy

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast  # which takes seconds

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.small_files, trust_remote_code=False)
            # A model's own class knows its special tokens, but rebuilds the rest of tokenizer.json,
            # and so can give other tokens than the model was trained on.
            if (self.small_files / "tokenizer.json").exists():
                special = tokenizer.special_tokens_map
                tokenizer = PreTrainedTokenizerFast.from_pretrained(self.small_files, **special)
        except Exception as fault:
            cause = one_line(fault)
            raise Refused(f"the tokenizer of {self.name} does not load: {cause}") from None
        # Without its files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise Refused(f"{self.name} has no tokenizer")
        if tokenizer.eos_token is None and (ends := self.end_tokens()):
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(ends[0])
        return tokenizer

    def end_tokens(self) -> list[int]:
        return listed_tokens(self.generation.get("eos_token_id"))

    def weight_files(self) -> list[Path]:
        """The single file comes first, as in transformers."""
        shards = json_in(self.folder / INDEX).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
        single = self.folder / "model.safetensors"
        paths = [single] if single.exists() else [self.folder / each for each in sorted(names)]
        return [each for each in paths if each.is_file()]

    def dtype(self) -> str:
        """That of most weights. config.json may lack it, or be wrong."""
        counts: Counter[str] = Counter()
        for path in self.weight_files():
            # The program says what is wrong with a file.
            with contextlib.suppress(SafetensorError), safe_open(path, "numpy") as file:
                names = file.keys()
                matrices = (file.get_slice(each) for each in names if each.endswith("proj.weight"))
                counts.update(each.get_dtype() for each in matrices)
        return max(DTYPES, key=counts.__getitem__)

    def rows_of(self, name: str, rows: list[int]) -> Any:
        for path in self.weight_files():
            with contextlib.suppress(SafetensorError), safe_open(path, "numpy") as file:
                return np.concatenate([file.get_slice(name)[i : i + 1] for i in rows])
        raise Refused(f"{self.name} has no tensor {name}")

    def has_own_output_layer(self) -> bool:
        """Whether its files have one that differs from the embeddings. transformers then unties the
        two, whatever config.json says."""
        tables: dict[str, Any] = {}
        with contextlib.suppress(SafetensorError), contextlib.ExitStack() as closing:
            for path in self.weight_files():
                file = closing.enter_context(safe_open(path, "numpy"))
                names = filter(TABLE.fullmatch, file.keys())
                tables |= {name: file.get_slice(name) for name in names}
            if len(tables) == 2:
                a, b = tables.values()
                rows = a.get_shape()[0]
                parts = (slice(i, min(i + 4096, rows)) for i in range(0, rows, 4096))
                is_alike = a.get_shape() == b.get_shape()
                return not (is_alike and all(np.array_equal(a[i], b[i]) for i in parts))
        return False
