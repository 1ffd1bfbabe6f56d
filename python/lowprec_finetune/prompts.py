"""Shows what the model reads and what it writes."""

import itertools
from typing import Any

from lowprec_finetune.terminal import Refused, say_quoted, shortened
from lowprec_finetune.tokens import Sample, Tokenizer

HELD_OUT_PROMPTS = 2

Prompt = dict[str, Any]  # as the program's job.hpp reads it


def start_of(sample: Sample) -> list[int]:
    """The question of a record, or the first words of a text."""
    first_label = int(sample.counts[1:].argmax()) + 1
    length = first_label if first_label > 1 else min(24, (len(sample) + 1) // 2)
    tokens: list[int] = sample.tokens[:length].tolist()
    return tokens


def prompt_of(tokens: list[int], most_written: int, shape: dict[str, Any]) -> Prompt:
    """A prompt that leaves no room for an answer loses its start."""
    if not tokens:
        raise Refused("--prompt is empty")
    if max(tokens) >= shape["vocabulary"]:
        raise Refused(f"the tokenizer gives token {max(tokens)}, past the model's vocab_size")
    room = shape["max_positions"]
    tokens = tokens[-max(room - most_written, room // 2) :]
    return {"tokens": tokens, "most_written": min(most_written, room - len(tokens))}


def continuation(tokenizer: Tokenizer, prompt: Prompt, written: list[int]) -> str:
    """Decoded alone, it could lose its first space."""
    whole: str = tokenizer.decode(prompt["tokens"] + written)
    return whole.removeprefix(tokenizer.decode(prompt["tokens"]))


def show_record(tokenizer: Tokenizer, sample: Sample) -> None:
    text = ""
    pairs = zip(sample.tokens.tolist(), sample.counts, strict=True)
    for counts, group in itertools.islice(itertools.groupby(pairs, lambda pair: pair[1]), 6):
        part = shortened(tokenizer.decode([token for token, _ in group]))
        text += f"[[{part}]]" if counts else part
    say_quoted("The model sees the data like this, and learns what is in [[ ]]:", text)
