"""Reads JSON Lines, an array of JSON, or values of JSON that follow one another."""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import ijson

from lowprec_finetune.terminal import Refused
from lowprec_finetune.text_file import MAX_LINE, TextFile

HALF_A_PAIR = re.compile(r"(?i)(?<!\\)\\ud[89ab]..(?!\\ud[c-f])(?=.{6})", re.DOTALL)

Records = Iterator[tuple[str, Any]]  # each with its place, such as "line 3"


def refuse_repeat(key: str) -> Refused:
    return Refused(f"it has the key {json.dumps(key)} twice")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise refuse_repeat(key)
    return fields


class KeysOnce(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise refuse_repeat(key)
        super().__setitem__(key, value)


def json_lines(file: TextFile, advice: str) -> Records:
    """An array on a line is a list of records."""
    for number, line in enumerate(file.lines, 1):
        place = f"line {number}"
        if len(line) == MAX_LINE:
            raise Refused(f"{file.path}, {place}: it is over the limit of {MAX_LINE >> 20} MiB")
        try:
            value = json.loads(line, object_pairs_hook=without_repeats) if line.strip() else []
        except RecursionError:
            raise Refused(f"{file.path}, {place}: it is nested too deeply") from None
        except (Refused, ValueError) as fault:
            cause = getattr(fault, "msg", fault)
            raise Refused(f"{file.path}, {place}: it is not valid JSON: {cause}{advice}") from None
        if isinstance(value, list):
            yield from ((f"{place}, record {i}", each) for i, each in enumerate(value, 1))
        else:
            yield place, value


def with_floats(value: Any) -> Any:
    """ijson gives decimals, and its option for floats would refuse large integers."""
    if isinstance(value, dict):
        return {key: with_floats(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_floats(each) for each in value]
    return float(value) if isinstance(value, Decimal) else value


def json_document(file: TextFile, advice: str) -> Records:
    is_array = file.head.startswith("[")
    found = ijson.sendable_list()
    parser = ijson.items_coro(
        found, "item" * is_array, multiple_values=not is_array, map_type=KeysOnce
    )
    records, number, pending = itertools.count(1), 1, 0

    def taken() -> list[tuple[str, Any]]:
        values = [(f"line {number}, record {next(records)}", with_floats(each)) for each in found]
        found.clear()
        return values

    try:
        for line in file.lines:
            if HALF_A_PAIR.search(line):  # which ijson would read as a question mark
                raise ijson.JSONError("it has half of a pair of surrogates")
            for start in range(0, len(line), 1 << 16):  # An array may be one long line.
                parser.send(piece := line[start : start + (1 << 16)].encode())
                if (pending := 0 if found else pending + len(piece)) > MAX_LINE:
                    raise ijson.JSONError(f"a record is over the limit of {MAX_LINE >> 20} MiB")
                yield from taken()
            number += line.endswith("\n")
        parser.close()
        yield from taken()
    except RecursionError:
        raise Refused(f"{file.path}, line {number}: it is nested too deeply") from None
    except (Refused, ijson.JSONError, UnicodeError) as fault:
        if str(fault).startswith(str(file.path)):
            raise
        cause = str(fault).partition("\n")[0].rstrip(".")
        raise Refused(
            f"{file.path}, line {number}: it is not valid JSON: {cause}{advice}"
        ) from None
    finally:
        with contextlib.suppress(ijson.JSONError):
            parser.close()


def json_records(file: TextFile, advice: str = "") -> Records:
    """`advice` ends the message about a file that is no JSON."""
    try:
        json.loads(file.head.partition("\n")[0])
    except (ValueError, RecursionError):
        return json_document(file, advice)
    return json_lines(file, advice)
