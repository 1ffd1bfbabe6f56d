"""Turns a text, or JSON Lines, into samples of tokens."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from xopen import xopen

MAX_BYTES = 256 << 20
MIN_CONTEXT = 8
ROLES = ["system", "developer", "user", "assistant", "tool"]
# The tokeniser takes some hundred bytes for each character, so a long text goes in pieces.
PIECE = re.compile(r".{1,4000000}[^\n]{0,100000}\n?", re.DOTALL)

Tokenizer = Any
Span = tuple[int, int]  # of characters


class Refused(Exception):
    """Bad input. The message names the cause."""


@dataclass
class Sample:
    tokens: Any
    counts: Any  # whether the loss has each token as a label

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Sample":
        return Sample(self.tokens[part], self.counts[part])

    def has_label(self) -> bool:
        return bool(self.counts[1:].any())


@dataclass
class Corpus:
    """A text is one long sample. JSON Lines have one for each line."""

    path: Path
    is_text: bool
    samples: list[Sample]

    def hold_out_a_tenth(self) -> "Corpus":
        if self.is_text:
            (whole,) = self.samples
            cut = len(whole) * 9 // 10
            self.samples = [whole[:cut]]
            return Corpus(self.path, True, [whole[cut:]])
        if len(self.samples) < 2:
            raise Refused(f"{self.path} has one record; give it more, or give --validation")
        cut = len(self.samples) * 9 // 10
        self.samples, held_out = self.samples[:cut], self.samples[cut:]
        return Corpus(self.path, False, held_out)

    def longest(self) -> int:
        return max(map(len, self.samples))

    def windows(self, context: int) -> list[Sample]:
        """A text gives whole windows. A long record is cut from its end, so that its answer keeps
        the most of its question, and the pieces overlap by a token, so that no label is lost."""
        if self.is_text:
            (whole,) = self.samples
            if len(whole) < context:
                raise Refused(
                    f"{self.path} leaves {len(whole)} tokens for training or for validation, "
                    f"which is less than a --context of {context}"
                )
            return [whole[i : i + context] for i in range(0, len(whole) - context + 1, context)]
        pieces = (
            each[max(end - context, 0) : end]
            for each in self.samples
            for end in reversed(range(len(each), 0, 1 - context))
        )
        return [each for each in pieces if each.has_label()]


def read_text(path: Path) -> str:
    try:
        with xopen(path, "rb", threads=0) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Refused(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
        text: str = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as fault:
        line = fault.object.count(b"\n", 0, fault.start) + 1
        raise Refused(f"{path}, line {line}: this is not text in UTF-8 or UTF-16") from None
    except Refused:
        raise
    except Exception as fault:  # each decompressor has its own
        raise Refused(f"{path} cannot be read: {getattr(fault, 'strerror', 0) or fault}") from None
    if not text.strip():
        raise Refused(f"{path} is empty")
    return re.sub(r"\r\n?", "\n", text)


def checked_messages(messages: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(
        isinstance(each, dict)
        and isinstance(each.get("role"), str)
        and isinstance(each.get("content"), str)
        for each in messages
    ):
        raise Refused(f'"{key}" must be a list of objects, each with a "role" and a "content" text')
    for each in messages:
        if each["role"] not in ROLES:
            raise Refused(f"the role {json.dumps(each['role'])} is none of {', '.join(ROLES)}")
        refuse_any(each, ["tool_calls", "function_call"])
    return messages


def refuse_any(fields: dict[str, Any], unsupported: list[str]) -> None:
    """Fields that would change what is learnt. Others, such as an id, are passed over."""
    for key in unsupported:
        if fields.get(key):
            raise Refused(f'"{key}" is not supported here')


def render_chat(
    tokenizer: Tokenizer, messages: list[dict[str, Any]], first_answer: int
) -> tuple[str, list[Span]]:
    """An answer is what its message adds to the prompt that asks for it."""
    if not tokenizer.chat_template:
        raise Refused('this model has no chat template; give texts as "prompt" and "completion"')

    def render(count: int, asks: bool = False) -> str:
        try:
            text: str = tokenizer.apply_chat_template(
                messages[:count], tokenize=False, add_generation_prompt=asks
            )
        except Exception as fault:  # a template raises what it likes
            raise Refused(f"the chat template refuses it: {fault}") from None
        return text

    whole = render(len(messages))
    answers = []
    for i in range(max(first_answer, 1), len(messages)):
        if messages[i]["role"] == "assistant" and messages[i].get("weight") != 0:
            before, after = render(i, asks=True), render(i + 1)
            if not whole.startswith(after) or not after.startswith(before):
                raise Refused("the chat template rewrites earlier turns, which hides the answers")
            answers.append((len(before), len(after)))
    return whole, answers


def tokenize_record(tokenizer: Tokenizer, record: Any) -> Sample:
    keys = record.keys() & {"text", "messages", "completion"} if isinstance(record, dict) else set()
    if len(keys) != 1 or ("completion" in keys and "prompt" not in record):
        raise Refused('it must have one of "text", "messages", or "prompt" and "completion"')
    refuse_any(record, ["system", "tools", "functions", *["prompt"] * ("text" in keys)])
    is_chat = "messages" in keys or isinstance(record.get("completion"), list)
    if "messages" in keys:
        text, answers = render_chat(tokenizer, checked_messages(record["messages"], "messages"), 0)
    elif is_chat:
        asked, given = (checked_messages(record[key], key) for key in ("prompt", "completion"))
        text, answers = render_chat(tokenizer, asked + given, len(asked))
    else:
        parts = ("", record["text"]) if "text" in keys else (record["prompt"], record["completion"])
        if not all(isinstance(each, str) for each in parts):
            raise Refused('"text", "prompt" and "completion" must be strings')
        if not parts[1]:
            raise Refused("it has no answer or text to learn from")
        text = "".join(parts)
        text += "" if text.endswith(tokenizer.eos_token or "") else tokenizer.eos_token
        answers = [(len(parts[0]), len(text))]

    text.encode()  # JSON can spell half of a surrogate pair
    encoded = tokenizer(text, add_special_tokens=not is_chat, return_offsets_mapping=True)
    counts = [any(a < end <= b for a, b in answers) for _, end in encoded["offset_mapping"]]
    sample = Sample(np.array(encoded["input_ids"], np.int32), np.array(counts, np.uint8))
    if not sample.has_label():
        raise Refused("it has no answer or text to learn from")
    return sample


def records(tokenizer: Tokenizer, path: Path, text: str) -> Iterator[Sample]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield tokenize_record(tokenizer, json.loads(line))
        except json.JSONDecodeError as fault:
            raise Refused(f"{path}, line {number}: it is not a line of JSON: {fault.msg}") from None
        except RecursionError:
            raise Refused(f"{path}, line {number}: it is nested too deeply") from None
        except (Refused, ValueError) as fault:
            raise Refused(f"{path}, line {number}: {fault}") from None


def read_corpus(tokenizer: Tokenizer, path: Path) -> Corpus:
    text = read_text(path)
    is_named_json = re.search(r"\.(jsonl?|ndjson)(\.\w{2,3})?$", path.name, re.IGNORECASE)
    if is_named_json or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return Corpus(path, False, list(records(tokenizer, path, text)))
    pieces = (
        tokenizer(each, add_special_tokens=False)["input_ids"] for each in PIECE.findall(text)
    )
    tokens = np.fromiter(itertools.chain.from_iterable(pieces), np.int32)
    return Corpus(path, True, [Sample(tokens, np.ones(len(tokens), np.uint8))])


def write_samples(path: Path, samples: list[Sample]) -> None:
    """For samples.hpp."""
    arrays = {
        "tokens": np.concatenate([each.tokens for each in samples]),
        "counts": np.concatenate([each.counts for each in samples]),
        "starts": np.cumsum([0, *map(len, samples)], dtype=np.uint64),
    }
    save_file(arrays, path)
