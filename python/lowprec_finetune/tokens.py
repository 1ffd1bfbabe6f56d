"""Gives an example the tokens that the model will see in use, and marks those that it learns."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from lowprec_finetune.records import FOR_TEMPLATE, Chat, Completion, Message, refuse_key
from lowprec_finetune.terminal import Refused, one_line

# The tokenizer takes some hundred bytes for each character, so a long text goes in pieces.
PIECE = 1 << 16
# Tokenizers start a new token there: at a space between words, or on a line after a single break.
SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")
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

    def packed(self) -> bytes:
        """As samples.hpp reads it: a token that does not count has its bits inverted."""
        return bytes(np.where(self.counts, self.tokens, ~self.tokens).data)

    @staticmethod
    def unpacked(content: bytes) -> "Sample":
        stored = np.frombuffer(content, np.int32)
        return Sample.of(np.where(stored < 0, ~stored, stored), stored >= 0)

    def labels(self) -> int:
        return int(self.counts[1:].sum())

    def starts_with(self, start: list[int]) -> bool:
        return bool(self.tokens[: len(start)].tolist() == start)

    def after(self, start: list[int]) -> "Sample":
        """With the start tokens, once."""
        if self.starts_with(start):
            return self
        return Sample.of(np.append(start, self.tokens), np.append([0] * len(start), self.counts))


def pieces_of(lines: Iterable[str]) -> Iterator[str]:
    text = ""
    for line in lines:
        text += line
        start = 0
        while len(text) - start > 2 * PIECE:
            seam = SEAM.search(text, start + PIECE, start + 2 * PIECE)
            end = seam.start() if seam else start + PIECE
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


class Encoder:
    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        """`now` is the time that a chat template is told."""
        self.tokenizer, self.now = tokenizer, now
        probe = tokenizer("a", return_special_tokens_mask=True)
        self.start: list[int] = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        added = tokenizer.added_tokens_decoder.items()
        self.markers = {number for number, token in added if token.content.strip()}
        self.stops: set[int] = set()  # the tokens that have ended answers
        self.endings: dict[object, tuple[str, int | None]] = {}  # by the outline of a chat

    def encode(self, text: str) -> list[int]:
        text.encode()  # JSON can spell half of a surrogate pair
        tokens: list[int] = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return tokens

    def of_text(self, lines: Iterable[str]) -> Iterator[Sample]:
        """The text's tokens, a piece at a time."""
        before = ""
        for piece in pieces_of(lines):
            # Some tokenizers put a space before a text, so a piece follows the end of the last.
            known, tokens = self.encode(before), self.encode(before + piece)
            tokens = tokens[len(known) :] if tokens[: len(known)] == known else self.encode(piece)
            yield Sample.of(tokens, np.ones(len(tokens)))
            before = piece[-16:]

    def of_prompt(self, text: str, is_plain_text: bool) -> list[int]:
        """As the user's turn in a chat, if the model has a template."""
        if self.tokenizer.chat_template and not is_plain_text:
            return self.encode(self.render([{"role": "user", "content": text}], None, asks=True))
        tokens = self.encode(text)
        return tokens if tokens[: len(self.start)] == self.start else self.start + tokens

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
        self.check_template_has_all_of(chat)
        tokens: list[int] = []
        counts: list[int] = []
        for place in chat.answers:
            asked, answer = self.answered(*self.exchange(chat.messages[: place + 1], chat.tools))
            if asked[: len(tokens)] != tokens:
                yield Sample.of(tokens, counts)
                counts = []
            tokens = asked + answer
            counts = counts + [0] * (len(asked) - len(counts)) + [1] * len(answer)
        yield Sample.of(tokens, counts)

    def check_template_has_all_of(self, chat: Chat) -> None:
        lacking = "cannot be learnt, because this model's chat template leaves it out"
        messages, tools = chat.messages, chat.tools
        if tools and self.render(messages, tools) == self.render(messages, None):
            raise refuse_key("tools", lacking)
        for place, turn in enumerate(messages):
            for key in filter(turn.get, FOR_TEMPLATE):
                without = [*messages[:place], {k: v for k, v in turn.items() if k != key}]
                if self.render(messages[: place + 1], tools) == self.render(without, tools):
                    raise refuse_key(key, lacking)

    def exchange(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The prompt that asks for the last message, and what that message adds to it."""
        prompt, whole = self.render(messages[:-1], tools, asks=True), self.render(messages, tools)
        if not whole.startswith(prompt):
            raise Refused("the chat template rewrites earlier turns, which hides the answers")
        answer, (ending, stop) = whole[len(prompt) :], self.ending_of(messages, tools)
        if stop is None:
            # Generation stops only at a token, and this template ends its turns in plain text.
            return prompt, self.ended(answer.removesuffix(ending))
        self.stops.add(stop)
        return prompt, answer

    def ending_of(self, messages: list[Message], tools: Any) -> tuple[str, int | None]:
        """What the template writes after the last message's content, and the token to stop at."""
        outline = tuple((each["role"], bool(each["content"]), *each) for each in messages)
        if outline not in self.endings:
            marked = [
                each | {"content": each["content"] and f"(turn {i})"}
                for i, each in enumerate(messages[:-1])
            ] + [{"role": "assistant", "content": "(the answer)"}]
            text = self.render(marked, tools)
            for each in marked:
                if each["content"] not in text:
                    raise Refused(f'the chat template drops a turn with the role "{each["role"]}"')
            ending = text.rpartition("(the answer)")[2]
            stop = next((each for each in self.encode(ending) if each in self.markers), None)
            self.endings[outline] = ending, stop
        return self.endings[outline]

    def render(self, messages: list[Message], tools: Any, asks: bool = False) -> str:
        try:
            template = self.tokenizer.get_chat_template(tools=tools)
            dated = ASKS_THE_TIME.sub(lambda call: repr(self.now.strftime(call[2])), template)
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=asks,
                chat_template=dated,
            )
        except Exception as fault:  # a template raises what it likes
            raise Refused(f"the chat template refuses it: {one_line(fault)}") from None
        return text
