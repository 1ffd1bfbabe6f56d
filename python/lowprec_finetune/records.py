"""What a record asks to be learnt. Each key is used, or known to be harmless, or refused."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lowprec_finetune.terminal import Refused

FORMS = [
    ("messages",),
    ("conversations",),  # ShareGPT
    ("prompt", "completion"),
    ("instruction", "input", "output"),  # Alpaca
    ("instruction", "output"),
    ("text",),
]
KEYS = sorted({"system", "tools", *(key for form in FORMS for key in form)})
ROLES = ["system", "developer", "user", "assistant", "tool"]
SHAREGPT_KEYS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
# These parts of a turn are learnt only where the chat template writes them.
FOR_TEMPLATE = ["tool_calls", "reasoning_content"]
# These keys can leave an answer out. A "label" of 0 or 1 is more likely a class to be learnt.
BOOLEANS = {"true": True, "false": False}
NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}
SWITCHES = {"label": BOOLEANS, "train": BOOLEANS | NUMBERS, "weight": BOOLEANS | NUMBERS}

# These match the words of a key. The last word of "prompt_id" makes it a note about the prompt.
ENDS_A_NOTE = re.compile(
    "id|uuid|uid|idx|index|hash|url|uri|date|time|timestamp|at|name|type|version|lang|language"
    "|count|len|length|size|tokens|score|source|model|path|file|filename|year|page|number"
)
CHANGES_LEARNING = re.compile(
    "(prompt|completion|text|message|conversation|dialog|dialogue|chat|turn|history|system|sys"
    "|instruction|input|output|question|answer|query|response|reply|context|content|body|passage"
    "|document|target|solution|summary|translation|prefix|suffix|user|human|assistant|reasoning"
    "|thinking|choice|option|chosen|rejected|tool|function|image|audio|video|label|train|training"
    "|trainable|weight|mask|masked|loss|reward|skip|ignore|exclude|q|a"
    "|ans|result|gold|truth|expected|ideal|tgt|bot|gpt|persona|preamble)s?"
    "|[a-z]+(prompt|message|instruction|answer|response)s?"  # a table's header loses its capitals
)
IS_A_NOTE = re.compile(
    "(meta|metadata|info|source|origin|dataset|subset|split|title|author|license|category"
    "|categories|topic|subject|domain|tag|keyword|task|difficulty|note|comment|created|updated)s?"
)
# Any key may mark an answer as bad by its value, and these also by a number or a yes.
SAYS_BAD = re.compile("false|bad|poor|wrong|incorrect|invalid|rejected|thumbs?.?down|disliked?")
PRAISES = re.compile(
    "good|ok|correct|valid|accept(ed)?|approved|verified|passed|helpful|desirable|preferred|keep"
    "|use|include|learn|rating|score|quality|feedback|vote|thumbs?"
)
BLAMES = re.compile(
    "bad|wrong|incorrect|invalid|reject|negative|deleted|flagged|toxic|harmful|unsafe|spam|drop"
)

Message = dict[str, Any]


@dataclass
class Completion:
    """A text is the completion of an empty prompt."""

    prompt: str
    completion: str


@dataclass
class Chat:
    messages: list[Message]
    answers: list[int]  # the places of those that count in the loss
    tools: list[Any] | None = None  # the schemas of those that the assistant may call


def quoted(keys: Iterable[str], between: str = ", ") -> str:
    return between.join(json.dumps(each) for each in keys)


def has_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (len(value.split()) > 1 or not value.isascii())


def words_of(key: str) -> list[str]:
    return [each.lower() for each in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]


def changes_learning(key: str, value: Any, lacks_answer: bool) -> bool:
    """No list has every name, so a key that is unknown is judged by its value. Beside a text, even
    one word may be the answer to it."""
    words = words_of(key)
    if value in ("", [], {}) or (words and ENDS_A_NOTE.fullmatch(words[-1])):
        return False
    if any(map(CHANGES_LEARNING.fullmatch, words)):
        return True
    if any(map(IS_A_NOTE.fullmatch, words)):
        inner = value.items() if isinstance(value, dict) else ()
        return any("system" in words_of(name) and has_prose(each) for name, each in inner)
    is_word = isinstance(value, str) and any(map(str.isalpha, value))
    return has_prose(value) or (lacks_answer and is_word)


def may_mark_as_bad(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(may_mark_as_bad(*each) for each in value.items())
    words, said = words_of(key), str(value).strip().lower()
    if any(map(BLAMES.fullmatch, words)):
        return said in ("true", "yes", "y", "1", "1.0")
    if key in SWITCHES or any(map(PRAISES.fullmatch, words)):
        return bool(SAYS_BAD.fullmatch(said) or re.fullmatch(r"no?|down|0|0\.0|-[\d.]+", said))
    return bool(SAYS_BAD.fullmatch(said))


def refuse_key(key: str, cause: str) -> Refused:
    return Refused(f"{json.dumps(key)} {cause}. If it is only a note, give --ignore-key {key!r}")


def is_on(key: str, value: Any) -> bool:
    """A table spells every value as a string, and so does some JSON."""
    if (meaning := SWITCHES[key].get(str(value).strip().lower())) is None:
        usual = "0 or 1" if key == "weight" else "true or false"
        raise refuse_key(key, f"is {json.dumps(value)[:40]}, but must be {usual}")
    return meaning


def parsed(key: str, value: Any, kind: type) -> Any:
    """Data sets often store it as a string of JSON, and chat templates expect it parsed."""
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, kind):
        raise refuse_key(key, f"must hold {'a list' if kind is list else 'objects'} of JSON")
    return value


def tool_call(given: Any) -> dict[str, Any]:
    """In the form that transformers documents."""
    call = parsed("tool_calls", given, dict)
    function = parsed("tool_calls", call.get("function", call), dict)
    if not isinstance(function.get("name"), str):
        raise refuse_key("tool_calls", 'has a call without a "name"')
    arguments = parsed("tool_calls", function.get("arguments") or {}, dict)
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


@dataclass
class RecordReader:
    """Reads a file's records, and keeps count of what they had."""

    keys_to_ignore: list[str]
    columns: dict[str, str]  # our key for each of the file's
    forms: Counter[tuple[str, ...]] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)  # answers, by the key that said so
    ignored: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)  # the keys of `columns` that occur, in lower case

    def read(self, given: Any) -> Completion | Chat | None:
        """None for a record whose answers are all left out."""
        record = self.renamed(self.with_values(given)) if isinstance(given, dict) else {}
        form = next((each for each in FORMS if record.keys() >= set(each)), None)
        if form is None:
            raise Refused(
                'it must be an object with one of "text", "messages", "conversations", "prompt" '
                'and "completion", or "instruction" and "output", but has '
                + (quoted(record) or "no key")
                + ". To map other names, give flags such as --column instruction=question"
            )
        left_out_before = self.left_out.total()
        example = self.example_of({key: record.pop(key) for key in form})
        if form == ("text",) and "label" in record:
            raise refuse_key("label", 'would be dropped; give a "prompt" and a "completion"')
        if isinstance(example, Chat):
            # Some data sets repeat a chat's first question under a key of its own.
            said = [each["content"] for each in example.messages]
            record = {k: v for k, v in record.items() if k in SWITCHES or v not in said}
            self.take_context(example, record)
        self.pass_over(record, lacks_answer=form == ("text",))
        if not self.is_wanted(record):
            return None
        if not (example.answers if isinstance(example, Chat) else example.completion):
            if self.left_out.total() > left_out_before:
                return None
            raise Refused("it has no answer or text to learn from")
        self.forms[form] += 1
        return example

    def renamed(self, fields: dict[str, Any]) -> dict[str, Any]:
        ours = {key: key for key in KEYS} | {k.lower(): v for k, v in self.columns.items()}
        record: dict[str, Any] = {}
        for key, value in fields.items():
            name = ours.get(key.strip().lower(), key)
            if name in record:
                rivals = quoted(k for k in fields if ours.get(k.strip().lower()) == name)
                raise Refused(f'{rivals} would both be "{name}"; give one to --ignore-key')
            record[name] = value
            if key.strip().lower() in ours:
                self.mapped.add(key.strip().lower())
        return record

    @staticmethod
    def take_context(chat: Chat, record: dict[str, Any]) -> None:
        """Moves the record's tools and its system prompt into the chat."""
        chat.tools = parsed("tools", record.pop("tools", None) or [], list) or None
        system = record.get("system")
        if (
            system
            and isinstance(system, str)
            and chat.messages
            and chat.messages[0]["role"] != "system"
        ):
            chat.messages.insert(0, {"role": "system", "content": record.pop("system")})
            chat.answers = [place + 1 for place in chat.answers]

    def example_of(self, fields: dict[str, Any]) -> Completion | Chat:
        is_chat = fields.keys() & {"messages", "conversations"}
        if is_chat or isinstance(fields.get("completion"), list):
            parts = [self.checked_turns(key, value) for key, value in fields.items()]
            messages = [turn for part in parts for turn in part]
            first = max(len(messages) - len(parts[-1]), 1)
            places = (i for i in range(first, len(messages)) if messages[i]["role"] == "assistant")
            return Chat(messages, [i for i in places if self.is_wanted(messages[i])])
        if not all(isinstance(each, str) for each in fields.values()):
            raise Refused(f"{quoted(fields, ' and ')} must hold strings")
        *asked, answer = fields.values()
        if "instruction" not in fields:
            return Completion("".join(asked), answer)
        question = {"role": "user", "content": "\n\n".join(filter(None, asked))}
        return Chat([question, {"role": "assistant", "content": answer}], [1] if answer else [])

    def checked_turns(self, key: str, given: Any) -> list[Message]:
        wrong = Refused(
            f'"{key}" must be a list of objects, each with a "role" and a "content" text'
        )
        if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
            raise wrong
        turns: list[Message] = []
        for turn in map(self.with_values, given):
            if not turn.keys() & {"role", "content"}:
                turn = {SHAREGPT_KEYS.get(name, name): value for name, value in turn.items()}
            if turn.get("role") == "function_call":  # ShareGPT's
                calls = [turn.get("content")]
                # What the assistant says before a call belongs to the same turn.
                goes_on = (
                    turns
                    and turns[-1].keys() == {"role", "content"}
                    and turns[-1]["role"] == "assistant"
                )
                turn |= turns.pop() if goes_on else {"role": "assistant", "content": ""}
                turn["tool_calls"] = calls
            if calls := turn.pop("tool_calls", None):
                calls = [*map(tool_call, parsed("tool_calls", calls, list))]
                turn = {"content": ""} | turn | {"tool_calls": calls}
            role, content = turn.pop("role", None), self.text_of(turn.pop("content", None))
            passed_on = [*FOR_TEMPLATE, *(["name", "tool_call_id"] if role == "tool" else [])]
            self.pass_over({k: v for k, v in turn.items() if k not in passed_on})
            if not isinstance(role, str) or not isinstance(content, str):
                raise wrong
            if (role := SHAREGPT_ROLES.get(role, role)) not in ROLES:
                raise Refused(f"the role {json.dumps(role)} is none of {', '.join(ROLES)}")
            for switch in SWITCHES:
                if role != "assistant" and switch in turn and is_on(switch, turn[switch]):
                    raise refuse_key(switch, "asks to learn a turn that is not the assistant's")
            turns.append(turn | {"role": role, "content": content})
        return turns

    def text_of(self, content: Any) -> Any:
        """Joins a list of parts."""
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise Refused(f'"content" has a part that is no text: {json.dumps(part)[:40]}')
            if part.get("type", "text") not in ("text", "input_text", "output_text"):
                raise Refused(f'"content" has a part of the type {json.dumps(part["type"])}')
            for key, value in self.with_values(part).items():
                if key != "text" and may_mark_as_bad(key, value):
                    raise refuse_key(key, "cannot leave out a part of a turn")
        return "".join(part["text"] for part in content)

    def with_values(self, fields: dict[str, Any]) -> dict[str, Any]:
        # A table's keys are in lower case, however its header spells them.
        unwanted = {each if each in fields else each.lower() for each in self.keys_to_ignore}
        self.ignored |= fields.keys() & unwanted
        return {k: v for k, v in fields.items() if v is not None and k not in unwanted}

    def pass_over(self, fields: dict[str, Any], lacks_answer: bool = False) -> None:
        for key, value in fields.items():
            if key in SWITCHES:
                continue
            if may_mark_as_bad(key, value):
                raise refuse_key(key, 'may mark a bad answer; leave that out with "train": false')
            if changes_learning(key, value, lacks_answer):
                raise refuse_key(key, "is not supported here; move it into what is learnt")
            self.ignored.add(key)

    def is_wanted(self, fields: dict[str, Any]) -> bool:
        switched_off = [key for key in SWITCHES if key in fields and not is_on(key, fields[key])]
        self.left_out.update(switched_off[:1])
        return not switched_off

    def summary(self) -> str:
        forms = (
            f"{count:,} records with {quoted(form, ' and ')}" for form, count in self.forms.items()
        )
        mapped = (
            f"{json.dumps(k)} as {json.dumps(v)}"
            for k, v in self.columns.items()
            if k.lower() in self.mapped
        )
        parts = [
            *forms,
            *mapped,
            *(f'{n:,} answers left out by "{k}"' for k, n in self.left_out.items()),
        ]
        parts += [f"ignoring {quoted(sorted(self.ignored)[:20])}"] if self.ignored else []
        return ", ".join(parts)
