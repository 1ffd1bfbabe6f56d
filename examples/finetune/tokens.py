"""Gives an example the tokens that the model will see in use, and marks those that it learns."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from records import Chat, Completion, Message
from terminal import Refused, one_line

# The tokenizer takes some hundred bytes for each character, so a long text goes in pieces.
PIECE = re.compile(r".{1,4000000}[^\n]{0,100000}\n?", re.DOTALL)
ASKS_THE_TIME = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Tokenizer = Any


@dataclass
class Sample:
    tokens: Any
    counts: Any  # whether the loss has each token as a label

    @staticmethod
    def of(tokens: Any, counts: Any) -> "Sample":
        return Sample(np.asarray(tokens, np.int32), np.asarray(counts, np.uint8))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> "Sample":
        return Sample(self.tokens[part], self.counts[part])

    def labels(self) -> int:
        return int(self.counts[1:].sum())

    def starts_with(self, start: list[int]) -> bool:
        return bool(self.tokens[: len(start)].tolist() == start)

    def after(self, start: list[int]) -> "Sample":
        """With the start tokens, once."""
        if self.starts_with(start):
            return self
        return Sample.of(np.append(start, self.tokens), np.append([0] * len(start), self.counts))


class Encoder:
    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        """`now` is the time that a chat template is told."""
        self.tokenizer, self.now = tokenizer, now
        probe = tokenizer("a", return_special_tokens_mask=True)
        self.start: list[int] = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        added = tokenizer.added_tokens_decoder.items()
        self.markers = {number for number, token in added if token.content.strip()}
        self.stops: set[int] = set()  # the tokens that have ended answers

    def encode(self, text: str) -> list[int]:
        text.encode()  # JSON can spell half of a surrogate pair
        tokens: list[int] = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return tokens

    def of_text(self, text: str) -> Sample:
        pieces = map(self.encode, PIECE.findall(text))
        tokens = np.fromiter(itertools.chain.from_iterable(pieces), np.int32)
        return Sample.of(tokens, np.ones(len(tokens), np.uint8))

    def of_example(self, example: Completion | Chat) -> list[Sample]:
        if isinstance(example, Chat):
            return list(self.of_chat(example))
        asked, answer = self.answered(example.prompt, self.ended(example.completion))
        return [Sample.of(asked + answer, [0] * len(asked) + [1] * len(answer)).after(self.start)]

    def ended(self, answer: str) -> str:
        end: str | None = self.tokenizer.eos_token
        if not end:
            raise Refused("the tokenizer has no eos_token, so the model could not learn to stop")
        self.stops.add(self.tokenizer.eos_token_id)
        return answer if answer.endswith(end) else answer + end

    def answered(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """In use, the prompt is tokenized alone, so no token may span it and its answer."""
        asked, whole = self.encode(prompt), self.encode(prompt + answer)
        if whole[: len(asked)] == asked:
            return asked, whole[len(asked) :]
        # Some tokenizers put a space before a text, so the answer may have to follow something.
        for lead in ("", "\n", "0", "|"):
            rest = self.encode(lead + answer)[len(self.encode(lead)) :]
            if self.tokenizer.decode(asked + rest) == self.tokenizer.decode(whole):
                return asked, rest
        raise Refused("the tokenizer cannot spell the answer apart from its prompt")

    def of_chat(self, chat: Chat) -> Iterator[Sample]:
        """One sample, unless a prompt spells the earlier turns otherwise than they were written."""
        if not self.tokenizer.chat_template:
            raise Refused(
                'this model has no chat template; give texts as "prompt" and "completion"'
            )
        tokens: list[int] = []
        counts: list[int] = []
        for place in chat.answers:
            asked, answer = self.answered(*self.exchange(chat.messages[: place + 1]))
            if asked[: len(tokens)] != tokens:
                yield Sample.of(tokens, counts)
                counts = []
            tokens = asked + answer
            counts = counts + [0] * (len(asked) - len(counts)) + [1] * len(answer)
        yield Sample.of(tokens, counts)

    def exchange(self, messages: list[Message]) -> tuple[str, str]:
        """The prompt that asks for the last message, and what that message adds to it."""
        prompt, whole = self.render(messages[:-1], asks=True), self.render(messages)
        if not whole.startswith(prompt):
            raise Refused("the chat template rewrites earlier turns, which hides the answers")
        answer, ending = whole[len(prompt) :], self.ending_of(messages)
        stop = next((each for each in self.encode(ending) if each in self.markers), None)
        if stop is None:
            # Generation stops only at a token, and this template ends its turns in plain text.
            return prompt, self.ended(answer.removesuffix(ending))
        self.stops.add(stop)
        return prompt, answer

    def ending_of(self, messages: list[Message]) -> str:
        """What the template writes after the last message's content."""
        marked = [each | {"content": f"(turn {i})"} for i, each in enumerate(messages)]
        text = self.render(marked)
        for each in marked:
            if each["content"] not in text:
                raise Refused(f'the chat template drops a turn with the role "{each["role"]}"')
        return text.rpartition(marked[-1]["content"])[2]

    def render(self, messages: list[Message], asks: bool = False) -> str:
        try:
            template = self.tokenizer.get_chat_template()
            dated = ASKS_THE_TIME.sub(lambda call: repr(self.now.strftime(call[2])), template)
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=asks, chat_template=dated
            )
        except Exception as fault:  # a template raises what it likes
            raise Refused(f"the chat template refuses it: {one_line(fault)}") from None
        return text
