"""Reads pairs of sentences from JSON, JSON Lines, CSV or TSV."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowprec_finetune.json_records import json_records
from lowprec_finetune.tables import MARKDOWN_RULE, SEPARATORS, TITLE_LINES, rows_of
from lowprec_finetune.terminal import Refused, say
from lowprec_finetune.text_file import MAX_LINE, TextFile

Pair = tuple[str, str]
Records = Iterator[tuple[str, Any]]  # each with its place in the file

FIRST = "anchor|query|question|prompt|premise|source|(sentence|text)_?[1a]"
SECOND = "positive|passage|answer|completion|hypothesis|target|(sentence|text)_?[2b]"
NO_TEXT = "id|index|"  # pandas leaves its index without a name
NO_MATCH = r"label|score|(hard_)?neg(ative)?(_?\d+)?"


def json_pairs(file: TextFile) -> Records:
    """A line such as ["a", "b"] comes as two records, which are joined here."""
    for line, group in itertools.groupby(json_records(file), lambda r: r[0].split(",")[0]):
        records = list(group)
        if all(isinstance(value, str) for _, value in records):
            yield line, [value for _, value in records]
        else:
            yield from records


def rows_in(path: Path, text: str, separator: str) -> list[tuple[str, list[str]]]:
    csv.field_size_limit(MAX_LINE)
    # Many files with tabs quote nothing, and then a sentence may start with a quotation mark.
    tabs = {line.count("\t") for line in text.split("\n") if line.strip()}
    is_one_row_per_line = separator == "\t" and len(tabs) == 1
    for quote in ['"', None] if separator == "\t" else ['"']:
        reader = csv.reader(
            io.StringIO(text),
            delimiter=separator,
            quotechar=quote,
            skipinitialspace=True,
            strict=True,
        )
        try:
            rows = [(f"line {reader.line_num}", row) for row in reader]
        except csv.Error as fault:
            cause = f"{path}, line {reader.line_num}: {fault}"
            continue
        if not (is_one_row_per_line and any("\n" in cell for _, row in rows for cell in row)):
            # This drops empty rows too.
            return [each for each in rows if not all(map(MARKDOWN_RULE.fullmatch, each[1]))]
    raise Refused(cause)


def separator_of(text: str) -> str:
    """The one that splits most lines. Sentences have commas too, so those lose a tie."""
    lines = text[:100_000].split("\n")
    return max(
        sorted(SEPARATORS, key=",".__eq__),
        key=lambda each: sum(len(row) > 1 for row in rows_of(lines, each)),
    )


def table_pairs(path: Path, text: str, columns: list[str]) -> Records:
    rows = rows_in(path, text, separator_of(text))
    known = "|".join([FIRST, SECOND, NO_MATCH, "id|text|sentence", *map(re.escape, columns)])
    names = [[cell.strip().lower() for cell in row] for _, row in rows[:TITLE_LINES]]
    headers = [sum(bool(re.fullmatch(known, name)) for name in row) >= 2 for row in names]
    if not any(headers):
        if rows and not columns:
            say(f"{path}: the first row is read as a pair. If it is a header, give --columns.")
        yield from rows
        return
    if start := headers.index(True):
        say(f"{path}: {rows[start][0]} is read as the header, and the lines above it are skipped.")
    if twice := [name for name in names[start] if name and names[start].count(name) > 1]:
        raise Refused(f"{path}, {rows[start][0]}: it has the column {json.dumps(twice[0])} twice")
    for place, row in rows[start + 1 :]:
        if len(row) != len(names[start]):
            raise Refused(f"{path}, {place}: it has {len(row)} columns, unlike the header")
        if [cell.strip().lower() for cell in row] != names[start]:  # joined files repeat a header
            yield place, dict(zip(names[start], row, strict=True))


def pair_of(record: Any, columns: list[str], ranks: dict[str, int]) -> Pair:
    """`ranks` keeps the order in which keys first appeared, which later records need not follow."""
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        for key in fields:
            ranks.setdefault(key, len(ranks))
        # By name where the names tell, because an anchor is matched against the others' positives.
        texts = sorted(
            (key for key in fields if not re.fullmatch(NO_TEXT, key)),
            key=lambda key: (bool(re.fullmatch(SECOND, key)), ranks[key]),
        )
        if missing := [key for key in columns if key not in fields]:
            raise Refused(f"it has no {json.dumps(missing[0])}")
        if not columns and len(texts) < 2:
            raise Refused(f"it must have two sentences, and has only {json.dumps(texts)}")
        if not columns and (len(texts) > 2 or any(re.fullmatch(NO_MATCH, key) for key in texts)):
            # A further column may be a label, which says that some pairs do not belong together.
            raise Refused(
                f"it has {', '.join(map(json.dumps, texts))}, and every pair is learnt as a "
                "match; keep only the matches, and name their two columns with --columns"
            )
        record = [fields[key] for key in columns or texts]
    elif columns:
        raise Refused("--columns needs a header with both names")
    if isinstance(record, list) and len(record) > 2:
        raise Refused(
            f"it must have two sentences, and has {len(record)} columns; "
            "to choose two by their names in a header, give --columns"
        )
    if not isinstance(record, list) or len(record) != 2:
        raise Refused("it must have two sentences, in two columns or under two keys")
    if not all(isinstance(each, str) and each.strip() for each in record):
        raise Refused("one of its two sentences is empty, or is no text")
    if any(re.search("[\ud800-\udfff]", each) for each in record):
        raise Refused("it has half of a surrogate pair")
    return record[0].strip(), record[1].strip()


def read_pairs(path: Path, columns: list[str]) -> list[Pair]:
    """A repeated pair counts once, so that none is both trained on and held out."""
    file = TextFile(path)
    text = file.head
    columns = [each.lower() for each in columns]
    if len(set(columns)) < len(columns):
        raise Refused("--columns needs two different names")
    if re.match(r"""\s*([\[({\s]+'|[\[\s]*\(\s*").*["']\s*[,:]\s*["']""", text):
        raise Refused(f"{path} is in Python's notation; convert it to JSON, CSV or TSV")
    is_json = file.has_ending("jsonl?|ndjson") or re.match(r'\s*[\[{][\s\[{]*"', text)
    pairs: dict[Pair, None] = {}
    ranks: dict[str, int] = {}
    records = json_pairs(file) if is_json else table_pairs(path, "".join(file.lines), columns)
    for place, record in records:
        try:
            pairs[pair_of(record, columns, ranks)] = None
        except Refused as fault:
            raise Refused(f"{path}, {place}: {fault}") from None
    for side in zip(*pairs, strict=True):
        if not columns and all(re.fullmatch(r"-?\d+(\.\d+)?", each) for each in side):
            raise Refused(
                f"{path} has a column of numbers, which look like labels or ids; "
                "to learn them as sentences, name both columns in a header and with --columns"
            )
    return list(pairs)
