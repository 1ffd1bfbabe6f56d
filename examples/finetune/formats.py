"""Reads a data file, and finds its records if it is JSON or a table."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from terminal import Refused
from xopen import xopen

MAX_BYTES = 256 << 20
CONVERT = "convert it to text, JSON Lines or CSV"
SIGNATURES = [
    (rb".{257}ustar[ \0]", "a tar archive; unpack it"),
    (rb"PK\x03\x04", f"a zip archive, or a spreadsheet or document; unpack it, or {CONVERT}"),
    (rb"PAR1[\0-\x1f]", f"a Parquet file; {CONVERT}"),
    (rb"%PDF-\d|\{\\rtf1", f"a PDF or RTF document; {CONVERT}"),
    (rb"version https://git-lfs", "a pointer of Git LFS; fetch the file with git lfs pull"),
]
USUAL_KEYS = (
    "prompt|completion|text|messages|conversations|instruction|input|output|question|answer"
    "|response|query|user|assistant|system|context|label|id"
)
SEPARATORS = "\t,;|"
SPACE = re.compile(r"\s*")


@dataclass
class Records:
    format: str
    items: Iterator[tuple[str, Any]]  # each with its place, such as "line 3"


def read_text(path: Path) -> str:
    try:
        with xopen(path, "rb", threads=0) as file:
            content = file.read(MAX_BYTES + 1)
    except Exception as fault:  # each decompressor has its own
        raise Refused(f"{path} cannot be read: {getattr(fault, 'strerror', 0) or fault}") from None
    for signature, kind in SIGNATURES:
        if re.match(signature, content, re.DOTALL):
            raise Refused(f"{path} is {kind}")
    if len(content) > MAX_BYTES:
        raise Refused(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    has_mark = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if b"\0" in content and not has_mark:
        raise Refused(
            f"{path} has NUL bytes, so it is binary, or UTF-16 without a byte order mark; "
            "save it as UTF-8"
        )
    try:
        text: str = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as fault:
        line = fault.object.count(b"\n", 0, fault.start) + 1
        raise Refused(f"{path}, line {line}: this is not text in UTF-8; save it so") from None
    if not text.strip():
        raise Refused(f"{path} is empty")
    return re.sub(r"\r\n?", "\n", text)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise Refused(f"it has the key {json.dumps(key)} twice")
    return fields


def json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Any number of values, on one line each or on several. An array is a list of records."""
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    line, start, end = 1, 0, 0
    while (space := SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise Refused(f"{path}, line {line}: it is nested too deeply") from None
        except (Refused, ValueError) as fault:
            raise Refused(f"{path}, line {line}: it is not valid JSON: {fault}") from None
        if isinstance(value, list):
            yield from ((f"line {line}, record {i}", each) for i, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def table_records(path: Path, text: str, separator: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_BYTES)
    has_spaces = separator + " " in text.lstrip().partition("\n")[0]
    rows = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=has_spaces, strict=True
    )
    header: list[str] = []
    line = 1
    try:
        for row in rows:
            if not "".join(row).strip():
                pass
            elif not header:
                header = [each.strip().lower() for each in row]
                if not any(re.fullmatch(USUAL_KEYS, each) for each in header):
                    raise Refused(f"it must be the header, such as prompt{separator}completion")
            elif len(row) != len(header):
                raise Refused(f"it has {len(row)} columns, but the header has {len(header)}")
            else:
                cells = [pair for pair in zip(header, row, strict=True) if pair[1]]
                yield f"line {line}", without_repeats(cells)
            line = rows.line_num + 1
    except (Refused, csv.Error) as fault:
        raise Refused(
            f"{path}, line {line}: {fault}. If it is no table, give --plain-text"
        ) from None


def has_ending(path: Path, endings: str) -> bool:
    return bool(re.search(rf"\.({endings})(\.(gz|bz2|xz|zst))?$", path.name, re.IGNORECASE))


def separator_of(path: Path, lines: list[str]) -> str | None:
    """A table shows in its header, which may follow a title, or in its name, or in its tabs."""
    for line in lines[:8]:
        for separator in SEPARATORS:
            cells = [each.strip(' "').lower() for each in line.split(separator)]
            known = [each for each in cells if re.fullmatch(USUAL_KEYS, each)]
            if len(known) > 1 and 4 * len(known) >= len(cells):
                return separator
    if has_ending(path, "csv|tsv"):
        usual = "\t" if has_ending(path, "tsv") else ","
        return max(usual + SEPARATORS, key=lines[0].count)
    return "\t" if all("\t" in each.strip() for each in lines) else None


def records_in(path: Path, text: str) -> Records | None:
    """None for plain text."""
    lines = [each for each in text.lstrip()[:100_000].split("\n") if each.strip()]
    objects = sum(bool(re.match(r'\s*\{\s*".*\}', each)) for each in lines)
    starts_as_json = re.match(r'[\s\[]*\{\s*"', text)
    if has_ending(path, "jsonl?|ndjson") or starts_as_json or 2 * objects > len(lines):
        return Records("JSON", json_records(path, text))
    if has_ending(path, "ya?ml") or re.match(rf"[\s\[]*\{{'({USUAL_KEYS})': ", text):
        raise Refused(f"{path} is YAML, or Python's notation; {CONVERT}, or give --plain-text")
    if separator := separator_of(path, lines):
        return Records("TSV" if separator == "\t" else "CSV", table_records(path, text, separator))
    return None
