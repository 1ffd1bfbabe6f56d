"""Reads a data file, and finds its records if it is JSON or a table."""

import codecs
import contextlib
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
    (rb".{257}ustar(  )?\0", "a tar archive; unpack it"),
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
RARE_SEPARATORS = "^~\x1f\N{FULLWIDTH COMMA}"
COLUMN_NAME = re.compile(r"(\S+ ){0,2}\S*(?<![.!?])")
MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")
TITLE_LINES = 30  # the most that are looked through for the start of the records
IF_TEXT = "If it is a plain text, give --plain-text"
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
    if not text.replace("\ufeff", "").strip():
        raise Refused(f"{path} is empty")
    # Files that were joined each bring their own byte order mark.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r\n?", "\n", text))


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
            advice = "" if has_ending(path, "jsonl?|ndjson") else f". {IF_TEXT}"
            raise Refused(f"{path}, line {line}: it is not valid JSON: {fault}{advice}") from None
        if isinstance(value, list):
            yield from ((f"line {line}, record {i}", each) for i, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def cells_of(header: list[str], row: list[str]) -> dict[str, Any]:
    if len(row) != len(header):
        raise Refused(f"it has {len(row)} columns, but the header has {len(header)}")
    # The first column needs no name, since pandas puts its index there.
    if any(cell.strip() and not name for name, cell in zip(header[1:], row[1:], strict=True)):
        raise Refused("it has a cell in a column without a name")
    if any(re.match(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""", cell) for cell in row):
        raise Refused("it has a list of messages in a cell; convert the table to JSON Lines")
    return without_repeats([pair for pair in zip(header, row, strict=True) if pair[1]])


def table_records(path: Path, text: str, separator: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_BYTES)
    # Spaces that pad the header's names pad the cells too.
    first = text.lstrip().partition("\n")[0]
    is_padded_before, is_padded_after = separator + " " in first, " " + separator in first
    rows = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=is_padded_before, strict=True
    )
    header: list[str] = []
    line = 1
    try:
        for row in rows:
            names = [each.strip().lower() for each in row]
            is_rule = separator == "|" and all(map(MARKDOWN_RULE.fullmatch, row))
            if not any(names) or is_rule or names == header:  # joined files repeat their header
                pass
            elif header:
                cells = [each.rstrip(" ") for each in row] if is_padded_after else row
                yield f"line {line}", cells_of(header, cells)
            elif any(re.fullmatch(USUAL_KEYS, each) for each in names):
                header = names
            else:
                raise Refused(f"it must be the header, such as prompt{separator}completion")
            line = rows.line_num + 1
    except (Refused, csv.Error) as fault:
        raise Refused(f"{path}, line {line}: {fault}. {IF_TEXT}") from None


def has_ending(path: Path, endings: str) -> bool:
    return bool(re.search(rf"\.({endings})(\.(gz|bz2|xz|zst))?$", path.name, re.IGNORECASE))


def rows_of(lines: list[str], separator: str) -> list[list[str]]:
    """As many as can be read."""
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(csv.reader(lines, delimiter=separator))
    return rows


def starts_with_header(lines: list[str], separator: str, is_first: bool) -> bool:
    cells = [each.strip(" \"'#").lower() for each in lines[0].split(separator)]
    known = [each for each in cells if re.fullmatch(USUAL_KEYS, each)]
    if len(known) < 2 or 4 * len(known) < len(cells):
        return False
    if is_first and all(map(COLUMN_NAME.fullmatch, cells)):
        return True
    # A text may list such words in a sentence, or quote a small table.
    rows = rows_of(lines[1:], separator)
    return 2 * sum(len(row) == len(cells) for row in rows) > len(rows)


def has_columns(lines: list[str], separator: str) -> bool:
    """Nearly all rows are equally wide, and lack the space that prose has after a comma."""
    rows = rows_of(lines, separator)
    filled = (row for row in rows if sum(bool(each.strip()) for each in row) > 1)
    widths = Counter(len(row) for row in filled if not row[1].startswith(" "))
    return max(widths.values(), default=0) >= max(3, 0.9 * len(rows))


def separator_of(path: Path, lines: list[str]) -> str | None:
    """A table shows in its header, which may follow a title, or in its name, or in its columns."""
    for i in range(min(len(lines), TITLE_LINES)):
        for separator in SEPARATORS + RARE_SEPARATORS:
            if starts_with_header(lines[i:], separator, is_first=i == 0):
                return separator
    if has_ending(path, "csv|tsv"):
        usual = "\t" if has_ending(path, "tsv") else ","
        return max(usual + SEPARATORS, key=lines[0].count)
    if len(lines) > 1 and all("\t" in each.strip() for each in lines):
        return "\t"
    return next((each for each in SEPARATORS if has_columns(lines, each)), None)


def looks_like_json(text: str, lines: list[str]) -> bool:
    """Also under a title, in a fence of Markdown, or quoted once more."""
    objects = sum(bool(re.match(r'\s*\{\s*".*\}', each)) for each in lines)
    if re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*"\[?\{\\"', text) or 2 * objects > len(lines):
        return True
    if not text.rstrip().rstrip("`;, \n").endswith(("}", "]")):
        return False
    title_and_record = rf'([^\n]*\n){{0,3}}(\w+ = )?[\s\[]*\{{\s*"({USUAL_KEYS})"\s*:'
    start = "\n".join(lines[:TITLE_LINES])
    return bool(re.match(rf'(\[\s*)+"|{title_and_record}', start, re.IGNORECASE))


def other_notation(path: Path, text: str) -> str | None:
    key, quote = (
        f"({USUAL_KEYS})",
        "['\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]?",
    )
    for name, pattern in [
        ("YAML", rf"(---\n)?- {key}:.*\n  +[\w-]"),
        ("Python's notation, or JSON with other quotes", rf"[\s\[]*\{{\s*{quote}{key}{quote}:"),
        ("XML", rf"<\?xml(?s:.){{0,1000}}<{key}>"),
    ]:
        if re.match(pattern, text, re.IGNORECASE):
            return name
    return "YAML" if has_ending(path, "ya?ml") else None


def records_in(path: Path, text: str) -> Records | None:
    """None for plain text."""
    start = text.lstrip()[:100_000]
    lines = [each for each in start.split("\n") if each.strip()]
    if has_ending(path, "jsonl?|ndjson") or looks_like_json(text, lines):
        return Records("JSON", json_records(path, text))
    if notation := other_notation(path, start):
        raise Refused(f"{path} is {notation}; {CONVERT}, or give --plain-text")
    if separator := separator_of(path, lines):
        return Records("TSV" if separator == "\t" else "CSV", table_records(path, text, separator))
    return None
