"""The files that make a folder a model, and whether this command wrote them."""

import hashlib
import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
INDEX = "model.safetensors.index.json"
WEIGHTS = ["model.safetensors", "model*-of-*.safetensors", INDEX]
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = ["adapter_config.json", ADAPTER_WEIGHTS]
OTHER_WEIGHTS = ["pytorch_model*.bin*", "adapter_model.bin", "tf_model*.h5", "flax_model*.msgpack"]
MANIFEST = "lowprec_finetune.json"  # the SHA-256 of each file that the command wrote
PLOT, RECORD = "finetune_loss.svg", "finetune_run.json"
MODEL_FILES = [*SMALL_FILES, *WEIGHTS, *ADAPTER_FILES, *OTHER_WEIGHTS, PLOT, RECORD, MANIFEST]
BASE = "base"  # the folder of an adapter's own base model


def files_in(folder: Path, patterns: list[str]) -> list[str]:
    """Unlike glob, it also finds links that lead nowhere."""
    places = {(folder / each).parent for each in patterns}
    found = (each for place in places if place.is_dir() for each in place.iterdir())
    names = (each.relative_to(folder).as_posix() for each in found)
    return sorted(name for name in names if any(fnmatch(name, each) for each in patterns))


def copy_files(source: Path, patterns: list[str], target: Path) -> None:
    for name in files_in(source, patterns):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def all_files_in(folder: Path) -> list[str]:
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_in(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_manifest(folder: Path) -> None:
    write_json(folder / MANIFEST, {each: digest(folder / each) for each in all_files_in(folder)})


def foreign_files(folder: Path, names: list[str]) -> list[str]:
    """Those that the command did not write, or that have changed since."""
    digests = json_in(folder / MANIFEST)

    def is_ours(name: str) -> bool:
        path = folder / name
        return name in digests and path.is_file() and digests[name] == digest(path)

    return [each for each in names if not (digests if each == MANIFEST else is_ours(each))]
